"""Writes a policy's plan into the rows, as assignments to begin and to end."""

from collections import Counter

from shoal.schedulers import JobPlan, Plan
from shoal.service.active.rows import Live
from shoal.service.db import scheduler_inputs, tables
from shoal.service.reconciler import attempts


def adopt(live: Live, plan: Plan) -> None:
    live.cluster.nodes_wanted = {pool: nodes for pool, nodes in plan.nodes_wanted.items() if nodes > 0}
    for job in live.jobs.values():
        # The user may have changed their mind while the policy was thinking.
        if job.id in plan.jobs and job.wanted == "run":
            _resize(live, job, plan.jobs[job.id])
            # The blocks of a job that is ending leave by themselves, which is no decision to tell of.
            if not (job.id in live.attempts and live.attempts[job.id].concluding):
                _explain(live, job, plan.jobs[job.id])
        else:
            job.planned_workers = 0
            job.estimated_start_at = job.estimated_finish_at = None
        if all(assignment.working for assignment in live.assignments(job, "wanted")):
            for superseded in live.assignments(job, "superseded"):
                live.retire(superseded, superseded.reason)


def _resize(live: Live, job: tables.Job, decision: JobPlan) -> None:
    held = live.assignments(job, "wanted")
    starts = decision.start if live.may_grow(job) else ()
    if decision.start and not starts and decision.workers >= sum(len(one.nodes) for one in held):
        return  # Half of a move would only stop the job.
    for assignment in held:
        if assignment.name in decision.keep:
            continue
        if starts and assignment.working and job.spec.elastic:
            live.set_phase(assignment, "superseded", "the scheduler has replaced it")
        else:
            live.retire(assignment, "the scheduler has taken it back")
    if starts and job.id not in live.attempts:
        attempts.begin(live, job)
    for layout in starts:
        live.add_assignment(job, sorted(Counter(layout).elements()))


def _explain(live: Live, job: tables.Job, decision: JobPlan) -> None:
    if decision.workers != job.planned_workers:
        live.record(
            job, "scheduled", f"Workers: {job.planned_workers} → {decision.workers}. {decision.reason}"
        )
    elif decision.cause != job.planned_cause:
        live.record(job, "scheduled", decision.reason)
    job.planned_workers, job.planned_cause, job.planned_reason = (
        decision.workers,
        decision.cause,
        decision.reason,
    )
    if decision.batch not in (None, job.planned_batch):
        live.record(job, "scheduled", f"The global batch is now {decision.batch}.")
        job.planned_batch = decision.batch
    job.estimated_start_at = _estimate(job.estimated_start_at, decision.starts_at_s, live.now)
    job.estimated_finish_at = _estimate(job.estimated_finish_at, decision.finishes_at_s, live.now)


def _estimate(old: float | None, new: float | None, now: float) -> float | None:
    """The old estimate while the new is close to it, so that a long queue is not rewritten at every turn."""
    if new is None or not abs(new - now) < scheduler_inputs.FARTHEST_S:
        return None
    return old if old is not None and abs(new - old) < max(1, 0.02 * (new - now)) else new
