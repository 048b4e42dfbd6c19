"""Failures of the infrastructure. They spend no retries, but a job or node that keeps having them waits."""

from shoal.service.active.rows import Live
from shoal.service.db import tables

_FREE_SETBACKS = 2
_LONGEST_BACKOFF_S = 300
_STEADY_S = 60
"""A block that has worked this long counts as progress, for a script that reports none."""

_NODE_LOSSES = 3
_NODE_MEMORY_S = 600
_SHORTEST_SHUN_S = 30


def block_lost(live: Live, assignment: tables.Assignment, reason: str) -> None:
    """Counts a block that was wanted against its job and its node."""
    if assignment.phase not in ("wanted", "superseded"):
        return
    job = live.jobs[assignment.job_id]
    setback(live, job, f"block {assignment.name} was lost: {reason}", [assignment])
    # Whatever it was to replace is needed after all.
    for superseded in live.assignments(job, "superseded"):
        live.set_phase(superseded, "wanted", "")
    # Of a block across nodes, nobody knows which was to blame.
    if len(set(assignment.nodes)) == 1 and (node := live.nodes.get(assignment.nodes[0])):
        _strike(live, node, reason)


def setback(live: Live, job: tables.Job, reason: str, struck: list[tables.Assignment]) -> None:
    """Holds a job back for twice as long each time that it fails with no progress since the last."""
    progressed = any(
        one.working_at and (job.samples > one.samples_at_start or live.now - one.working_at > _STEADY_S)
        for one in struck
    )
    job.setbacks, job.last_setback = 1 if progressed else job.setbacks + 1, reason
    if job.setbacks > _FREE_SETBACKS:
        wait_s = min(2 ** (job.setbacks - _FREE_SETBACKS), _LONGEST_BACKOFF_S)
        job.retry_at = live.now + wait_s
        live.record(job, "backoff", f"No new block for {wait_s} s. {explain(job)}")


def explain(job: tables.Job) -> str:
    return f"{job.setbacks} failures in a row were not the script's own; in the last, {job.last_setback}"


def shun(live: Live, node: tables.Node, duration_s: float, reason: str) -> None:
    if node.shunned_until < live.now + duration_s:
        node.shunned_until, node.shunned_for = live.now + duration_s, reason


def _strike(live: Live, node: tables.Node, reason: str) -> None:
    # Blocks that go together are one loss.
    node.losses = [at for at in node.losses if 1 < live.now - at < _NODE_MEMORY_S] + [live.now]
    if (excess := len(node.losses) - _NODE_LOSSES) >= 0:
        duration_s = min(_SHORTEST_SHUN_S * 2**excess, _NODE_MEMORY_S)
        shun(live, node, duration_s, f"It has lately lost blocks {len(node.losses)} times; last, {reason}")
