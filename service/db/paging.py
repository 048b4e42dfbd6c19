"""Lists are read by key, not by offset: a late page costs what the first does, and new rows shift nothing."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from sqlalchemy import Integer, Select
from sqlalchemy.orm import InstrumentedAttribute, Session
from sqlalchemy.sql.elements import KeyedColumnElement

from shoal.errors import Invalid
from shoal.wire import MAX_PAGE

Query = TypeVar("Query", bound=Select[*tuple[Any, ...]])


class RowPage(NamedTuple):
    """A page's rows, and the next page's cursor. `from_row` makes a wire `Page` of it."""

    items: Sequence[Any]
    next: str | None


def filter_by_given(query: Query, **columns: object) -> Query:
    """`filter_by`, where None stands for any value."""
    return query.filter_by(**{name: value for name, value in columns.items() if value is not None})


def paginate(
    session: Session,
    query: Select[*tuple[Any, ...]],
    key: InstrumentedAttribute[Any] | KeyedColumnElement[Any] | None,
    cursor: str | None,
    limit: int,
    *,
    descending: bool = False,
) -> RowPage:
    """The page after the cursor, in order of a unique key. Without one, a sorted query is paged by offset."""
    if key is None:
        query = query.offset(offset := _number(cursor or "0"))
    else:
        query = query.order_by(key.desc() if descending else key)
        if cursor:
            last = _number(cursor) if isinstance(key.type, Integer) else cursor
            query = query.where(key < last if descending else key > last)
    result = session.execute(query.limit(_with_lookahead(limit)))
    rows = result.scalars().all() if len(result.keys()) == 1 else result.all()
    return _cut(rows, limit, lambda row: offset + limit if key is None else getattr(row, key.key))


def paginate_names(
    names: Iterable[str], cursor: str | None, limit: int, *, descending: bool = False
) -> RowPage:
    """`paginate`, for names that are in memory."""
    later = [name for name in names if not cursor or (name < cursor if descending else name > cursor)]
    return _cut(sorted(later, reverse=descending)[: _with_lookahead(limit)], limit, str)


def in_range(name: str, value: int) -> int:
    """Returns a number from a request, unless it is out of the database's range."""
    if not 0 <= value < 2**31:
        raise Invalid(f"The {name} must be between 0 and {2**31 - 1}.")
    return value


def _with_lookahead(limit: int) -> int:
    """How many rows to read for a page: the one past its end shows that there is another."""
    if not 1 <= limit <= MAX_PAGE:
        raise Invalid(f"The limit must be between 1 and {MAX_PAGE}.")
    return limit + 1


def _cut(rows: Sequence[Any], limit: int, cursor_of: Callable[[Any], object]) -> RowPage:
    return RowPage(rows[:limit], str(cursor_of(rows[limit - 1])) if len(rows) > limit else None)


def _number(cursor: str) -> int:
    if not (cursor.isascii() and cursor.isdigit() and len(cursor) <= 18):
        raise Invalid("The cursor is not one that this list gave.")
    return int(cursor)
