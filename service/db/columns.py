"""Column types that hold whatever users send, alike on SQLite and PostgreSQL."""

import json
import math
from functools import lru_cache
from typing import Any

from pydantic import TypeAdapter
from sqlalchemy import BigInteger, Dialect, Double, Integer, LargeBinary, Text, TypeDecorator

from shoal.errors import Unavailable

Serial = BigInteger().with_variant(Integer(), "sqlite")
"""SQLite numbers rows by itself only in a column that is declared as INTEGER."""


class SafeText(TypeDecorator[str]):
    """Text in which a NUL, which PostgreSQL refuses, is replaced by its printable symbol."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return value and value.replace("\0", "\N{SYMBOL FOR NULL}").encode(errors="replace").decode()


class ExactText(TypeDecorator[str]):
    """Text that comes back exactly, NULs included."""

    impl = LargeBinary
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> bytes | None:
        return None if value is None else value.encode(errors="replace")

    def process_result_value(self, value: bytes | None, dialect: Dialect) -> str | None:
        return None if value is None else value.decode()


class FloatOrNan(TypeDecorator[float]):
    """A number that may be NaN. SQLite turns NaN into NULL, so both databases are given NULL."""

    impl = Double
    cache_ok = True

    def process_bind_param(self, value: float | None, dialect: Dialect) -> float | None:
        return None if value is None or math.isnan(value) else value

    def process_result_value(self, value: float | None, dialect: Dialect) -> float:
        return math.nan if value is None else value


class Json(TypeDecorator[Any]):
    """A value of a given type, as JSON in a text column: PostgreSQL's JSON types refuse NaN.

    Unknown fields are ignored at any depth, since a replica of a later release may have written the row.
    Values that are read are shared. Replace one to change it.
    """

    impl = Text
    cache_ok = True

    def __init__(self, kind: Any, cached: bool = True) -> None:
        super().__init__()
        self.kind = kind
        self.cached = cached
        self._adapter: TypeAdapter[Any] = TypeAdapter(kind)
        # The reconciler reads the same specs at every turn.
        self._parse = lru_cache(4096 if cached else 0)(lambda text: self._from_json(json.loads(text)))

    def process_bind_param(self, value: Any, dialect: Dialect) -> str | None:
        return None if value is None else json.dumps(self._to_json(value))

    def process_result_value(self, value: str | None, dialect: Dialect) -> Any:
        return None if value is None else self._parse(value)

    def _to_json(self, value: Any) -> Any:
        return self._adapter.dump_python(value)

    def _from_json(self, data: Any) -> Any:
        return self._adapter.validate_python(data, extra="ignore")


class VersionedJson(Json):
    """A JSON object with a `version`, which rises when an earlier reader would misread the object.

    Release 0.1.0 wrote version 1, without the field. Unless `marked`, it is still left out: that release
    refuses it in a spec, and its replicas go on reading the database during an upgrade.
    """

    cache_ok = True

    def __init__(self, kind: Any, version: int, marked: bool = True, cached: bool = True) -> None:
        super().__init__(kind, cached)
        self.version = version
        self.marked = marked

    def _to_json(self, value: Any) -> Any:
        return ({"version": self.version} if self.marked else {}) | super()._to_json(value)

    def _from_json(self, data: Any) -> Any:
        if (version := data.get("version", 1)) > self.version:
            raise Unavailable(
                f"A stored {self.kind.__name__} has version {version}, which a later release of Shoal wrote. "
                "Upgrade this replica."
            )
        return super()._from_json(data)
