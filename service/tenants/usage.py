"""Records and reports what tenants have used. A period takes in the clock hours that begin within it."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from sqlalchemy import ColumnElement, func, literal_column, or_, outerjoin, select, update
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
_WITH_JOBS = outerjoin(_used, _job, _used.job_id == _job.id)
# A job may be renamed, so while it has a row, that is the one to believe.
_NUMBER = func.coalesce(_job.number, _used.job_number)
_NAME = func.coalesce(_job.name, _used.name)
_OWNER = func.nullif(func.coalesce(_job.owner, _used.owner), literal_column("''"))
_BY_JOB = (
    select(_used.tenant, _used.job_id.label("job"), _NAME.label("name"), *_SUMS, _OWNER.label("owner"))
    .select_from(_WITH_JOBS)
    .group_by(_NUMBER, _used.tenant, _used.job_id, _NAME, _OWNER)
)
_BY_OWNER = select(_OWNER.label("owner"), *_SUMS).select_from(_WITH_JOBS).group_by(_OWNER)


def charge(
    session: Session, job: tables.Job, block: tables.Block, price: float, since: float, until: float
) -> None:
    """Charges for a block at an hourly price. Each clock hour's part of the time goes to that hour's row."""
    while since < until:
        hour_at = _hour_of(since)
        seconds, since = min(until, hour_at + HOUR_S) - since, hour_at + HOUR_S
        if (used := session.get(_used, (job.id, hour_at))) is None:
            used = _used(job_id=job.id, hour_at=hour_at, tenant=job.tenant, worker_s=0, gpu_s=0, cost=0)
            used.job_number, used.name, used.owner = job.number, job.name, job.owner
            session.add(used)
        used.gpu_s += seconds * len(block.nodes) * block.worker.gpus
        for total in (used, job, session.get_one(tables.Tenant, job.tenant)):
            total.worker_s += seconds * len(block.nodes)
            total.cost += seconds / HOUR_S * price


def outlive(session: Session, job: tables.Job) -> None:
    """Brings what a job's usage says of the job up to date, as the job's row goes."""
    last = {_used.job_number: job.number, _used.name: job.name, _used.owner: job.owner}
    differs = or_(*(column.is_distinct_from(value) for column, value in last.items()))
    session.execute(update(_used).filter_by(job_id=job.id).where(differs).values(last))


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
    owner: str | None = None,
    since: datetime | None = None,
    until: datetime | None = None,
    cursor: str | None = None,
    limit: int = 1000,
) -> wire.Usage:
    """A tenant's usage in all, by owner, and by job."""
    wanted = [_used.tenant == name, *_chosen(owner, since, until)]
    jobs = _BY_JOB.add_columns(_NUMBER.label("number")).where(*wanted).subquery()
    with context.database.read() as session:
        find_tenant(session, caller, name)
        total = session.execute(select(*_SUMS).select_from(_WITH_JOBS).where(*wanted)).one()
        by_owner = session.execute(_BY_OWNER.where(*wanted)).all()
        page = paginate(session, select(jobs), jobs.c.number, cursor, limit)
    items = [from_row(wire.JobUsage, row) for row in page.items]
    owners = [from_row(wire.OwnerUsage, row) for row in sorted(by_owner, key=lambda row: row.owner or "")]
    return wire.Usage(tenant=name, items=items, next=page.next, owners=owners, **total._asdict())


def to_csv(
    context: Context,
    caller: Caller,
    *,
    tenant: str | None = None,
    owner: str | None = None,
    since: datetime | None = None,
    until: datetime | None = None,
) -> str:
    """A row for each job, of one tenant or of all that the caller sees."""
    query = _BY_JOB.where(caller.sees(_used.tenant), *_chosen(owner, since, until))
    with context.database.read() as session:
        if tenant is not None:
            query = query.where(_used.tenant == find_tenant(session, caller, tenant).name)
        rows = session.execute(query.order_by(_used.tenant, _NUMBER)).all()
    return spreadsheet.to_csv(query.selected_columns.keys(), rows)


def _hour_of(at: float) -> int:
    return int(at // HOUR_S) * HOUR_S


def _chosen(owner: str | None, since: datetime | None, until: datetime | None) -> list[ColumnElement[bool]]:
    return [
        *([] if owner is None else [_OWNER.in_([owner])]),
        *([_used.hour_at >= _seconds(since)] if since else []),
        *([_used.hour_at < _seconds(until)] if until else []),
    ]


def _seconds(moment: datetime) -> float:
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
