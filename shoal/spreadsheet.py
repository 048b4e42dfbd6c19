"""Writes tables as CSV that is safe to open in a spreadsheet."""

import csv
import io
import json
from collections.abc import Iterable

_FORMULA_STARTS = tuple("=+-@＝＋－＠")


def to_csv(columns: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    """A whole table. Text that a spreadsheet would run as a formula is escaped."""
    # The byte order mark tells spreadsheets that it is UTF-8.
    return "\N{ZERO WIDTH NO-BREAK SPACE}" + lines([columns, *rows])


def lines(rows: Iterable[Iterable[object]]) -> str:
    """More rows for a table that `to_csv` has begun."""
    text = io.StringIO()
    # Text is quoted, for spreadsheets that split at semicolons too.
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_cell, row) for row in rows)
    return text.getvalue()


def _cell(value: object) -> object:
    if value is None or type(value) in (int, float):
        return value
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    risky = text.startswith(("\t", "\r", "\n")) or text.lstrip().startswith(_FORMULA_STARTS)
    return f"'{text}" if risky else text
