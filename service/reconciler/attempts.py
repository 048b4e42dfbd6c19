"""Begins and ends attempts, and gives each job the state that its attempt and blocks imply."""

import secrets

from shoal.service.active.rows import Live
from shoal.service.coordinator.control import Status
from shoal.service.db import stored, tables
from shoal.service.db.job_state import AWAITING_PLAN, set_state
from shoal.service.reconciler import backoff, diagnosis, to_stored
from shoal.service.reconciler.polling import Contact
from shoal.service.runtime.interface import ClusterView
from shoal.wire import JobState

CANCEL_DEADLINE_S = 15.0
_COORDINATOR_DEADLINE_S = 600


def begin(live: Live, job: tables.Job) -> None:
    job.attempts += 1
    job.training = job.training and to_stored.carried_over(job.training)
    attempt = tables.Attempt(
        job_id=job.id, number=job.attempts, secret=secrets.token_urlsafe(32), started_at=live.now
    )
    live.session.add(attempt)
    live.attempts[job.id] = attempt


def advance(live: Live, view: ClusterView | None, contacts: dict[str, Contact]) -> None:
    """Ends each attempt that has an outcome, has lost its coordinator, or is no longer wanted."""
    for job in list(live.jobs.values()):
        attempt = live.attempts.get(job.id)
        contact = contacts.get(attempt.coordinator, Contact()) if attempt else Contact()
        # Until all its records are stored, an attempt has more to say.
        told_all = contact.status if contact.status and not contact.status.records.more else None
        if attempt and told_all and told_all.outcome:
            _conclude(live, job, told_all)
        elif attempt and view and (reason := _coordinator_lost(live, attempt, view, contact)):
            live.record(job, "lost", f"Attempt {attempt.number} ended: {reason}.")
            backoff.setback(live, job, reason, live.assignments(job))
            _end(live, job, "lost")
        if job.id in live.jobs and job.wanted != "run":
            _halt(live, job, told_all=told_all is not None)


def show(live: Live, contacts: dict[str, Contact]) -> None:
    """Gives each job its state, reason and workers."""
    for job in live.jobs.values():
        if job.state == JobState.PAUSED:
            continue
        attempt, assignments = live.attempts.get(job.id), live.assignments(job)
        silent = attempt is not None and contacts.get(attempt.coordinator, Contact()).in_doubt
        workers = [
            stored.Worker(node=node, block=assignment.name, rank=rank, pid=pid)
            for assignment in assignments
            for rank, (node, pid) in enumerate(zip(assignment.nodes, assignment.pids, strict=False))
            if assignment.working and not silent
        ]
        state, reason = _standing(live, job, len(workers), silent=silent)
        set_state(live.session, job, state, job.reason if job.wanted != "run" else reason, live.now)
        job.workers = workers if state == JobState.RUNNING else []
        job.allocated = sum(len(one.nodes) for one in assignments if live.block_of(one))


def _standing(live: Live, job: tables.Job, workers: int, *, silent: bool) -> tuple[JobState, str]:
    attempt, assignments = live.attempts.get(job.id), live.assignments(job)
    holding = job.training.holding if job.training else None
    held_back = f"Backing off. {backoff.explain(job)}" if job.retry_at > live.now else None
    planned = held_back or job.planned_reason or AWAITING_PLAN
    if silent and assignments:
        return JobState.STARTING, "Its coordinator does not answer. If it is only cut off, training goes on."
    if workers and holding and workers < job.spec.size.min:
        return JobState.STARTING, f"Training is {holding}. {planned}"
    if workers:
        return JobState.RUNNING, (attempt and attempt.storage_error) or planned
    if (attempt and attempt.concluding) or any(
        one.standing == "ending" and one.phase != "dead" for one in assignments
    ):
        return job.state, job.reason  # Its commands are exiting, and how they do decides what comes next.
    if job.wanted != "run":
        return job.state, job.reason
    if not live.cluster.reachable:
        return JobState.STARTING if assignments else JobState.QUEUED, "The cluster does not answer."
    if starting := live.assignments(job, "wanted"):
        waiting = any(one.block_id is None for one in starting)
        doing = "Starting its workers" + (
            ", and installing its requirements." if job.spec.requirements else "."
        )
        return JobState.STARTING, "Waiting for other blocks to leave." if waiting else doing
    return JobState.QUEUED, planned


def _coordinator_lost(live: Live, attempt: tables.Attempt, view: ClusterView, contact: Contact) -> str | None:
    """Only the cluster's word shows that a coordinator is gone: one that is silent may be training well."""
    if attempt.address is None:
        overdue = live.now - attempt.started_at > _COORDINATOR_DEADLINE_S
        return "its coordinator did not start" if overdue else None
    if attempt.coordinator not in view.coordinators:
        return "its coordinator is gone"
    if contact.silent_s > _COORDINATOR_DEADLINE_S:
        return f"its coordinator was silent for {_COORDINATOR_DEADLINE_S} s, and has been stopped"
    return None


def _conclude(live: Live, job: tables.Job, status: Status) -> None:
    _end(live, job, status.outcome or "")
    if status.outcome == "succeeded":
        job.error = None
        reason = f"Stopped early: {job.stopped_early}." if job.stopped_early else "The script finished."
        reason = "The check passed." if job.spec.check else status.conclusion or reason
        _finish(live, job, JobState.SUCCEEDED, reason)
        return
    job.error, job.failures = status.error, job.failures + 1
    reason, retries = diagnosis.diagnose(status.error or "", job.spec.retries)
    if job.failures > retries:
        _finish(live, job, JobState.FAILED, reason)
    else:
        live.record(job, "retry", f"Retry {job.failures} of {retries}. {reason}")


def _halt(live: Live, job: tables.Job, *, told_all: bool) -> None:
    cancel = job.wanted == "cancel"
    for assignment in live.assignments(job):
        if cancel:
            live.kill(assignment, "the job was cancelled")
        else:
            live.retire(assignment, "the job was paused")
    if attempt := live.attempts.get(job.id):
        quiet = not live.assignments(job) and (told_all or attempt.address is None)
        if not quiet and not (cancel and live.now - job.wanted_at > CANCEL_DEADLINE_S):
            return
        _end(live, job, "cancelled" if cancel else "paused")
    if cancel:
        reason = f"Cancelled by its search: {job.stop}." if job.stop else "Cancelled on request."
        _finish(live, job, JobState.CANCELLED, reason)
    else:
        set_state(live.session, job, JobState.PAUSED, "Paused on request.", live.now)


def _end(live: Live, job: tables.Job, ending: str) -> None:
    """Its coordinator is stopped from now on, as one that no row accounts for."""
    for assignment in live.assignments(job):
        # A supervisor kills its command when the coordinator goes, which leaves the block fit for more.
        called_in = assignment.standing is not None and assignment.phase != "dead"
        live.end_assignment(assignment, sound=called_in)
    attempt = live.attempts.pop(job.id)
    attempt.ended_at, attempt.ending = live.now, ending
    job.tidy_at = live.now
    live.unsettled = True


def _finish(live: Live, job: tables.Job, state: JobState, reason: str) -> None:
    set_state(live.session, job, state, reason, live.now)
    del live.jobs[job.id]
