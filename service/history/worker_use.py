"""The CPU, memory and GPU use of a job's workers: reading it, and thinning it out as the job runs on."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

from sqlalchemy import Row, Select, delete, func, select, update
from sqlalchemy.orm import Session

from shoal import inside_wire, wire
from shoal.service.context import Context
from shoal.service.db import tables
from shoal.service.db.paging import filter_by_given, paginate
from shoal.service.db.replies import from_row
from shoal.service.identity.auth import Caller, find_job

_HOUR_S, _DAY_S = 3600, 86400
_STEPS = ((1800, 120), (6 * _HOUR_S, 1800), (4 * _DAY_S, 6 * _HOUR_S), (45 * _DAY_S, 3 * _DAY_S))
"""Pairs of an age and a step: points past that age are merged into one a step. Each leaves under 200."""
_LATELY_S = 25
"""Every worker that runs has reported within this long of the last report."""
_ROWS = 2000
"""The most rows to merge in one transaction, which on SQLite holds up every other writer."""

_USE = tables.WorkerUse


def points(
    context: Context,
    caller: Caller,
    job_id: str,
    *,
    worker: str | None = None,
    latest: bool = False,
    cursor: str | None = None,
    limit: int = 1000,
) -> wire.Page[inside_wire.WorkerUse]:
    """Oldest first. `latest` leaves only the last point of each worker that the job has, or had last."""
    block, _, rank = (worker or "").partition("/")
    chosen = {"job_id": job_id, "block": block or None, "rank": int(rank) if rank else None}
    query = filter_by_given(select(_USE), **chosen)
    with context.database.read() as session:
        find_job(session, caller, job_id)
        if latest:
            query = _latest(session, query)
        page = paginate(session, query, _USE.id, cursor, limit)
        hosts = _hosts(session, job_id)
    items = [
        from_row(inside_wire.WorkerUse, row, host=hosts.get((row.block, row.rank))) for row in page.items
    ]
    return wire.Page[inside_wire.WorkerUse](items=items, next=page.next)


def thin(context: Context, now: float) -> None:
    """Merges the older points of running jobs. A job that is over keeps the detail that it ended with."""
    with context.database.read() as session:
        running = session.scalars(select(tables.Attempt.job_id).filter_by(ended_at=None)).all()
    for job_id in running:
        finer_s = 0
        for age_s, step_s in _STEPS:
            due = select(_USE.__table__).filter_by(job_id=job_id, step_s=finer_s)
            due = due.where(_USE.at < (now - age_s) // step_s * step_s)
            while True:
                with context.database.read() as session:
                    rows = session.execute(due.order_by(_USE.block, _USE.rank, _USE.id).limit(_ROWS)).all()
                if not rows:
                    break
                with context.lease.write() as session:
                    _merge(session, rows, step_s)
            finer_s = step_s


def _latest(session: Session, query: Select[tables.WorkerUse]) -> Select[tables.WorkerUse]:
    """A worker that left long ago has only merged points. Naming the steps lets the index find the times."""
    steps = [0, *(step_s for _, step_s in _STEPS)]
    newest = (
        session.scalar(query.filter_by(step_s=one).with_only_columns(func.max(_USE.at))) for one in steps
    )
    lately = query.where(_USE.step_s.in_(steps), _USE.at > next(filter(None, newest), 0) - _LATELY_S)
    last_ids = lately.with_only_columns(func.max(_USE.id)).group_by(_USE.block, _USE.rank)
    return select(_USE).where(_USE.id.in_(last_ids.correlate(None)))


def _hosts(session: Session, job_id: str) -> dict[tuple[str, int], str | None]:
    return {
        (block.name, rank): block.hosts.get(node)
        for block in session.scalars(select(tables.Assignment).filter_by(job_id=job_id))
        for rank, node in enumerate(block.nodes)
    }


def _merge(session: Session, rows: Sequence[Row[Any]], step_s: int) -> None:
    """The last row of each step takes the place of them all, so that ids stay in the order of time."""
    steps = groupby(rows, lambda row: (row.block, row.rank, row.at // step_s))
    merged = [_merged(list(group)) | {"step_s": step_s} for _, group in steps]
    session.execute(update(_USE), merged)
    replaced = {row.id for row in rows} - {one["id"] for one in merged}
    session.execute(delete(_USE).where(_USE.id.in_(replaced)))


def _merged(rows: list[Row[Any]]) -> dict[str, Any]:
    """Memory keeps its peak, since that is what a job must have room for."""
    gpu_memory = [row.gpu_memory_bytes for row in rows if row.gpu_memory_bytes is not None]
    return {
        "id": rows[-1].id,
        "seconds": sum(row.seconds for row in rows),
        "cpus": _mean((row.cpus, row.seconds) for row in rows),
        "memory_bytes": max(row.memory_bytes for row in rows),
        "gpu_busy": _mean((row.gpu_busy, row.seconds) for row in rows),
        "gpu_memory_bytes": max(gpu_memory, default=None),
        "gpu_with_others": any(row.gpu_with_others for row in rows),
    }


def _mean(values_and_seconds: Iterable[tuple[float | None, float]]) -> float | None:
    known = [(value, seconds) for value, seconds in values_and_seconds if value is not None]
    if not known:
        return None
    return sum(value * seconds for value, seconds in known) / (sum(seconds for _, seconds in known) or 1)
