"""Which of a job's checkpoints are listed and kept, and the deletion of the rest and of unused copies."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from shoal.errors import NotFound, Unavailable
from shoal.service.artifacts.output_copies import OutputCopies
from shoal.service.context import Context
from shoal.service.db import tables
from shoal.spec import Goal
from shoal.storage.checkpoints import (
    CheckpointStore,
    DamagedCheckpoint,
    Manifest,
    NewerFormat,
    checkpoint_name,
    resumable,
)
from shoal.storage.frozen import FrozenStore

RETRY_S = 10
_log = logging.getLogger(__name__)


def list_kept(session: Session, job_id: str, *, lock: bool = False) -> Sequence[tables.Checkpoint]:
    """A job's checkpoints, newest first. Whoever holds or discards one must `lock` them."""
    query = select(tables.Checkpoint).where(tables.Checkpoint.job_id == job_id, ~tables.Checkpoint.discarded)
    query = query.order_by(tables.Checkpoint.name.desc())
    return session.scalars(query.with_for_update() if lock else query).all()


def find(job: tables.Job, kept: Sequence[tables.Checkpoint], name: str) -> tables.Checkpoint:
    """The checkpoint with this name, which may also be `latest` or `best`."""
    aliases = {"latest": latest(kept), "best": best(kept, job.spec.checkpoints.best)}
    row = aliases.get(name) or next((row for row in kept if row.name == name), None)
    if row is None:
        raise NotFound(f"Job {job.id} has no checkpoint {name!r}.")
    return row


def latest(kept: Sequence[tables.Checkpoint]) -> tables.Checkpoint | None:
    return next((one for one in kept if resumable(one.files)), None)


def best(checkpoints: Sequence[tables.Checkpoint], goal: Goal | None) -> tables.Checkpoint | None:
    """In a tie the earliest wins, since a later one may only repeat the value for weights not yet scored."""
    if goal is None:
        return None
    scored = [one for one in checkpoints if math.isfinite(one.metrics.get(goal.metric, math.nan))]
    return min(scored, key=lambda one: (-goal.score(one.metrics[goal.metric]), one.name), default=None)


def register(session: Session, job_id: str, manifest: Manifest) -> None:
    """Lists a checkpoint of a locked job, unless it is known."""
    if session.get(tables.Checkpoint, (job_id, manifest.name)) is None:
        session.add(
            tables.Checkpoint(
                job_id=job_id,
                name=manifest.name,
                created_at=manifest.created_at,
                epoch=manifest.progress.epoch,
                samples=manifest.progress.samples,
                metrics=manifest.metrics,
                size_bytes=manifest.size_bytes,
                files=manifest.files,
            )
        )


def clean_up(context: Context) -> None:
    """Cleans up after every job that is due. Storage can be slow, so this runs apart from the reconciler."""
    with context.database.read() as session:
        query = select(tables.Job).filter_by(deleted_at=None)
        due = session.scalars(query.where(tables.Job.clean_up_at <= time.time())).all()

    def clean_up_one(job: tables.Job) -> float | None:
        _clean_up_job(context, job.id, job.tenant)
        return _clean_up_copies(context, job) if job.state.final else None

    work_through(context, due, clean_up_one)


def work_through(
    context: Context, due: Sequence[tables.Job], work: Callable[[tables.Job], float | None]
) -> None:
    """Calls `work` for each job whose `clean_up_at` has come. It returns when the job is due again."""
    for job in due:
        try:
            again_at = work(job)
        except Unavailable:
            raise
        except Exception as error:  # One job's trouble must not hold up the others'.
            _log.warning("The files of job %s cannot be cleaned up yet: %s", job.id, error)
            again_at = time.time() + RETRY_S
        with context.lease.write() as session:
            # If it has come due again meanwhile, it stays due.
            unchanged = update(tables.Job).filter_by(id=job.id, clean_up_at=job.clean_up_at)
            session.execute(unchanged.values(clean_up_at=again_at, measure_at=time.time()))


def _clean_up_job(context: Context, job_id: str, tenant: str) -> None:
    store, frozen = CheckpointStore(context.storage, job_id), FrozenStore(context.storage, tenant)
    with context.database.read() as session:
        known = set(session.scalars(select(tables.Checkpoint.name).filter_by(job_id=job_id)))
        ended = select(tables.Attempt.number).filter_by(job_id=job_id).where(tables.Attempt.ended_at > 0)
        first_open = checkpoint_name(max(session.scalars(ended), default=0) + 1, 0)
    referring = frozen.checkpoints(job_id)  # A worker stores the reference before any other file.
    begun, sealed = referring.union(store.names(unsealed=True)), store.names()

    # A coordinator can seal a checkpoint and die before it has reported it.
    unreported = []
    for name in set(sealed) - known:
        with suppress(DamagedCheckpoint, NewerFormat):
            unreported.append(store.manifest(name))
    with context.lease.write() as session:
        job = session.scalars(select(tables.Job).filter_by(id=job_id).with_for_update()).one()
        for manifest in unreported:
            register(session, job_id, manifest)
        discarded = _discard_surplus(session, job)

    # A folder that is newer than every checkpoint, in an attempt that goes on, may still be being written.
    abandoned = [name for name in begun - set(sealed) - known if name < max([first_open, *sealed])]
    for name in (*discarded, *abandoned):
        store.delete(name)
    frozen.release(job_id, referring.intersection([*discarded, *abandoned]))
    with context.lease.write() as session:
        session.execute(
            delete(tables.Checkpoint).filter_by(job_id=job_id).where(tables.Checkpoint.name.in_(discarded))
        )


def _clean_up_copies(context: Context, job: tables.Job) -> float | None:
    with context.database.read() as session:
        models = session.scalars(select(tables.Model).filter_by(tenant=job.tenant, job_id=job.id)).all()
    return OutputCopies(context.storage, job.tenant, job.id).clean_up(models)


def _discard_surplus(session: Session, job: tables.Job) -> Sequence[str]:
    checkpoints = list_kept(session, job.id, lock=True)
    best_one = best(checkpoints, job.spec.checkpoints.best)
    wanted = [best_one, *[one for one in checkpoints if resumable(one.files)][: job.spec.checkpoints.keep]]
    for checkpoint in checkpoints:
        checkpoint.discarded = not (checkpoint.pinned or checkpoint.holds or checkpoint in wanted)
    return session.scalars(select(tables.Checkpoint.name).filter_by(job_id=job.id, discarded=True)).all()
