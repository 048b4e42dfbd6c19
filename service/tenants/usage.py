"""What tenants have used. A period takes in the clock hours that begin within it."""

from datetime import UTC, datetime

from sqlalchemy import ColumnElement, func, select

from shoal import spreadsheet, wire
from shoal.service.context import Context
from shoal.service.db import paging, tables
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
    """In all, and by job."""
    wanted = [_used.tenant == name, *_period(since, until)]
    by_job = _BY_JOB.add_columns(_job.number).where(*wanted, _job.number > paging.numeric(cursor or "0"))
    with context.database.read() as session:
        find_tenant(session, caller, name)
        total = session.execute(select(*_SUMS).where(*wanted)).one()
        found = session.execute(by_job.order_by(_job.number).limit(paging.with_lookahead(limit))).all()
    rows, following = paging.cut(found, limit, lambda row: row.number)
    items = [wire.JobUsage.model_validate(row, from_attributes=True) for row in rows]
    return wire.Usage(tenant=name, items=items, next=following, **total._asdict())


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


def _period(since: datetime | None, until: datetime | None) -> list[ColumnElement[bool]]:
    return [
        *([_used.hour_at >= _seconds(since)] if since else []),
        *([_used.hour_at < _seconds(until)] if until else []),
    ]


def _seconds(moment: datetime) -> float:
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
