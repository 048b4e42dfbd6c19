"""Turns a form into the document that the API would have been sent, and its faults back into fields.

A field is named by its path in that document, such as `workers.max`.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

from shoal.document import Document, Location, parse
from shoal.errors import Invalid, ShoalError
from shoal.spec import exactly

REST = "rest"
"""The field that holds, as YAML, whatever has no field of its own."""

_NEXT_FAULT = re.compile(r"(?<=[.?]) (?=[\w.\[\]-]+: )")


def document(
    form: Mapping[str, str], *, texts: Collection[str] = (), scalars: Collection[str] = ()
) -> Document:
    """The form's document. `texts` are taken as typed, and `scalars` are read as YAML, as in a file."""
    data: dict[str, Any] = {}
    spellings: dict[Location, str] = {}
    faults = []
    for field in (REST, *texts, *scalars):
        if not (typed := form.get(field, "")).strip():
            continue
        path = () if field == REST else tuple(field.split("."))
        try:
            if field in texts:
                read = Document(typed.strip().replace("\r\n", "\n"))
            else:
                read = parse(typed.encode(), what="this")
            data = _merged(data, path, read.data)
            if bounds := exactly(data.get("workers")):  # So that fields such as `workers.gpus` can join it.
                data["workers"] = bounds
            spellings |= {(*path, *location): spelling for location, spelling in read.spellings.items()}
        except Invalid as error:
            faults.append(f"{field}: {error}.")
    if faults:
        raise Invalid(" ".join(faults))
    return Document(data, spellings)


def faults_by_field(error: ShoalError, fields: Collection[str]) -> dict[str, list[str]]:
    """An error's sentences, by the field that each is about. Those about no field have the key ""."""
    placed: dict[str, list[str]] = {}
    for fault in _NEXT_FAULT.split(str(error)):
        path, _, cause = fault.partition(": ")
        within = [field for field in fields if f"{path}.".startswith(f"{field}.")]
        beside = [field for field in fields if field.startswith(f"{path}.")]
        field = next(iter(within + beside), REST if cause and " " not in path else "")
        placed.setdefault(field, []).append(cause[0].upper() + cause[1:] if field == path else fault)
    return placed


def _merged(data: Any, path: tuple[str, ...], value: Any) -> Any:
    if not isinstance(data, dict):
        raise Invalid("this is also given in the rest of the spec")
    if not path:
        if not isinstance(value, dict | None):
            raise Invalid("write lines of `field: value`")
        return data | (value or {})
    key, *deeper = path
    if not deeper and key in data:
        raise Invalid("this is also given in the rest of the spec")
    return data | {key: _merged(data.get(key, {}), tuple(deeper), value) if deeper else value}
