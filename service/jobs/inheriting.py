"""Gives a job that continues another its own copy of that job's checkpoints, outputs and curves.

The job stays queued until it has them. From then on it needs nothing of its parent's, and its first attempt
restores a checkpoint as the parent's next attempt would have.
"""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from sqlalchemy import func, insert, literal, select
from sqlalchemy.orm import Session

from shoal.errors import Unavailable
from shoal.protocol.progress import Verdicts
from shoal.service.artifacts import retention
from shoal.service.context import Context
from shoal.service.db import job_state, stored, tables
from shoal.service.db.leader import NotLeader
from shoal.spec import StopRule
from shoal.storage.checkpoints import (
    CheckpointStore,
    DamagedCheckpoint,
    Inherited,
    Manifest,
    NewerFormat,
    checkpoint_name,
    resumable,
)
from shoal.storage.job_copies import JobCopy
from shoal.wire import JobState

_TURN_S = 1.0
"""How long one job is copied for before the next has its turn. A file is never cut short."""
_RETRY_S = 10.0
_POINTS = 5000
"""The most rows to copy in one transaction, which on SQLite holds up every other writer."""
_NOT_KEPT = "not kept"
"""As a `resume_from`, it has a restore take the checkpoint itself, and neither another nor a fresh start."""
_WAITING = select(tables.Job).where(tables.Job.state.in_(job_state.UNFINISHED), tables.Job.continues > "")
_log = logging.getLogger(__name__)


class _CannotInherit(Exception):
    """The job fails, with this reason."""


class _JobIsOver(Exception):
    """The job was cancelled, and perhaps deleted, while it was being given its copies."""


def starting_again(parent: tables.Job) -> str:
    """The warning for a job whose parent had a loop, and no checkpoint."""
    return (
        f"Job {parent.id} ended at {parent.samples:,} samples, before its first checkpoint, so training "
        "starts from the beginning. To have a job save sooner, set checkpoints.every_s."
    )


class Inheritances:
    """The leader's copying for all such jobs. After a restart, each job's files are copied again."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._under_way: dict[str, Iterator[None]] = {}
        self._retry_at: dict[str, float] = {}
        self._epoch: int | None = None

    def advance(self) -> bool:
        """Copies a part for each job, and returns whether there is more to do at once."""
        if self._epoch != self._context.lease.epoch:  # Another replica may have gone on meanwhile.
            self._epoch, self._under_way = self._context.lease.epoch, {}
        if self._epoch is None:
            return False
        self._retry_at = {job_id: at for job_id, at in self._retry_at.items() if at > time.time()}
        with self._context.database.read() as session:
            for job in session.scalars(_WAITING):
                if job.awaits_inheritance and job.id not in {*self._under_way, *self._retry_at}:
                    parent = session.scalar(select(tables.Job).filter_by(id=job.continues, deleted_at=None))
                    # The parent's clean-up lists its last checkpoints, and deletes those that it is to lose.
                    if not (parent and parent.clean_up_at and parent.clean_up_at <= time.time()):
                        self._under_way[job.id] = _Inheritance(self._context, job).steps(parent)
        for job_id in list(self._under_way):
            self._take_turn(job_id)
        return bool(self._under_way)

    def _take_turn(self, job_id: str) -> None:
        steps, until = self._under_way.pop(job_id), time.monotonic() + _TURN_S
        try:
            for _ in steps:
                if time.monotonic() >= until:
                    self._under_way[job_id] = steps
                    return
        except (Unavailable, NotLeader):
            raise
        except Exception as error:  # One job's trouble must not hold up the others'.
            _log.warning("Job %s cannot be given its parent's state yet: %s", job_id, error)
            self._retry_at[job_id] = time.time() + _RETRY_S
            with self._context.lease.write() as session:
                if (job := _lock_unfinished(session, job_id)) and job.state == JobState.QUEUED:
                    job.reason = f"{job_state.copying_reason(job.continues)} That will be retried: {error}"


class _Inheritance:
    def __init__(self, context: Context, job: tables.Job) -> None:
        self._context, self._job = context, job
        self._copy = JobCopy(context.storage, job.tenant, job.continues or "", job.id)
        self._warnings: list[str] = []

    def steps(self, parent: tables.Job | None) -> Iterator[None]:
        """Yields after each file, and after each batch of points."""
        try:
            try:
                yield from self._copy_from(parent)
            except _CannotInherit as refusal:
                with self._changing() as (session, job):
                    job_state.set_state(session, job, JobState.FAILED, str(refusal), time.time())
                self._copy.discard()
        except _JobIsOver:
            self._copy.discard()
        except OSError:
            # The job may have been deleted meanwhile, with its parent. No retry would then clear the copies.
            self._copy.discard()
            raise

    def _copy_from(self, parent: tables.Job | None) -> Iterator[None]:
        if parent is None:
            raise _CannotInherit(f"Job {self._job.continues} was deleted before its state was copied.")
        with self._context.database.read() as session:
            wanted = _wanted(retention.list_kept(session, parent.id), self._job)
        self._copy.discard()
        manifests: list[Manifest] = []
        for name, new_name in wanted.items():
            try:
                manifest = CheckpointStore(self._context.storage, parent.id).manifest(name)
                copy = _as_inherited(manifest, wanted, parent, self._job)
                yield from self._checked(self._copy.checkpoint(manifest, copy))
                manifests.append(copy)
            except (DamagedCheckpoint, NewerFormat) as error:
                self._copy.discard_checkpoint(new_name)
                self._warnings.append(f"Checkpoint {name} of job {parent.id} was passed over: {error}.")
        latest = _to_restore(manifests)
        if latest is None and wanted:
            causes = " ".join(self._warnings)
            raise _CannotInherit(f"Job {parent.id} has no checkpoint that can be read. {causes}".strip())
        yield from self._checked(self._copy.outputs())
        starts_again = latest is None and parent.has_loop
        while not starts_again and self._copy_points(parent, latest):
            yield
        self._release(parent, manifests, latest, starts_again=starts_again)

    def _checked(self, steps: Iterator[None]) -> Iterator[None]:
        """Ends the copying soon after the job has been cancelled."""
        checked_at = time.monotonic()
        for _ in steps:
            yield
            if time.monotonic() - checked_at > _TURN_S:
                with self._changing():
                    checked_at = time.monotonic()

    def _copy_points(self, parent: tables.Job, latest: Manifest | None) -> bool:
        """Copies a batch, and returns whether there was one. The copies belong to no attempt of the job's."""
        point = tables.MetricPoint
        with self._changing() as (session, job):
            assert job.inheritance is not None
            rest = point.job_id == parent.id, point.id > job.inheritance.last_point
            batch = select(point.id).where(*rest).order_by(point.id).limit(_POINTS).subquery()
            if (last := session.scalar(select(func.max(batch.c.id)))) is None:
                return False
            columns = {name: point.__table__.c[name] for name in ("at", "name", "samples", "value")}
            own = {"job_id": literal(job.id), "attempt": literal(0), "rolled_back": literal(False)}
            rows = select(*columns.values(), *own.values()).where(*rest, point.id <= last, ~point.rolled_back)
            rows = rows.where(point.samples <= latest.progress.samples) if latest else rows
            copying = insert(point).from_select([*columns, *own], rows.order_by(point.id))
            job.metric_points += (
                session.connection().execute(copying.execution_options(preserve_rowcount=True)).rowcount
            )
            job.inheritance = replace(job.inheritance, last_point=last)
        return True

    def _release(
        self, parent: tables.Job, manifests: list[Manifest], latest: Manifest | None, *, starts_again: bool
    ) -> None:
        with self._changing() as (session, job):
            assert job.inheritance is not None
            now, job.retry_at, job.inheritance = time.time(), 0, replace(job.inheritance, complete=True)
            for manifest in manifests:
                retention.register(session, job.id, manifest)
            job.measure_at = now
            job.training = _first_training(parent, latest)
            if starts_again:
                copied = "outputs"
                self._warnings.append(starting_again(parent))
            else:
                checkpoint = f"checkpoint at {job.samples:,} samples, " if latest else ""
                copied = f"{checkpoint}outputs and curves"
                job.metrics, job.metrics_reach = parent.metrics, parent.metrics_reach
            job_state.add_event(session, job, "continued", f"It has job {parent.id}'s {copied}.", now)
            for warning in self._warnings:
                job_state.add_event(session, job, "warning", warning, now)
        self._context.changed.set()

    @contextmanager
    def _changing(self) -> Iterator[tuple[Session, tables.Job]]:
        with self._context.lease.write() as session:
            if (job := _lock_unfinished(session, self._job.id)) is None:
                raise _JobIsOver
            yield session, job


def _lock_unfinished(session: Session, job_id: str) -> tables.Job | None:
    return session.scalar(_WAITING.filter_by(id=job_id).with_for_update())


def _wanted(kept: Sequence[tables.Checkpoint], job: tables.Job) -> dict[str, str]:
    """The best, the latest, and the one before it, on which a restore may fall back, with their new names.

    Those are attempt 0's, so the copies are older than all that the job itself will save.
    """
    latest = [one for one in kept if resumable(one.files)][:2]
    best = retention.best(kept, job.spec.checkpoints.best)
    names = sorted({one.name for one in (best, *latest) if one}) if latest else []
    return {name: checkpoint_name(0, number) for number, name in enumerate(names, 1)}


def _to_restore(copies: list[Manifest]) -> Manifest | None:
    """The latest, unless it was saved after the script had left its loop, and the one before it is there."""
    names = {one.name for one in copies}
    return next((one for one in copies[::-1] if resumable(one.sha256) and one.resume_from not in names), None)


def _first_training(parent: tables.Job, latest: Manifest | None) -> stored.TrainingStatus | None:
    """Where the new job stands. Its budget is unknown until its script has declared it."""
    if (training := parent.training) is None:
        return None
    if latest:
        training = replace(training, samples=latest.progress.samples, epoch=latest.progress.epoch)
    elif parent.has_loop:
        training = replace(training, samples=0, epoch=0, raw_samples=None)
    return replace(training, time_s={}, sent_bytes=0, total_samples=0, epochs=0).for_next_attempt()


def _as_inherited(manifest: Manifest, names: dict[str, str], parent: tables.Job, job: tables.Job) -> Manifest:
    finished, training = parent.state == JobState.SUCCEEDED, parent.training
    if manifest.inherited:  # The parent has not trained on from it, so an earlier job's script has made it.
        inherited = manifest.inherited.model_copy(
            update={"finished": finished or manifest.inherited.finished}
        )
    elif training:
        inherited = Inherited(
            job=parent.id,
            batch_size=training.base_batch_size,
            epoch_size=training.dataset_size,
            total_samples=training.total_samples,
            finished=finished,
        )
    else:
        raise DamagedCheckpoint("the job never reported its budget")
    resume_from = None if manifest.resume_from is None else names.get(manifest.resume_from, _NOT_KEPT)
    verdicts = _reopened(manifest.verdicts, parent.spec.stop, job.spec.stop, finished=finished)
    changes = {"name": names[manifest.name], "inherited": inherited, "resume_from": resume_from}
    return manifest.model_copy(update=changes | {"verdicts": verdicts})


def _reopened(
    verdicts: Verdicts, earlier: StopRule | None, rule: StopRule | None, *, finished: bool
) -> Verdicts:
    """A job that failed after its training had been stopped stays stopped, unless its rule is another."""
    if not (earlier and rule and (earlier.metric, earlier.mode) == (rule.metric, rule.mode)):
        verdicts = replace(verdicts, best_score=None, stale=0, epoch_improved=None)
    if verdicts.stop_reason and (finished or rule != earlier):
        return replace(verdicts, stop_reason=None, stale=0)
    return verdicts
