"""Reads CSV files as people save them, and says where they are wrong."""

import csv
import io
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from shoal.errors import Invalid
from shoal.text import decode

MAX_BYTES = 256 << 20

Parser = Callable[[str], Any]


def number(text: str) -> float:
    if not 0 <= (value := float(text)) < math.inf:
        raise ValueError
    return value


def positive(text: str) -> float:
    if not (value := number(text)):
        raise ValueError
    return value


def count(text: str) -> int:
    if (value := number(text)) < 1 or value != int(value):
        raise ValueError
    return int(value)


_EXPECTED: dict[Parser, str] = {
    number: "a number from 0 up",
    positive: "a number above 0",
    count: "a whole number from 1 up",
}


class CsvTable:
    """The non-blank lines of a CSV file, each with its line number for error messages."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                data = file.read(MAX_BYTES + 1)
            if len(data) > MAX_BYTES:
                raise Invalid(f"{path} is larger than {MAX_BYTES >> 20} MB.")
            reader = csv.reader(io.StringIO(decode(data, str(path))), skipinitialspace=True)
            lines = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        except OSError as error:
            raise Invalid(f"Cannot read {path}: {error.strerror}.") from None
        except csv.Error as error:
            raise Invalid(f"{path} is not a CSV file: {error}.") from None
        self._lines = [(line, cells) for line, cells in lines if any(cells)]
        if not self._lines:
            raise Invalid(f"{path} is empty.")
        self.header = [name.lower() for name in self._lines[0][1]]

    def rows(self, columns: Mapping[str, Parser], has_header: bool = True) -> list[tuple[Any, ...]]:
        """The named columns of each row, parsed."""
        header, lines = (self.header, self._lines[1:]) if has_header else (list(columns), self._lines)
        if missing := [name for name in columns if name not in header]:
            raise Invalid(f"{self.path} has no column {', '.join(missing)}.")
        if not lines:
            raise Invalid(f"{self.path} has no rows.")
        places = [(name, header.index(name), parse) for name, parse in columns.items()]
        return [tuple(self._cell(line, cells, *place) for place in places) for line, cells in lines]

    def _cell(self, line: int, cells: list[str], name: str, index: int, parse: Parser) -> Any:
        text = cells[index] if index < len(cells) else ""
        try:
            if text:
                return parse(text)
        except ValueError:
            pass
        expected = f"; expected {_EXPECTED[parse]}" if parse in _EXPECTED else ""
        raise Invalid(f"{self.path}, line {line}: {name} cannot be {text[:40]!r}{expected}.")
