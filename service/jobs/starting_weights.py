"""Finds the checkpoint that a spec's `start_from` refers to."""

import time
from typing import TypeVar

from sqlalchemy import select
from sqlalchemy.orm import Session

from shoal.access_wire import Role
from shoal.errors import Invalid
from shoal.service.artifacts import registry, retention
from shoal.service.db import tables
from shoal.service.identity.auth import Caller
from shoal.service.jobs import chains
from shoal.spec import JobSpec, StartFrom

Spec = TypeVar("Spec", bound=JobSpec)


def resolve(session: Session, spec: Spec, *, hold: bool = True, waits: bool = False) -> Spec:
    """The spec with an exact checkpoint or version, which `hold` keeps from being cleaned up until `release`.

    If it `waits` for its parents, the latest or best of a job that still trains is left to `resolve_rest`.
    """
    if (start := spec.start_from) is None:
        return spec
    # It is the job's tenant that must see the weights, whatever else the submitter may.
    tenant = Caller(spec.tenant, {spec.tenant: Role.VIEWER})
    if start.model:
        owner, _, name = start.model.rpartition("/")
        model = registry.find(session, tenant, owner, name)
        if not model.checkpoint:
            raise Invalid(
                f"start_from: model {model.reference} holds output files, and only a checkpoint's weights "
                "can start a job. Download the model, and have the script load it."
            )
        job_id, wanted = model.job_id, model.checkpoint
    else:
        job_id, wanted = chains.find_to_use(session, tenant, start.job or "").id, start.checkpoint or "latest"
    job = session.scalars(select(tables.Job).filter_by(id=job_id)).one()
    may_change = wanted == "latest" or (wanted == "best" and job.spec.checkpoints.best)
    if waits and may_change and not job.state.final:
        return spec
    checkpoint = retention.find(job, retention.list_kept(session, job_id, lock=hold), wanted)
    if hold:
        checkpoint.holds += 1
    exact = (
        StartFrom(model=model.reference) if start.model else StartFrom(job=job_id, checkpoint=checkpoint.name)
    )
    return spec.model_copy(update={"start_from": exact})


def resolve_rest(session: Session, spec: Spec) -> Spec:
    """Chooses the checkpoint that `resolve` has left open, if any, now that the wait is over."""
    return resolve(session, spec) if spec.start_from and is_open(spec.start_from) else spec


def is_open(start: StartFrom) -> bool:
    """Whether the checkpoint of a stored spec has yet to be chosen, and so is not held."""
    return start.job is not None and start.checkpoint in (None, "latest", "best")


def release(session: Session, spec: JobSpec) -> None:
    """Lets go of the checkpoint that `resolve` has held for a job or search, which is deleted."""
    if spec.start_from and not is_open(spec.start_from) and (held := source(session, spec)):
        job = session.scalars(select(tables.Job).filter_by(id=held[0]).with_for_update()).one()
        session.get_one(tables.Checkpoint, held, with_for_update=True).holds -= 1
        job.clean_up_at = time.time()


def source(session: Session, spec: JobSpec) -> tuple[str, str] | None:
    """The job and checkpoint of a resolved spec, even if its model has since been removed or withdrawn."""
    if (start := spec.start_from) is None:
        return None
    if start.job and start.checkpoint:
        return start.job, start.checkpoint
    tenant, _, model = (start.model or "").partition("/")
    name, _, version = model.partition(":")
    row = session.scalars(
        select(tables.Model).filter_by(tenant=tenant, name=name, version=int(version))
    ).one()
    return row.job_id, row.checkpoint
