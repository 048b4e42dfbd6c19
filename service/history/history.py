"""A job's events, metrics and logs, oldest first. An item's id is the cursor for what came after it."""

from collections.abc import Iterator
from typing import TypeVar

from pydantic import BaseModel
from sqlalchemy import Select, select

from shoal import spreadsheet, wire
from shoal.service.context import Context
from shoal.service.db import paging, tables
from shoal.service.identity.auth import Caller, find_job

Record = TypeVar("Record", bound=tables.JobRecord)
Item = TypeVar("Item", bound=BaseModel)


def events(
    context: Context, caller: Caller, job_id: str, *, cursor: str | None = None, limit: int = 1000
) -> wire.Page[wire.Event]:
    """What happened to a job, and why."""
    query = _after(tables.Event, job_id, cursor)
    return _page(context, caller, job_id, query, limit, wire.Page[wire.Event])


def metrics(
    context: Context,
    caller: Caller,
    job_id: str,
    *,
    name: str | None = None,
    rolled_back: bool = False,
    cursor: str | None = None,
    limit: int = 1000,
) -> wire.Page[wire.MetricPoint]:
    """A job's metric points. `rolled_back` adds those of work that was lost and done again."""
    query = _after(tables.MetricPoint, job_id, cursor)
    if name is not None:
        query = query.where(tables.MetricPoint.name == name)
    if not rolled_back:
        query = query.where(~tables.MetricPoint.rolled_back)
    return _page(context, caller, job_id, query, limit, wire.Page[wire.MetricPoint])


def metrics_csv(context: Context, caller: Caller, job_id: str, *, name: str | None = None) -> Iterator[str]:
    """The same points, a page at a time. A refusal is raised at once."""
    first = metrics(context, caller, job_id, name=name, limit=wire.MAX_PAGE)

    def pieces(page: wire.Page[wire.MetricPoint]) -> Iterator[str]:
        yield spreadsheet.to_csv(["name", "samples", "value", "attempt", "at"], [])
        while True:
            yield spreadsheet.lines(
                (p.name, p.samples, p.value, p.attempt, p.at.isoformat()) for p in page.items
            )
            if page.next is None:
                return
            page = metrics(context, caller, job_id, name=name, cursor=page.next, limit=wire.MAX_PAGE)

    return pieces(first)


def logs(
    context: Context,
    caller: Caller,
    job_id: str,
    *,
    attempt: int | None = None,
    block: str | None = None,
    rank: int | None = None,
    tail: int | None = None,
    cursor: str | None = None,
    limit: int = 1000,
) -> wire.Page[wire.LogLine]:
    """What a job's workers printed. Without a cursor, `tail` starts that many lines from the end."""
    line = tables.LogLine
    query = _after(line, job_id, cursor)
    if attempt is not None:
        query = query.where(line.attempt == paging.countable("attempt", attempt))
    if block is not None:
        query = query.where(line.block == block)
    if rank is not None:
        query = query.where(line.rank == paging.countable("rank", rank))
    if tail is not None and not cursor:
        newest_first = query.with_only_columns(line.id).order_by(None).order_by(line.id.desc())
        with context.database.read() as session:
            before = session.scalar(newest_first.offset(paging.countable("tail", tail)).limit(1))
        query = query.where(line.id > (before or 0))
    return _page(context, caller, job_id, query, limit, wire.Page[wire.LogLine])


def _after(table: type[Record], job_id: str, cursor: str | None) -> Select[Record]:
    return (
        select(table)
        .where(table.job_id == job_id, table.id > paging.numeric(cursor or "0"))
        .order_by(table.id)
    )


def _page(
    context: Context,
    caller: Caller,
    job_id: str,
    query: Select[Record],
    limit: int,
    kind: type[wire.Page[Item]],
) -> wire.Page[Item]:
    with context.database.read() as session:
        find_job(session, caller, job_id)
        found = session.scalars(query.limit(paging.with_lookahead(limit))).all()
    rows, following = paging.cut(found, limit, lambda row: row.id)
    return kind.model_validate({"items": rows, "next": following}, from_attributes=True)
