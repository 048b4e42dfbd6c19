"""Closes the nodes on which hardware seems to fail, and notices when a fault follows its job instead."""

from dataclasses import replace

from shoal import schedulers
from shoal.service.active.rows import ActiveRows
from shoal.service.coordinator.control import HardwareFault
from shoal.service.db import scheduler_inputs, stored, tables

TRIES = 3


def record(rows: ActiveRows, job: tables.Job, assignment: tables.Assignment, fault: HardwareFault) -> None:
    nodes = sorted(set(assignment.nodes)) if fault.rank is None else [assignment.nodes[fault.rank]]
    if len(nodes) == 1 and (node := rows.nodes.get(nodes[0])):
        others = [one for one in node.recent_faults(rows.now) if one.tenant != job.tenant]
        node.faults = [*others, stored.NodeFault(rows.now, job.tenant, job.id, fault.reason)]
    # A job that starts again from its checkpoint may take hours to meet the same fault.
    tries = [one for one in job.faults if one.is_recent(rows.now) or job.samples <= one.samples]
    # Blocks that were running together when a fault came are one try.
    if not tries or assignment.phase_at >= tries[-1].at:
        tries = [*tries, stored.JobFault(rows.now, job.samples, nodes)][-TRIES:]
    # A job that trains on, while its new blocks land on bad nodes, is not being followed.
    stuck = assignment.working_at is not None and job.samples == tries[0].samples
    if len(tries) == TRIES and (stuck or not any(one.working for one in rows.assignments(job))):
        tries[-1] = replace(tries[-1], verdict=(fault.reason, fault.error))
    job.faults = tries


def give_up(rows: ActiveRows, job: tables.Job) -> tuple[str, str] | None:
    """The reason and the error with which the job's attempt fails, if its tries are spent."""
    if not (job.faults and job.faults[-1].verdict):
        return None
    reason, error = job.faults[-1].verdict
    if len({tuple(one.nodes) for one in job.faults}) == 1:
        return f"The same hardware failed {TRIES} times, and the job has no other: {reason}", error
    for node in rows.nodes.values():
        node.faults = [one for one in node.faults if one.job != job.id]
    return f"A fault followed the job to other nodes, so it is not one node's: {reason}", error


def avoided_by(rows: ActiveRows, job: tables.Job, request: schedulers.Job) -> frozenset[str]:
    """The nodes that take no new block of the job. It tries them again sooner than wait for nothing."""
    closed = frozenset(
        node.id for node in rows.nodes.values() if node.faults and node.closes_to(job.tenant, rows.now)
    )
    # Where a block spans nodes and none can be singled out, only this job moves.
    spanned = {node for one in job.faults if one.is_recent(rows.now) and one.nodes[1:] for node in one.nodes}
    choices = filter(None, [closed | spanned, closed])
    return next((nodes for nodes in choices if _can_run_without(rows, request, nodes)), frozenset())


def _can_run_without(rows: ActiveRows, request: schedulers.Job, avoided: frozenset[str]) -> bool:
    unusable = avoided | rows.closed_nodes().keys()
    nodes = [scheduler_inputs.node(node.offer, rows.cluster) for node in rows.nodes.values()]
    # They stay in the list, because they count towards their pools' sizes.
    left = [replace(one, capacity=schedulers.Resources()) if one.id in unusable else one for one in nodes]
    pools = scheduler_inputs.pools(rows.cluster)
    return schedulers.refusal(request, schedulers.Tenant(request.tenant), left, pools) is None
