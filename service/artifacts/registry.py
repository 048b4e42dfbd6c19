"""The registry of models. A version keeps a job's checkpoint from being cleaned up, or copies its outputs."""

import math
import time
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from sqlalchemy import ColumnElement, func, or_, select
from sqlalchemy.orm import Session

from shoal.access_wire import Role
from shoal.errors import Conflict, Invalid, NotFound, Unavailable
from shoal.model_wire import Model, NewModel
from shoal.service.artifacts import files, quotas, retention
from shoal.service.artifacts.output_copies import ABANDONED_S, ALL, OutputCopies
from shoal.service.context import Context
from shoal.service.db import tables
from shoal.service.db.paging import filter_by_given, paginate
from shoal.service.identity import audit
from shoal.service.identity.auth import Caller, find_job, find_tenant
from shoal.spec import Mode
from shoal.storage.stores import output_prefix
from shoal.wire import JobState, Page

_model, _share, _metric = tables.Model, tables.ModelShare, tables.ModelMetric


def register(context: Context, caller: Caller, new: NewModel) -> Model:
    """Registers a job's checkpoint or outputs as a model's next version. A repeat gives the same one."""
    with context.database.write() as session:
        job = find_job(session, caller, new.job, to_change=True)
        find_tenant(session, caller, job.tenant, lock=True)  # So that two get different versions.
        kept = retention.list_kept(session, job.id, lock=True)
        if new.output is None and (kept or new.names_its_source):
            checkpoint = retention.find(job, kept, new.checkpoint)
            if not (row := _registered(session, job, new, checkpoint=checkpoint.name)):
                row = _add(session, caller, job, new, checkpoint.metrics, checkpoint=checkpoint.name)
                checkpoint.holds += 1
            return _describe(session, caller, [row])[0]
    with files.outage_reported():
        return _register_outputs(context, caller, job, new)


def get(context: Context, caller: Caller, tenant: str | None, model: str) -> Model:
    """A model, given as `NAME:VERSION`, or as `NAME` for the newest that the caller sees."""
    with context.database.read() as session:
        return _describe(session, caller, [find(session, caller, tenant, model)])[0]


def list_models(
    context: Context,
    caller: Caller,
    *,
    tenant: str | None = None,
    name: str | None = None,
    metric: str | None = None,
    mode: Mode = "max",
    least: float | None = None,
    most: float | None = None,
    cursor: str | None = None,
    limit: int = 100,
) -> Page[Model]:
    """Models, newest first. With `metric`, those whose value is within the bounds, the best first."""
    query = filter_by_given(select(_model), tenant=tenant, name=name).where(_visible(caller))
    if metric is not None:
        query = query.join(_metric).where(_metric.name == metric)
        query = query if least is None else query.where(_metric.value >= least)
        query = query if most is None else query.where(_metric.value <= most)
        query = query.order_by(_metric.value.desc() if mode == "max" else _metric.value)
    elif least is not None or most is not None:
        raise Invalid("A bound needs a metric.")
    with context.database.read() as session:
        page = paginate(session, query.order_by(_model.id.desc()), None, cursor, limit)
        return Page[Model](items=_describe(session, caller, page.items), next=page.next)


def metric_names(
    context: Context, caller: Caller, *, tenant: str | None = None, name: str | None = None, limit: int = 1000
) -> list[str]:
    """The metrics that `list_models` can sort these models by."""
    models = filter_by_given(select(_model.id), tenant=tenant, name=name).where(_visible(caller))
    query = select(_metric.name).where(_metric.model_id.in_(models)).distinct().order_by(_metric.name)
    with context.database.read() as session:
        return list(session.scalars(query.limit(limit)))


def share(
    context: Context, caller: Caller, tenant: str | None, model: str, other: str, *, shared: bool
) -> Model:
    """Lets another tenant see a version, download it and start jobs from it; or ends that."""
    with context.database.write() as session:
        row = _to_change(session, caller, tenant, model)
        if other == row.tenant or session.get(tables.Tenant, other) is None:
            raise NotFound(f"There is no other tenant {other!r}.")
        grant = session.get(_share, (row.id, other))
        if shared != (grant is not None):
            if grant:
                session.delete(grant)
            else:
                session.add(_share(model_id=row.id, tenant=other))
            action = "model.share" if shared else "model.unshare"
            audit.record(session, caller, action, row.tenant, row.reference, other)
        return _describe(session, caller, [row])[0]


def remove(context: Context, caller: Caller, tenant: str | None, model: str) -> None:
    """Removes a version. Its number is never used again, and its files may be cleaned up."""
    with context.database.write() as session:
        row = _to_change(session, caller, tenant, model)
        if ":" not in model:
            raise Invalid(f"Say which version to remove, such as {row.name}:{row.version}.")
        row.removed = True
        if row.checkpoint:
            session.get_one(tables.Checkpoint, (row.job_id, row.checkpoint), with_for_update=True).holds -= 1
        _lock_job(session, row).clean_up_at = time.time()
        audit.record(session, caller, "model.remove", row.tenant, row.reference)


def find(session: Session, caller: Caller, tenant: str | None, model: str) -> tables.Model:
    tenant = tenant or caller.home_tenant
    name, versioned, version = model.partition(":")
    query = select(_model).filter_by(tenant=tenant, name=name).where(_visible(caller))
    if versioned:
        query = query.filter_by(version=int(version) if version.isdecimal() and len(version) < 10 else 0)
    if (row := session.scalar(query.order_by(_model.version.desc()).limit(1))) is None:
        raise NotFound(f"There is no model {f'{tenant}/{model}'!r}.")
    return row


def _register_outputs(context: Context, caller: Caller, job: tables.Job, new: NewModel) -> Model:
    """The copy can take long, so it is made outside any transaction, and has no row until it is whole."""
    copies = OutputCopies(context.storage, job.tenant, job.id)
    if not (new.output or context.storage.listing(output_prefix(job.id))):
        raise NotFound(f"Job {job.id} ({job.state}) has no checkpoint and no outputs. {job.reason}")
    if not job.state.final:
        raise Conflict(f"Job {job.id} is {job.state}. Its outputs can be registered once it has ended.")
    if job.state != JobState.SUCCEEDED and new.output is None:
        raise Conflict(
            f"Job {job.id} ({job.state}) has no checkpoint, and its outputs may be unfinished. "
            "To register them even so, name the output: `--output .` takes them all."
        )
    output, names = copies.select(new.output or ALL)
    expected_bytes = copies.size_of(names)
    with context.database.write() as session:
        job = find_job(session, caller, job.id, to_change=True)
        if row := _registered(session, job, new, output=output):
            return _describe(session, caller, [row])[0]
        quotas.require_room(session, job.tenant, expected_bytes)
        job.clean_up_at = job.clean_up_at or time.time() + ABANDONED_S  # In case this server stops midway.
    copy_id, size_bytes = copies.make(names)
    try:
        with context.database.write() as session:
            job = find_job(session, caller, job.id, to_change=True)
            find_tenant(session, caller, job.tenant, lock=True)
            if not (row := _registered(session, job, new, output=output)):
                copy = {"copy_id": copy_id, "file_count": len(names), "size_bytes": size_bytes}
                row = _add(session, caller, job, new, job.metrics, checkpoint="", output=output, **copy)
            model = _describe(session, caller, [row])[0]
    except NotFound:  # The job has been deleted meanwhile, so the copy may not be whole.
        copies.delete(copy_id)
        raise
    if row.copy_id != copy_id:  # The same request, sent twice, has overtaken this one.
        copies.delete(copy_id)
    return model


def _registered(session: Session, job: tables.Job, new: NewModel, **source: str) -> tables.Model | None:
    same = select(_model).filter_by(tenant=job.tenant, name=new.name, job_id=job.id, removed=False)
    return session.scalar(same.filter_by(**source))


def _add(
    session: Session,
    caller: Caller,
    job: tables.Job,
    new: NewModel,
    metrics: Mapping[str, float],
    **source: object,
) -> tables.Model:
    """Adds the next version. The tenant must be locked."""
    newest = session.scalar(select(func.max(_model.version)).filter_by(tenant=job.tenant, name=new.name))
    row = _model(
        tenant=job.tenant,
        name=new.name,
        version=1 + (newest or 0),
        description=new.description,
        created_at=time.time(),
        created_by=caller.name,
        job_id=job.id,
        **source,
    )
    session.add(row)
    session.flush()
    finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
    session.add_all(_metric(model_id=row.id, name=name, value=value) for name, value in finite.items())
    audit.record(session, caller, "model.register", job.tenant, row.reference, job.id)
    return row


def _to_change(session: Session, caller: Caller, tenant: str | None, model: str) -> tables.Model:
    """Finds a model and locks its job, which is the lock that changes to a model take."""
    row = find(session, caller, tenant, model)
    caller.require(Role.MEMBER, row.tenant)
    _lock_job(session, row)
    return find(session, caller, tenant, f"{row.name}:{row.version}")  # It may have been removed meanwhile.


def _lock_job(session: Session, row: tables.Model) -> tables.Job:
    """A model's job has its row even if it is deleted, until the model is removed."""
    if job := session.scalar(select(tables.Job).filter_by(id=row.job_id).with_for_update()):
        return job
    raise NotFound(f"There is no model {row.reference!r}.")


def _visible(caller: Caller) -> ColumnElement[bool]:
    shared = select(_share.model_id).where(caller.sees(_share.tenant))
    return ~_model.removed & or_(caller.sees(_model.tenant), _model.id.in_(shared))


def _describe(session: Session, caller: Caller, rows: Sequence[tables.Model]) -> list[Model]:
    ids = [row.id for row in rows]
    shares = session.scalars(select(_share).where(_share.model_id.in_(ids)).order_by(_share.tenant)).all()
    saved = (tables.Checkpoint.job_id == _model.job_id) & (tables.Checkpoint.name == _model.checkpoint)
    origins = (
        select(_model.id, tables.Job, tables.Checkpoint, tables.Trial.search_id)
        .join_from(_model, tables.Job, tables.Job.id == _model.job_id)
        .outerjoin(tables.Checkpoint, saved)
        .outerjoin(tables.Trial, tables.Trial.job_id == _model.job_id)
    )
    found = session.execute(origins.where(_model.id.in_(ids)))
    lineage = {model_id: (job, checkpoint, search_id) for model_id, job, checkpoint, search_id in found}
    described = []
    for row in rows:
        if row.id not in lineage:  # It has been removed meanwhile, and its deleted job has gone with it.
            raise Unavailable(f"Model {row.reference} has just been removed. Try again.")
        (job, checkpoint, search_id), own = lineage[row.id], caller.has(Role.VIEWER, row.tenant)
        others = [one.tenant for one in shares if one.model_id == row.id]
        described.append(
            Model(
                tenant=row.tenant,
                name=row.name,
                version=row.version,
                description=row.description,
                created_at=datetime.fromtimestamp(row.created_at, UTC),
                created_by=row.created_by if own else None,
                job=row.job_id if own else None,
                job_deleted=own and job.deleted_at is not None,
                search=search_id if own and job.deleted_at is None else None,
                checkpoint=row.checkpoint if own and checkpoint else None,
                output=row.output,
                file_count=row.file_count,
                size_bytes=row.size_bytes,
                spec=job.spec if own else None,
                code=job.spec.code,
                samples=(checkpoint or job).samples,
                unit=job.unit,
                metrics=(checkpoint or job).metrics,
                shared_with=[other for other in others if own or caller.has(Role.VIEWER, other)],
            )
        )
    return described
