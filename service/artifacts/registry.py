"""The registry of models. A version refers to a job's checkpoint, and keeps it from being cleaned up."""

import math
import time
from collections.abc import Sequence
from datetime import UTC, datetime

from sqlalchemy import ColumnElement, func, or_, select
from sqlalchemy.orm import Session

from shoal.access_wire import Role
from shoal.errors import Invalid, NotFound
from shoal.model_wire import Model, NewModel
from shoal.service.artifacts import files, retention
from shoal.service.context import Context
from shoal.service.db import tables
from shoal.service.db.paging import filter_by_given, paginate
from shoal.service.identity import audit
from shoal.service.identity.auth import Caller, find_job, find_tenant
from shoal.spec import Mode
from shoal.storage.checkpoints import WEIGHTS
from shoal.wire import Page

_model, _share, _metric = tables.Model, tables.ModelShare, tables.ModelMetric


def register(context: Context, caller: Caller, new: NewModel) -> Model:
    """Registers a checkpoint as a model's next version. Repeating that gives the same version."""
    with context.database.write() as session:
        job = find_job(session, caller, new.job, to_change=True)
        find_tenant(session, caller, job.tenant, lock=True)  # So that two get different versions.
        checkpoint = retention.find(job, retention.list_kept(session, job.id, lock=True), new.checkpoint)
        same_name = select(_model).filter_by(tenant=job.tenant, name=new.name)
        row = session.scalar(same_name.filter_by(job_id=job.id, checkpoint=checkpoint.name, removed=False))
        if row is None:
            row = _model(
                tenant=job.tenant,
                name=new.name,
                version=1 + (session.scalar(same_name.with_only_columns(func.max(_model.version))) or 0),
                description=new.description,
                created_at=time.time(),
                created_by=caller.name,
                job_id=job.id,
                checkpoint=checkpoint.name,
            )
            session.add(row)
            session.flush()
            checkpoint.holds += 1
            finite = {name: value for name, value in checkpoint.metrics.items() if math.isfinite(value)}
            session.add_all(
                _metric(model_id=row.id, name=name, value=value) for name, value in finite.items()
            )
            audit.record(session, caller, "model.register", job.tenant, row.reference, job.id)
        return _describe(session, caller, [row])[0]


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


def weights(context: Context, caller: Caller, tenant: str | None, model: str) -> files.Download:
    """A model's safetensors file."""
    with context.database.read() as session:
        row = find(session, caller, tenant, model)
    return files.of_checkpoint(context, row.job_id, row.checkpoint, WEIGHTS)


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
    """Removes a version. Its number is never used again, and its checkpoint may be cleaned up."""
    with context.database.write() as session:
        row = _to_change(session, caller, tenant, model)
        if ":" not in model:
            raise Invalid(f"Say which version to remove, such as {row.name}:{row.version}.")
        row.removed = True
        session.get_one(tables.Checkpoint, (row.job_id, row.checkpoint), with_for_update=True).holds -= 1
        find_job(session, caller, row.job_id).clean_up_at = time.time()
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


def _to_change(session: Session, caller: Caller, tenant: str | None, model: str) -> tables.Model:
    """Finds a model and locks its job, which is the lock that changes to a model take."""
    row = find(session, caller, tenant, model)
    caller.require(Role.MEMBER, row.tenant)
    find_job(session, caller, row.job_id, to_change=True)
    return find(session, caller, tenant, f"{row.name}:{row.version}")  # It may have been removed meanwhile.


def _visible(caller: Caller) -> ColumnElement[bool]:
    shared = select(_share.model_id).where(caller.sees(_share.tenant))
    return ~_model.removed & or_(caller.sees(_model.tenant), _model.id.in_(shared))


def _describe(session: Session, caller: Caller, rows: Sequence[tables.Model]) -> list[Model]:
    ids = [row.id for row in rows]
    shares = session.scalars(select(_share).where(_share.model_id.in_(ids)).order_by(_share.tenant)).all()
    saved = (tables.Checkpoint.job_id == _model.job_id) & (tables.Checkpoint.name == _model.checkpoint)
    origins = select(_model.id, tables.Job.spec, tables.Checkpoint).join_from(_model, tables.Job)
    found = session.execute(origins.join(tables.Checkpoint, saved).where(_model.id.in_(ids)))
    lineage = {model_id: (spec, checkpoint) for model_id, spec, checkpoint in found}
    described = []
    for row in rows:
        (spec, checkpoint), own = lineage[row.id], caller.has(Role.VIEWER, row.tenant)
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
                checkpoint=row.checkpoint if own else None,
                spec=spec if own else None,
                code=spec.code,
                samples=checkpoint.samples,
                metrics=checkpoint.metrics,
                shared_with=[other for other in others if own or caller.has(Role.VIEWER, other)],
            )
        )
    return described
