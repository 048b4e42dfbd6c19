"""Writes a policy's plan into the rows, as assignments to begin and to end."""

from collections import Counter

from shoal.schedulers import JobPlan, Plan
from shoal.service.active.rows import ActiveRows
from shoal.service.db import scheduler_inputs, tables


def record_plan(rows: ActiveRows, plan: Plan) -> None:
    rows.cluster.nodes_wanted = {pool: nodes for pool, nodes in plan.nodes_wanted.items() if nodes > 0}
    rows.for_each(
        rows.jobs.values(), "record its plan", lambda job: _record(rows, job, plan.jobs.get(job.id))
    )


def _record(rows: ActiveRows, job: tables.Job, decision: JobPlan | None) -> None:
    # The user may have changed their mind while the policy was thinking.
    if decision and job.wanted == "run":
        _resize(rows, job, decision)
        # The blocks of a job that is ending leave by themselves, which is no decision to report.
        if not rows.is_concluding(job):
            _record_reasons(rows, job, decision)
    else:
        job.planned_workers = 0
        job.estimated_start_at = job.estimated_finish_at = None
    if all(assignment.working for assignment in rows.assignments(job, "wanted")):
        for superseded in rows.assignments(job, "superseded"):
            rows.retire(superseded, superseded.reason)


def _resize(rows: ActiveRows, job: tables.Job, decision: JobPlan) -> None:
    held = rows.assignments(job, "wanted")
    starts = decision.start if rows.may_grow(job) else ()
    if decision.start and not starts and decision.workers >= sum(len(one.nodes) for one in held):
        return  # Half of a move would only stop the job.
    for assignment in held:
        if assignment.name in decision.keep:
            continue
        if starts and assignment.working and job.spec.elastic:
            rows.set_phase(assignment, "superseded", "the scheduler has replaced it")
        else:
            rows.retire(assignment, "the scheduler has taken it back")
    if starts and job.id not in rows.attempts:
        rows.begin_attempt(job)
    for layout in starts:
        rows.add_assignment(job, sorted(Counter(layout).elements()), decision.device)


def _record_reasons(rows: ActiveRows, job: tables.Job, decision: JobPlan) -> None:
    if decision.workers != job.planned_workers:
        change = f"Workers: {job.planned_workers} → {decision.workers}."
        rows.add_event(job, "scheduled", f"{change} {decision.reason}")
    elif decision.cause != job.planned_cause:
        rows.add_event(job, "scheduled", decision.reason)
    job.planned_workers = decision.workers
    job.planned_cause, job.planned_reason = decision.cause, decision.reason
    if decision.batch not in (None, job.planned_batch):
        rows.add_event(job, "scheduled", f"The global batch is now {decision.batch}.")
        job.planned_batch = decision.batch
    job.estimated_start_at = _estimate(job.estimated_start_at, decision.starts_at_s, rows.now)
    job.estimated_finish_at = _estimate(job.estimated_finish_at, decision.finishes_at_s, rows.now)


def _estimate(old: float | None, new: float | None, now: float) -> float | None:
    """The old estimate while the new is close to it, so that a long queue is not rewritten at every turn."""
    if new is None or not abs(new - now) < scheduler_inputs.FARTHEST_S:
        return None
    return old if old is not None and abs(new - old) < max(1, 0.02 * (new - now)) else new
