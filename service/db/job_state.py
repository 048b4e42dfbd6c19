"""The functions that change a job's state and record its events. Nothing else sets the state."""

from collections.abc import Sequence

from sqlalchemy.orm import Session

from shoal.service.db import notifying, tables
from shoal.wire import JobState

UNFINISHED = [state for state in JobState if not state.final]
AWAITING_PLAN = "Waiting for the scheduler."
_MOST_NAMED = 5


def waiting_reason(awaited: Sequence[str]) -> str:
    """The reason of a queued job, given the ids of the parents that it waits for, if any."""
    if not awaited:
        return AWAITING_PLAN
    more = f" and {len(awaited) - _MOST_NAMED} more" if len(awaited) > _MOST_NAMED else ""
    jobs = "jobs" if len(awaited) > 1 else "job"
    return f"Waiting for {jobs} {', '.join(awaited[:_MOST_NAMED])}{more} to succeed."


def copying_reason(parent_id: str | None) -> str:
    """The reason of a queued job that does not yet have the state of the job that it continues."""
    return f"Copying the state of job {parent_id}."


def set_state(session: Session, job: tables.Job, state: JobState, reason: str, now: float) -> None:
    """Gives a locked job its state and reason, and records a change of state as an event."""
    if job.state.final:
        raise ValueError(f"job {job.id} has {job.state} and cannot become {state}")
    job.reason = reason
    if state == job.state:
        return
    job.state = state
    add_event(session, job, state, reason, now)
    if state != JobState.RUNNING:
        job.workers = []
    elif job.started_at is None:
        job.started_at = now
    if state.final or state == JobState.PAUSED:
        job.allocated = job.planned_workers = 0
        job.planned_cause = job.planned_reason = job.estimated_start_at = job.estimated_finish_at = None
    if state.final:
        job.finished_at = now
        notifying.tell_of_end(session, job, now)


def set_wanted(session: Session, job: tables.Job, wanted: tables.Wanted, message: str, now: float) -> None:
    """Records what is asked of a locked job. A paused job that is to run goes back in the queue."""
    job.wanted, job.wanted_at = wanted, now
    add_event(session, job, "requested", message, now)
    if job.state == JobState.PAUSED and wanted == "run":
        reason = waiting_reason(job.spec.parents if job.awaits_parents else [])
        reason = copying_reason(job.continues) if job.awaits_inheritance else reason
        set_state(session, job, JobState.QUEUED, reason, now)


def add_event(session: Session, job: tables.Job, kind: str, message: str, now: float) -> None:
    """Adds an event to a locked job's history."""
    event = tables.Event(job_id=job.id, at=now, kind=kind, message=message, samples=job.samples)
    store_event(session, job, event)


def store_event(session: Session, job: tables.Job, event: tables.Event) -> None:
    """`add_event`, for an event that has a time and a position of its own."""
    notifying.tell_of_event(session, job, event)
    session.add(event)
