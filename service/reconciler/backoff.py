"""Losses of blocks and coordinators. They spend no retries, but a job or node with many in a row waits."""

from shoal.service.active.rows import ActiveRows
from shoal.service.db import tables

_LOSSES_BEFORE_BACKOFF = 2
_LONGEST_BACKOFF_S = 300
_STEADY_S = 60
"""A block that has worked this long counts as progress, for a script that reports none."""

_LOSSES_TO_AVOID_NODE = 3
_NODE_MEMORY_S = 600
_SHORTEST_AVOIDANCE_S = 30


def count_block_loss(
    rows: ActiveRows, assignment: tables.Assignment, reason: str, *, against_node: bool = True
) -> None:
    """Counts the loss of a block against its job and its node, unless the block was to leave anyway."""
    if assignment.phase not in ("wanted", "superseded"):
        return
    job = rows.jobs[assignment.job_id]
    count_job_loss(rows, job, f"block {assignment.name} was lost: {reason}", [assignment])
    # Whatever the block was to replace is needed after all.
    for superseded in rows.assignments(job, "superseded"):
        rows.set_phase(superseded, "wanted", "")
    # For a block that spans nodes, nobody knows which was to blame.
    if against_node and len(set(assignment.nodes)) == 1 and (node := rows.nodes.get(assignment.nodes[0])):
        _count_node_loss(node, reason, rows.now)


def count_job_loss(rows: ActiveRows, job: tables.Job, reason: str, lost: list[tables.Assignment]) -> None:
    """Holds a job back for twice as long after each loss that follows another with no progress between."""
    progressed = any(
        one.working_at and (job.samples > one.samples_at_start or rows.now - one.working_at > _STEADY_S)
        for one in lost
    )
    job.losses_in_a_row, job.last_loss = 1 if progressed else job.losses_in_a_row + 1, reason
    if (excess := job.losses_in_a_row - _LOSSES_BEFORE_BACKOFF) > 0:
        wait_s = min(2**excess, _LONGEST_BACKOFF_S)
        job.retry_at = rows.now + wait_s
        rows.add_event(job, "backoff", f"No new block for {wait_s} s. {explain(job)}")


def explain(job: tables.Job) -> str:
    return f"{job.losses_in_a_row} failures in a row were not the script's own; in the last, {job.last_loss}"


def avoid_node(node: tables.Node, until: float, reason: str) -> None:
    if node.avoided_until < until:
        node.avoided_until, node.avoided_for = until, reason


def _count_node_loss(node: tables.Node, reason: str, now: float) -> None:
    # Blocks that go within a second of each other are one loss.
    node.losses = [at for at in node.losses if 1 < now - at < _NODE_MEMORY_S] + [now]
    if (excess := len(node.losses) - _LOSSES_TO_AVOID_NODE) >= 0:
        until = now + min(_SHORTEST_AVOIDANCE_S * 2**excess, _NODE_MEMORY_S)
        avoid_node(node, until, f"It has lately lost blocks {len(node.losses)} times; last, {reason}")
