"""Who may delete what, and the one transaction that takes a job or search out of every list and route."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import ColumnElement, func, select, update
from sqlalchemy.orm import Session

from shoal.access_wire import Role
from shoal.errors import Conflict, Forbidden
from shoal.service.artifacts import storage_use
from shoal.service.context import Context
from shoal.service.db import tables
from shoal.service.db.job_state import UNFINISHED
from shoal.service.deletion import needs
from shoal.service.identity import audit
from shoal.service.identity.auth import Caller, find_submitted
from shoal.service.jobs import owners

_MOST_NAMED = 10

_job, _checkpoint = tables.Job, tables.Checkpoint


@dataclass(frozen=True)
class Preview:
    """What a deletion would do, for a person to confirm."""

    name: str
    jobs: int
    size_bytes: int
    """Of checkpoints, outputs and logs, without what models keep."""
    pinned: int
    """How many pinned checkpoints would go."""
    models: Sequence[str]


def delete(context: Context, caller: Caller, table: type[tables.Submitted], row_id: str) -> None:
    """Deletes a job, or a search with its trials. Its history and files follow in the background."""
    with context.database.write() as session:
        row = find_submitted(session, caller, table, row_id, to_change=True)
        owners.fill_in(session, [row])
        _check_request(session, caller, row)
        lock_jobs(session, row)
        _check_needs(session, row)
        mark(session, caller, row, row.name)


def preview(context: Context, caller: Caller, table: type[tables.Submitted], row_id: str) -> Preview:
    """Refuses whatever `delete` would."""
    with context.database.read() as session:
        row = find_submitted(session, caller, table, row_id)
        caller.require(Role.MEMBER, row.tenant)
        session.expunge(row)  # Its owner is filled in for the check alone.
        owners.fill_in(session, [row])
        _check_request(session, caller, row)
        _check_needs(session, row)
        stored, ids = storage_use.of_jobs(session, _jobs_of(row)), select(_job.id).where(_jobs_of(row))
        models = select(tables.Model).where(tables.Model.job_id.in_(ids), ~tables.Model.removed)
        pinned = select(func.count()).where(_checkpoint.pinned, _checkpoint.holds == 0)
        return Preview(
            name=row.name,
            jobs=len(stored),
            size_bytes=sum(job.total_bytes - job.model_bytes for job in stored),
            pinned=session.scalars(pinned.where(_checkpoint.job_id.in_(ids))).one(),
            models=[model.reference for model in session.scalars(models.order_by(tables.Model.id))],
        )


def lock_jobs(session: Session, row: tables.Submitted) -> None:
    """Waits for whoever is submitting work that needs the row's jobs, or pinning."""
    session.scalars(select(_job.id).where(_jobs_of(row)).order_by(_job.number).with_for_update()).all()


def mark(session: Session, caller: Caller, row: tables.Submitted, detail: str) -> None:
    """Marks a locked job or search. Its idempotency key is free again, and its quota at once."""
    now = time.time()
    row.deleted_at, row.idempotency_key = now, None
    session.execute(update(_job).where(_jobs_of(row)).values(deleted_at=now, clean_up_at=now))
    unheld = _checkpoint.job_id.in_(select(_job.id).where(_jobs_of(row))), _checkpoint.holds == 0
    session.execute(update(_checkpoint).where(*unheld).values(discarded=True))
    audit.record(session, caller, f"{row.kind()}.delete", row.tenant, row.id, detail)


def _jobs_of(row: tables.Submitted) -> ColumnElement[bool]:
    if isinstance(row, tables.Job):
        return _job.id == row.id
    return _job.id.in_(select(tables.Trial.job_id).filter_by(search_id=row.id))


def _check_request(session: Session, caller: Caller, row: tables.Submitted) -> None:
    named = f"{row.kind().capitalize()} {row.id}"
    if not caller.manages(row.owner, row.tenant):
        admins = f"an admin of tenant {row.tenant}"
        if not row.owner:
            raise Forbidden(f"{named} has no known owner, so only {admins} may delete it.")
        raise Forbidden(f"{named} may be deleted only by its owner, {row.owner}, or by {admins}.")
    if search_id := session.scalar(select(tables.Trial.search_id).filter_by(job_id=row.id)):
        raise Conflict(f"{named} is a trial, and is deleted with its search: `shoal delete {search_id}`.")
    if not row.state.final:
        advice = "Wait until it is cancelled." if row.wanted == "cancel" else "Cancel it first."
        raise Conflict(f"{named} is {row.state}, and only what is over can be deleted. {advice}")
    if trial := session.scalar(select(_job.id).where(_jobs_of(row), _job.state.in_(UNFINISHED))):
        raise Conflict(f"{named} has a trial that is not over: job {trial}. Cancel it first.")


def _check_needs(session: Session, row: tables.Submitted) -> None:
    needed = needs.in_tenant(session, row.tenant)
    ids = session.scalars(select(_job.id).where(_jobs_of(row)))
    if others := list(dict.fromkeys(other for job_id in ids for other in needed.get(job_id, ()))):
        more = f" and {len(others) - _MOST_NAMED:,} more" if len(others) > _MOST_NAMED else ""
        advice = "them to end, or cancel them" if len(others) > 1 else "that to end, or cancel it"
        raise Conflict(
            f"{row.kind().capitalize()} {row.id} is needed by {', '.join(others[:_MOST_NAMED])}{more}. "
            f"Wait for {advice}."
        )
