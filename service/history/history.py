"""A job's events, metrics and logs, oldest first. An item's id is the cursor for what came after it."""

from collections.abc import Iterator

from sqlalchemy import select

from shoal import spreadsheet, wire
from shoal.service.context import Context
from shoal.service.db import tables
from shoal.service.db.paging import filter_by_given, in_range, paginate
from shoal.service.db.replies import from_row
from shoal.service.identity.auth import Caller, find_job


def events(
    context: Context, caller: Caller, job_id: str, *, cursor: str | None = None, limit: int = 1000
) -> wire.Page[wire.Event]:
    """What happened to a job, and why."""
    query = select(tables.Event).filter_by(job_id=job_id)
    with context.database.read() as session:
        find_job(session, caller, job_id)
        page = paginate(session, query, tables.Event.id, cursor, limit)
    return from_row(wire.Page[wire.Event], page)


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
    query = filter_by_given(select(tables.MetricPoint), job_id=job_id, name=name)
    if not rolled_back:
        query = query.where(~tables.MetricPoint.rolled_back)
    with context.database.read() as session:
        find_job(session, caller, job_id)
        page = paginate(session, query, tables.MetricPoint.id, cursor, limit)
    return from_row(wire.Page[wire.MetricPoint], page)


def metrics_csv(context: Context, caller: Caller, job_id: str, *, name: str | None = None) -> Iterator[str]:
    """The same points, a page at a time. A refusal is raised at once."""
    first = metrics(context, caller, job_id, name=name, limit=wire.MAX_PAGE)
    with context.database.read() as session:
        position = "step" if find_job(session, caller, job_id).unit == "steps" else "samples"

    def pieces(page: wire.Page[wire.MetricPoint]) -> Iterator[str]:
        yield spreadsheet.to_csv(["name", position, "value", "attempt", "at"], [])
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
    attempt, rank = attempt and in_range("attempt", attempt), rank and in_range("rank", rank)
    query = filter_by_given(select(line), job_id=job_id, attempt=attempt, block=block, rank=rank)
    with context.database.read() as session:
        find_job(session, caller, job_id)
        if tail is not None and not cursor:
            newest_first = query.with_only_columns(line.id).order_by(line.id.desc())
            cursor = str(session.scalar(newest_first.offset(in_range("tail", tail)).limit(1)) or 0)
        page = paginate(session, query, line.id, cursor, limit)
    return from_row(wire.Page[wire.LogLine], page)
