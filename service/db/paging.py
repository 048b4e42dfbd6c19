"""Lists are read by key, not by offset: a late page costs what the first does, and new rows shift nothing."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from shoal.errors import Invalid
from shoal.wire import MAX_PAGE

Row = TypeVar("Row")


def with_lookahead(limit: int) -> int:
    """How many rows to read for a page: the one past its end shows that there is another."""
    if not 1 <= limit <= MAX_PAGE:
        raise Invalid(f"The limit must be between 1 and {MAX_PAGE}.")
    return limit + 1


def cut(rows: Sequence[Row], limit: int, key: Callable[[Row], object]) -> tuple[Sequence[Row], str | None]:
    """A page's rows, and the next page's cursor."""
    return rows[:limit], str(key(rows[limit - 1])) if len(rows) > limit else None


def numeric(cursor: str) -> int:
    if not (cursor.isascii() and cursor.isdigit() and len(cursor) <= 18):
        raise Invalid("The cursor is not one that this list gave.")
    return int(cursor)


def countable(name: str, value: int) -> int:
    """A user's number, if the database can take it."""
    if not 0 <= value < 2**31:
        raise Invalid(f"The {name} must be between 0 and {2**31 - 1}.")
    return value
