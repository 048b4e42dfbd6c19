"""Ends each attempt that has an outcome, has lost its coordinator, is out of time, or is not wanted."""

from shoal.service.active.rows import ActiveRows
from shoal.service.coordinator.control import Status
from shoal.service.coordinator.plain_script.monitor import FINISHED
from shoal.service.coordinator.time_limit import describe_limit
from shoal.service.db import tables
from shoal.service.jobs import earlier_runs
from shoal.service.reconciler import backoff, diagnosis, hardware_faults
from shoal.service.reconciler.polling import PollResult, PollResults
from shoal.service.runtime.interface import ClusterView
from shoal.wire import JobState

CANCEL_DEADLINE_S = 15.0
_COORDINATOR_DEADLINE_S = 600


def end_attempts(rows: ActiveRows, view: ClusterView | None, polls: PollResults) -> None:
    jobs = [job for job in rows.jobs.values() if job.id in rows.attempts or job.wanted != "run"]
    rows.for_each(jobs, "end its attempt", lambda job: _end_if_over(rows, job, view, polls))


def _end_if_over(rows: ActiveRows, job: tables.Job, view: ClusterView | None, polls: PollResults) -> None:
    attempt = rows.attempts.get(job.id)
    poll = polls.of(attempt)
    # An attempt must not end while its coordinator has records that are not stored.
    status = poll.status if poll.status and not poll.status.records.more else None
    if status and status.outcome:
        _record_outcome(rows, job, status)
    elif status and (verdict := hardware_faults.give_up(rows, job)):
        rows.end_attempt(job, "failed")
        _fail_or_retry(rows, job, *verdict, job.spec.retries)
    elif attempt and view and (reason := _why_lost(attempt, view, poll, rows.now)):
        rows.add_event(job, "lost", f"Attempt {attempt.number} ended: {reason}.")
        backoff.count_job_loss(rows, job, reason, rows.assignments(job))
        rows.end_attempt(job, "lost")
        if job.starts_over and not job.out_of_time:
            job.ran_s = max(0.0, job.ran_s - (rows.now - attempt.started_at))
    if job.state.final:
        return
    if job.out_of_time and job.wanted != "cancel":
        _time_out(rows, job, all_stored=status is not None)
    elif job.wanted != "run":
        _pause_or_cancel(rows, job, all_stored=status is not None)


def _why_lost(attempt: tables.Attempt, view: ClusterView, poll: PollResult, now: float) -> str | None:
    """Only the cluster can show that a coordinator is gone: one that is silent may be training well."""
    if attempt.address is None:
        return "its coordinator did not start" if now - attempt.started_at > _COORDINATOR_DEADLINE_S else None
    if attempt.coordinator not in view.coordinators:
        return "its coordinator is gone"
    if poll.silent_s > _COORDINATOR_DEADLINE_S:
        return f"its coordinator was silent for {_COORDINATOR_DEADLINE_S} s, and has been stopped"
    return None


def _record_outcome(rows: ActiveRows, job: tables.Job, status: Status) -> None:
    rows.end_attempt(job, status.outcome or "")
    if status.outcome == "succeeded":
        job.error = None
        if status.conclusion == FINISHED:
            job.stop = None  # Its search's verdict came too late to stop it.
        reason = f"Stopped early: {job.stopped_early}." if job.stopped_early else FINISHED
        reason = "The check passed." if job.spec.check else status.conclusion or reason
        rows.set_state(job, JobState.SUCCEEDED, reason)
        earlier_runs.refresh(rows.session, job.fingerprint, rows.jobs.values())
        return
    reason, retries = diagnosis.diagnose(status.error or "", job.spec.retries)
    _fail_or_retry(rows, job, reason, status.error, retries)


def _fail_or_retry(rows: ActiveRows, job: tables.Job, reason: str, error: str | None, retries: int) -> None:
    job.error, job.failures, job.faults = error, job.failures + 1, []
    if job.failures > retries or job.out_of_time:
        rows.set_state(job, JobState.FAILED, reason)
    else:
        rows.add_event(job, "retry", f"Retry {job.failures} of {retries}. {reason}")


def _time_out(rows: ActiveRows, job: tables.Job, *, all_stored: bool) -> None:
    """The coordinator has begun to retire the blocks. Doing so here too puts a deadline on that."""
    limit = describe_limit(job.spec.time_limit_s or 0)
    for assignment in rows.assignments(job):
        rows.retire(assignment, f"the job has reached {limit}")
    if job.id in rows.attempts:
        if rows.assignments(job) or not all_stored:
            return
        rows.end_attempt(job, "timed out")
    job.error = None  # That of an earlier attempt is not why it has ended.
    rows.set_state(job, JobState.FAILED, f"It reached {limit} (`time_limit_s`) before it had finished.")


def _pause_or_cancel(rows: ActiveRows, job: tables.Job, *, all_stored: bool) -> None:
    cancel = job.wanted == "cancel"
    for assignment in rows.assignments(job):
        if cancel:
            rows.kill(assignment, "the job was cancelled")
        else:
            rows.retire(assignment, "the job was paused")
    if attempt := rows.attempts.get(job.id):
        drained = not rows.assignments(job) and (all_stored or attempt.address is None)
        if not drained and not (cancel and rows.now - job.wanted_at > CANCEL_DEADLINE_S):
            return
        rows.end_attempt(job, "cancelled" if cancel else "paused")
    if cancel:
        reason = f"Cancelled by its search: {job.stop}." if job.stop else "Cancelled on request."
        rows.set_state(job, JobState.CANCELLED, reason)
    else:
        rows.set_state(job, JobState.PAUSED, "Paused on request.")
