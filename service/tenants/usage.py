"""Records and reports what tenants have used. A period takes in the clock hours that begin within it."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from sqlalchemy import ColumnElement, func, select
from sqlalchemy.orm import Session

from shoal import spreadsheet, wire
from shoal.service.context import Context
from shoal.service.db import tables
from shoal.service.db.paging import paginate
from shoal.service.db.replies import from_row
from shoal.service.identity.auth import Caller, find_tenant
from shoal.service.tenants.tenants import HOUR_S

_used, _job = tables.Usage, tables.Job
_SUMS = (
    func.coalesce(func.sum(_used.worker_s) / HOUR_S, 0).label("worker_hours"),
    func.coalesce(func.sum(_used.gpu_s) / HOUR_S, 0).label("gpu_hours"),
    func.coalesce(func.sum(_used.cost), 0).label("cost"),
)
_BY_JOB = (
    select(_job.tenant, _job.id.label("job"), _job.name, *_SUMS)
    .join(_used, _used.job_id == _job.id)
    .group_by(_job.number)
)


def charge(
    session: Session, job: tables.Job, block: tables.Block, price: float, since: float, until: float
) -> None:
    """Charges for a block at an hourly price. Each clock hour's part of the time goes to that hour's row."""
    while since < until:
        hour_at = _hour_of(since)
        seconds, since = min(until, hour_at + HOUR_S) - since, hour_at + HOUR_S
        if (used := session.get(_used, (job.id, hour_at))) is None:
            used = _used(job_id=job.id, hour_at=hour_at, tenant=job.tenant, worker_s=0, gpu_s=0, cost=0)
            session.add(used)
        used.gpu_s += seconds * len(block.nodes) * block.worker.gpus
        for total in (used, job, session.get_one(tables.Tenant, job.tenant)):
            total.worker_s += seconds * len(block.nodes)
            total.cost += seconds / HOUR_S * price


@contextmanager
def preloaded(session: Session, job_ids: Collection[str], now: float) -> Iterator[object]:
    """Keeps these jobs' rows for this hour in the session, so that `charge` sends no query for each."""
    query = select(_used).where(_used.job_id.in_(job_ids), _used.hour_at == _hour_of(now))
    held = session.scalars(query).all() if job_ids else []
    yield held


def of_tenant(
    context: Context,
    caller: Caller,
    name: str,
    *,
    since: datetime | None = None,
    until: datetime | None = None,
    cursor: str | None = None,
    limit: int = 1000,
) -> wire.Usage:
    """A tenant's usage in all, and by job."""
    wanted = [_used.tenant == name, *_period(since, until)]
    with context.database.read() as session:
        find_tenant(session, caller, name)
        total = session.execute(select(*_SUMS).where(*wanted)).one()
        page = paginate(session, _BY_JOB.add_columns(_job.number).where(*wanted), _job.number, cursor, limit)
    items = [from_row(wire.JobUsage, row) for row in page.items]
    return wire.Usage(tenant=name, items=items, next=page.next, **total._asdict())


def to_csv(
    context: Context,
    caller: Caller,
    *,
    tenant: str | None = None,
    since: datetime | None = None,
    until: datetime | None = None,
) -> str:
    """A row for each job, of one tenant or of all that the caller sees."""
    query = _BY_JOB.where(caller.sees(_used.tenant), *_period(since, until))
    with context.database.read() as session:
        if tenant is not None:
            query = query.where(_used.tenant == find_tenant(session, caller, tenant).name)
        rows = session.execute(query.order_by(_job.tenant, _job.number)).all()
    return spreadsheet.to_csv(query.selected_columns.keys(), rows)


def _hour_of(at: float) -> int:
    return int(at // HOUR_S) * HOUR_S


def _period(since: datetime | None, until: datetime | None) -> list[ColumnElement[bool]]:
    return [
        *([_used.hour_at >= _seconds(since)] if since else []),
        *([_used.hour_at < _seconds(until)] if until else []),
    ]


def _seconds(moment: datetime) -> float:
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
