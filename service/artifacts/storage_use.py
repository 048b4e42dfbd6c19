"""How much tenants and jobs keep in storage. All is read from rows, and no file."""

from typing import Any

from sqlalchemy import BigInteger, ColumnElement, Select, case, cast, func, select
from sqlalchemy.orm import Session

from shoal.service.context import Context
from shoal.service.db import tables
from shoal.service.db.paging import paginate
from shoal.service.db.replies import from_row
from shoal.service.identity.auth import Caller, find_tenant
from shoal.storage_wire import JobStorage, StorageReport, TenantStorage
from shoal.wire import Page

_job, _checkpoint, _model, _upload = tables.Job, tables.Checkpoint, tables.Model, tables.Upload
_IS_MODEL = (
    select(_model.id)
    .where(_model.job_id == _checkpoint.job_id, _model.checkpoint == _checkpoint.name, ~_model.removed)
    .correlate(_checkpoint)
    .exists()
)
_LOG_BYTES = case((_job.history_expired, 0), else_=_job.log_bytes)


def _sum(column: Any) -> Select[int]:
    return select(cast(func.coalesce(func.sum(column), 0), BigInteger))


_CHECKPOINTS = _sum(_checkpoint.size_bytes).where(_checkpoint.job_id == _job.id, ~_checkpoint.discarded)
_COPIES = _sum(_model.size_bytes).where(~_model.removed)


def list_tenants(
    context: Context, caller: Caller, *, cursor: str | None = None, limit: int = 100
) -> Page[TenantStorage]:
    """What each tenant that the caller sees keeps, by name."""
    name = tables.Tenant.name
    with context.database.read() as session:
        page = paginate(session, select(tables.Tenant).where(caller.sees(name)), name, cursor, limit)
        return Page[TenantStorage](items=[total(session, one) for one in page.items], next=page.next)


def of_tenant(
    context: Context, caller: Caller, name: str, *, cursor: str | None = None, limit: int = 100
) -> StorageReport:
    """What a tenant keeps in all, and by job, the largest first."""
    jobs = _by_job(_job.tenant == name).subquery()
    largest_first = select(jobs).where(jobs.c.total_bytes > 0).order_by(jobs.c.total_bytes.desc(), jobs.c.job)
    with context.database.read() as session:
        kept = total(session, find_tenant(session, caller, name))
        page = paginate(session, largest_first, None, cursor, limit)
    items = [from_row(JobStorage, row) for row in page.items]
    return StorageReport(**dict(kept), items=items, next=page.next)


def of_jobs(session: Session, condition: ColumnElement[bool]) -> list[JobStorage]:
    return [from_row(JobStorage, row) for row in session.execute(_by_job(condition))]


def _by_job(condition: ColumnElement[bool]) -> Select[*tuple[Any, ...]]:
    copies = _COPIES.where(_model.job_id == _job.id).scalar_subquery()
    checkpoints = _CHECKPOINTS.correlate(_job)
    in_all = checkpoints.scalar_subquery() + _job.output_bytes + _LOG_BYTES + copies
    return select(
        _job.id.label("job"),
        _job.name,
        func.nullif(_job.owner, "").label("owner"),
        select(tables.Trial.search_id).where(tables.Trial.job_id == _job.id).label("search"),
        _job.state,
        _job.finished_at,
        checkpoints.where(~_IS_MODEL).scalar_subquery().label("checkpoint_bytes"),
        _job.output_bytes,
        _LOG_BYTES.label("log_bytes"),
        (checkpoints.where(_IS_MODEL).scalar_subquery() + copies).label("model_bytes"),
        in_all.label("total_bytes"),
    ).where(condition, _job.deleted_at.is_(None))


def total(session: Session, tenant: tables.Tenant) -> TenantStorage:
    """What is left of a deleted job counts too, for as long as something holds it."""
    own = _job.tenant == tenant.name
    sums = (
        _CHECKPOINTS.where(own, ~_IS_MODEL),
        _CHECKPOINTS.where(own, _IS_MODEL),
        _COPIES.where(_model.tenant == tenant.name),
        _sum(_job.output_bytes).where(own, _job.deleted_at.is_(None)),
        _sum(_LOG_BYTES).where(own, _job.deleted_at.is_(None)),
        _sum(_upload.size_bytes).where(_upload.tenant == tenant.name, _upload.state == "stored"),
    )
    found = session.execute(select(*(one.correlate(None).scalar_subquery() for one in sums))).one()
    checkpoints, registered, copies, outputs, logs, uploads = found
    return TenantStorage(
        tenant=tenant.name,
        checkpoint_bytes=checkpoints + tenant.frozen_bytes,
        output_bytes=outputs,
        log_bytes=logs,
        model_bytes=registered + copies,
        upload_bytes=uploads,
        total_bytes=sum(found) + tenant.frozen_bytes,
        quota_bytes=tenant.quota_bytes,
        delete_after_days=tenant.delete_after_days,
    )
