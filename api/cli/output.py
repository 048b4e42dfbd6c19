"""What commands print. Results go to stdout and all else to stderr. Users' text cannot steer the terminal."""

import logging
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pydantic_core import to_json
from rich.cells import cell_len

from shoal.api.formats import format_number

EXIT_STATUS = {"succeeded": 0, "failed": 1, "cancelled": 3}
"""The exit status of a command that follows a job or a search, by its final state."""
INTERRUPTED = 130

_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Drops colours, and spells out whatever else could steer a terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], _COLOUR.sub("", text))


def say(text: str) -> None:
    """Prints a result."""
    print(_encodable(text, sys.stdout.encoding), flush=True)


def note(text: str) -> None:
    """Prints a remark, on stderr."""
    print(_encodable(text, sys.stderr.encoding), file=sys.stderr, flush=True)


def write(text: str, *, to_stderr: bool) -> None:
    """Prints a piece of another program's output, and adds no line end."""
    stream = sys.stderr if to_stderr else sys.stdout
    print(_encodable(text, stream.encoding), end="", file=stream, flush=True)


class NoteHandler(logging.Handler):
    """Prints log records as remarks. They may hold names of files, which must not steer a terminal."""

    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


def _encodable(text: str, encoding: str | None) -> str:
    return printable(text).encode(encoding or "utf-8", "backslashreplace").decode(encoding or "utf-8")


def print_json(value: Any, *, one_line: bool = False) -> None:
    """Prints models, or lists of them, as the API gives them."""
    print(to_json(value, indent=None if one_line else 2, ensure_ascii=True).decode(), flush=True)


def print_result(value: Any, text: str, as_json: bool) -> None:
    """Prints a command's result: the value as JSON if that is asked for, and otherwise the text."""
    if as_json:
        print_json(value)
    else:
        say(text)


def format_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Aligned columns, one line to a row and nothing cut off, so that an id can always be copied."""
    table = [[" ".join(printable(str(cell)).split()) for cell in row] for row in (headers, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    lines = []
    for row in filter(any, table):
        cells = (cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def format_fields(fields: Mapping[str, object]) -> str:
    """A line for each name and its value, unless the value is empty."""
    rows = [(name, value) for name, value in fields.items() if value not in (None, "")]
    return format_table(["", ""], rows)


def format_metrics(metrics: Mapping[str, float]) -> str:
    """For example `loss 0.031, accuracy 0.9861`."""
    return ", ".join(f"{name} {format_number(value)}" for name, value in metrics.items())
