"""Submitting, reading and controlling jobs. These write what is wanted; the reconciler brings it about."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Literal

from pydantic import ValidationError
from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import Session

from shoal import wire
from shoal.errors import Conflict, Invalid
from shoal.service.context import Context
from shoal.service.db import tables
from shoal.service.db.job_state import add_event, set_state, set_wanted
from shoal.service.db.paging import filter_by_given, paginate
from shoal.service.db.replies import from_row
from shoal.service.identity import audit
from shoal.service.identity.auth import Caller, Submitted, find_job, find_submitted, sha256
from shoal.service.jobs import admission, earlier_runs, naming, priorities, spec_warnings, submission
from shoal.spec import JobSpec, Workers
from shoal.wire import JobState


def submit(context: Context, caller: Caller, spec: JobSpec, idempotency_key: str | None = None) -> wire.Job:
    """Accepts a job. The same key and spec again give the job that they gave at first."""
    return begin_submit(context, caller, spec, idempotency_key).result()


def begin_submit(context: Context, caller: Caller, spec: JobSpec, key: str | None) -> Future[wire.Job]:
    """`submit`, for a caller that cannot block."""

    def accept(requests: list[submission.JobRequest]) -> list[wire.Job | Exception]:
        outcomes = submission.accept(context, requests)
        context.changed.set()
        return [one if isinstance(one, Exception) else describe(one) for one in outcomes]

    request = submission.JobRequest(caller, admission.with_tenant(caller, spec), sha256(key) if key else None)
    return context.submissions.add(request, accept)


def get(context: Context, caller: Caller, job_id: str) -> wire.Job:
    with context.database.read() as session:
        return describe(find_job(session, caller, job_id))


def list_jobs(
    context: Context,
    caller: Caller,
    *,
    tenant: str | None = None,
    states: Sequence[JobState] = (),
    name: str | None = None,
    owner: str | None = None,
    labels: Sequence[str] = (),
    cursor: str | None = None,
    limit: int = 100,
) -> wire.Page[wire.Job]:
    """Jobs, newest first."""
    query = filter_by_given(select(tables.Job), tenant=tenant, name=name, owner=owner)
    query = query.filter_by(deleted_at=None).where(caller.sees(tables.Job.tenant), *map(labelled, labels))
    if states:
        query = query.where(tables.Job.state.in_(states))
    with context.database.read() as session:
        page = paginate(session, query, tables.Job.number, cursor, limit, descending=True)
    return wire.Page[wire.Job](items=[describe(job) for job in page.items], next=page.next)


def labelled(label: str) -> ColumnElement[bool]:
    """The condition on jobs for `NAME=VALUE`, or for `NAME` with any value."""
    name, has_value, value = label.partition("=")
    query = select(tables.JobLabel.job_id).filter_by(name=name)
    return tables.Job.id.in_(query.filter_by(value=value) if has_value else query)


def cancel(context: Context, caller: Caller, job_id: str) -> wire.Job:
    """Ends a job. One that holds workers becomes `cancelled` once they have gone."""
    with changing(context, caller, tables.Job, job_id) as (session, job):
        if not job.state.final and job.wanted != "cancel":
            _pause_or_cancel(session, caller, job, "cancel")
    return describe(job)


def pause(context: Context, caller: Caller, job_id: str) -> wire.Job:
    """Has a job save a checkpoint and give up its workers."""
    with changing(context, caller, tables.Job, job_id) as (session, job):
        require_open(job, "paused")
        if job.wanted != "pause":
            _pause_or_cancel(session, caller, job, "pause")
    return describe(job)


def resume(context: Context, caller: Caller, job_id: str) -> wire.Job:
    """Puts a paused job back in the queue."""
    with changing(context, caller, tables.Job, job_id) as (session, job):
        require_open(job, "resumed")
        if job.wanted == "pause":
            set_wanted(session, job, "run", f"Resumed by {caller.name}.", time.time())
            audit.record(session, caller, "job.resume", job.tenant, job.id)
    return describe(job)


def patch(context: Context, caller: Caller, job_id: str, change: wire.JobPatch) -> wire.Job:
    """Changes a job's name, labels, bounds or priority."""
    with changing(context, caller, tables.Job, job_id) as (session, job):
        if not change.only_renames:
            require_open(job, "changed")
        naming.apply(session, caller, job, change)
        if change.workers and (workers := _scaled(job.spec, change.workers)) != job.spec.workers:
            job.spec = admission.Checker(session).admit(caller, _revised(job.spec, workers=workers))
            earlier_runs.refresh(session, job.fingerprint, [job])
            size = f"between {workers.min} and {workers.max}" if workers.min < workers.max else workers.min
            blocks = f", in blocks of {workers.per_replica}," if workers.sharded else ""
            _record_update(session, caller, job, f"Workers set to {size}{blocks} by {caller.name}.")
        if change.priority is not None and change.priority != job.spec.priority:
            priorities.check_change(session, caller, job, change.priority)
            job.spec = _revised(job.spec, priority=change.priority)
            _record_update(session, caller, job, f"Priority set to {change.priority} by {caller.name}.")
    return describe(job)


@contextmanager
def changing(
    context: Context, caller: Caller, table: type[Submitted], row_id: str
) -> Iterator[tuple[Session, Submitted]]:
    """A transaction in which a job or search is locked, after which the reconciler is woken."""
    with context.database.write() as session:
        yield session, find_submitted(session, caller, table, row_id, to_change=True)
    context.changed.set()


def require_open(row: tables.Submitted, changed: str) -> None:
    """Refuses a change to a job or search that has ended, or is being cancelled."""
    if row.state.final or row.wanted == "cancel":
        status = f"is in state {row.state}" if row.state.final else "is being cancelled"
        raise Conflict(f"{row.kind().capitalize()} {row.id} {status}, and cannot be {changed}.")


def _pause_or_cancel(
    session: Session, caller: Caller, job: tables.Job, wanted: Literal["pause", "cancel"]
) -> None:
    now = time.time()
    state = JobState.PAUSED if wanted == "pause" else JobState.CANCELLED
    set_wanted(session, job, wanted, f"Asked to {wanted} by {caller.name}.", now)
    audit.record(session, caller, f"job.{wanted}", job.tenant, job.id)
    attempt = session.get(tables.Attempt, (job.id, job.attempts))
    if attempt is None or attempt.ended_at is not None:
        set_state(session, job, state, f"{state.capitalize()} on request.", now)
    else:
        set_state(session, job, job.state, "Pausing." if wanted == "pause" else "Cancelling.", now)


def _record_update(session: Session, caller: Caller, job: tables.Job, message: str) -> None:
    add_event(session, job, "requested", message, time.time())
    audit.record(session, caller, "job.update", job.tenant, job.id, message)


def _scaled(spec: JobSpec, bounds: wire.WorkerRange) -> Workers:
    workers = _in_blocks_of(spec, bounds.per_block)
    least = bounds.min or min(workers.min, bounds.max or workers.min)
    most = bounds.max or max(workers.max, least)
    if least > most:
        raise Invalid(f"workers: min ({least}) is above max ({most}).")
    if not spec.elastic and least == workers.min and (bounds.max or least) > least:
        raise Invalid(
            f"workers: a job with `elastic: false` runs at its min ({least}), so a max of {most} would do "
            f"nothing. Set min, as `shoal scale JOB {most}` does, which starts the job again at that size."
        )
    return workers.model_copy(update={"min": least, "max": most if spec.elastic else least})


def _in_blocks_of(spec: JobSpec, per_block: int | None) -> Workers:
    """The job's workers with this size of block, or with its own, which must not follow a new `min`."""
    workers = spec.workers
    if not workers.sharded:
        if per_block:
            raise Invalid("workers: only a sharded job's per_block can be changed.")
        return workers
    if not spec.elastic:
        return workers.model_copy(update={"min": per_block or workers.min, "per_block": per_block})
    block = per_block or workers.per_replica
    least = -(-workers.min // block) * block
    most = max(least, workers.max // block * block)
    return workers.model_copy(update={"min": least, "max": most, "per_block": block})


def _revised(spec: JobSpec, **fields: object) -> JobSpec:
    try:
        return JobSpec.model_validate(spec.model_copy(update=fields).model_dump())
    except ValidationError as error:
        problem = error.errors()[0]
        cause = problem["msg"].removeprefix("Value error, ")
        raise Invalid(f"{'.'.join(map(str, problem['loc'])) or 'spec'}: {cause}.") from None


def describe(job: tables.Job) -> wire.Job:
    """A job's row in the form that the API returns."""
    described = from_row(
        wire.Job, job, worker_hours=job.worker_s / 3600, warnings=spec_warnings.find(job.spec)
    )
    if training := job.training:
        described.total_samples = training.total_samples or None
        if training.unit == "samples":
            described.raw_samples = training.raw_samples
            described.batch_size, described.epochs = training.batch_size, training.epochs or None
            described.epoch = training.epochs if job.spent_budget else training.epoch
            described.sync = wire.Periods(
                local_steps=training.local_steps,
                block_rounds=training.block_rounds,
                overlap=training.overlap,
                fragments=training.fragments,
                compression=training.compression,
            )
        described.time_s, described.sent_bytes = training.time_s, training.sent_bytes
        if job.state == JobState.RUNNING and training.samples_per_s:
            described.samples_per_s = training.samples_per_s
            if training.total_samples:
                samples_left = max(0, training.total_samples - training.samples)
                described.time_left_s = samples_left / training.samples_per_s
    return described
