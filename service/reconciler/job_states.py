"""Gives each job the state, reason and workers that its attempt and blocks imply."""

from shoal.service.active.rows import ActiveRows
from shoal.service.db import stored, tables
from shoal.service.db.job_state import AWAITING_PLAN
from shoal.service.reconciler import backoff
from shoal.service.reconciler.compatibility import Mismatch
from shoal.service.reconciler.polling import PollResults
from shoal.wire import JobState

_SILENT = "Its coordinator does not answer. If it is only cut off, training goes on."
_CONNECTING = "The server has just started, and is connecting to the cluster."


def update_job_states(
    rows: ActiveRows, polls: PollResults, mismatch: Mismatch | None, *, connecting: bool
) -> None:
    """`connecting` says that the cluster is not yet expected to answer."""
    jobs = [job for job in rows.jobs.values() if job.state != JobState.PAUSED and not job.is_held]
    rows.for_each(jobs, "update its state", lambda job: _update(rows, job, polls, mismatch, connecting))


def _update(
    rows: ActiveRows, job: tables.Job, polls: PollResults, mismatch: Mismatch | None, connecting: bool
) -> None:
    assignments, poll = rows.assignments(job), polls.of(rows.attempts.get(job.id))
    workers = [
        stored.Worker(node=node, block=assignment.name, rank=rank, pid=pid, host=assignment.hosts.get(node))
        for assignment in assignments
        for rank, (node, pid) in enumerate(zip(assignment.nodes, assignment.pids, strict=False))
        if assignment.working and not poll.in_doubt
    ]
    state, reason = _state_and_reason(
        rows, job, len(workers), mismatch, silent=poll.in_doubt, connecting=connecting
    )
    if rows.has_failed(job):
        reason = job.reason
    elif mismatch and not rows.cluster.reachable:
        reason = mismatch.message  # It also explains why a coordinator of that release seems to be silent.
    else:
        reason = poll.mismatch or (reason if job.wanted == "run" else job.reason)
    rows.set_state(job, state, reason)
    job.workers = workers if state == JobState.RUNNING else []
    job.allocated = sum(len(one.nodes) for one in assignments if rows.block_of(one))


def _state_and_reason(
    rows: ActiveRows,
    job: tables.Job,
    workers: int,
    mismatch: Mismatch | None,
    *,
    silent: bool,
    connecting: bool,
) -> tuple[JobState, str]:
    attempt, assignments = rows.attempts.get(job.id), rows.assignments(job)
    holding = job.training.holding if job.training else None
    backing_off = f"Backing off. {backoff.explain(job)}" if job.retry_at > rows.now else None
    planned = backing_off or job.planned_reason or AWAITING_PLAN
    if mismatch and workers < job.spec.size.max:
        planned = f"{planned} {mismatch.message}"
    if silent and assignments:
        return JobState.STARTING, _SILENT
    if job.out_of_time:
        return job.state, "It has reached its time limit, and is stopping."
    if workers and holding and workers < job.spec.size.min:
        return JobState.STARTING, f"Training is {holding}. {planned}"
    if workers:
        return JobState.RUNNING, (attempt and attempt.storage_error) or planned
    exiting = any(one.reported_state == "ending" and one.phase != "dead" for one in assignments)
    if exiting or rows.is_concluding(job) or job.wanted != "run":
        return job.state, job.reason  # How its commands exit decides what comes next.
    if not rows.cluster.reachable:
        why = _CONNECTING if connecting else "The cluster does not answer."
        return JobState.STARTING if assignments else JobState.QUEUED, why
    if starting := rows.assignments(job, "wanted"):
        if any(one.block_id is None for one in starting):
            return JobState.STARTING, "Waiting for other blocks to leave."
        installing = ", and installing its requirements" if job.spec.requirements else ""
        return JobState.STARTING, f"Starting its workers{installing}."
    return JobState.QUEUED, planned
