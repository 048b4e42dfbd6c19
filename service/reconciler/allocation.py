"""Finds a block for each planned assignment: an idle one that fits, or a new one once there is room."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from shoal.schedulers import Resources
from shoal.service.active.rows import Live
from shoal.service.db import scheduler_inputs, tables
from shoal.service.runtime.interface import ClusterView


def house(live: Live, view: ClusterView) -> None:
    waiting = [one for one in live.all_assignments() if one.block_id is None]
    if not waiting:
        return
    _steer(live, waiting)
    # Idle blocks are claimed before any is stopped to make room, or one might go that another could use.
    spare, unmatched = _idle(live), []
    for assignment in waiting:
        block = next((one for one in spare if _fits(live, one, assignment, assignment.nodes)), None)
        if block is None:
            unmatched.append(assignment)
            continue
        spare.remove(block)
        seen = view.blocks.get(block.name)
        if seen and seen.state == "idle" and _may_start(live, assignment):
            _move_in(live, assignment, block)

    claimed: dict[str, Resources] = defaultdict(Resources)
    for assignment in unmatched:
        if _may_start(live, assignment) and _make_room(live, assignment, spare, claimed):
            job = live.jobs[assignment.job_id]
            block = tables.Block(
                tenant=job.tenant, nodes=assignment.nodes, worker=scheduler_inputs.worker_shape(job.spec)
            )
            live.session.add(block)
            live.session.flush()
            live.blocks[block.id] = block
            _move_in(live, assignment, block)


def _move_in(live: Live, assignment: tables.Assignment, block: tables.Block) -> None:
    assignment.block_id, block.idle_since = block.id, None
    assignment.phase_at = assignment.charged_at = assignment.launched_at = live.now


def _idle(live: Live) -> list[tables.Block]:
    """Those that have waited longest come first."""
    idle = [block for block in live.blocks.values() if block.idle_since and not block.stopping_since]
    return sorted(idle, key=lambda block: block.idle_since or 0)


def _fits(live: Live, block: tables.Block, assignment: tables.Assignment, nodes: list[str]) -> bool:
    job = live.jobs[assignment.job_id]
    return (block.tenant, block.nodes, block.worker) == (
        job.tenant,
        nodes,
        scheduler_inputs.worker_shape(job.spec),
    )


def _may_start(live: Live, assignment: tables.Assignment) -> bool:
    """A tenant's ceiling counts the blocks that are still leaving, and a rigid job never has two."""
    job = live.jobs[assignment.job_id]
    if not job.spec.elastic and len(live.assignments(job)) > 1:
        return False
    siblings = [one for one in live.all_assignments() if live.jobs[one.job_id].tenant == job.tenant]
    held = Resources()
    for block in filter(None, map(live.block_of, siblings)):
        held = held.plus(scheduler_inputs.resources(block.worker), len(block.nodes))
    allowance = scheduler_inputs.tenant(live.tenants[job.tenant]).ceiling.left(held)
    if allowance.fits(_worker(live, assignment)) >= len(assignment.nodes):
        return True
    for sibling in siblings:
        if sibling.phase == "superseded":
            live.retire(sibling, sibling.reason)
    return False


def _make_room(
    live: Live, assignment: tables.Assignment, spare: list[tables.Block], claimed: dict[str, Resources]
) -> bool:
    """Whether it fits now. If not, room is freed for it and `claimed`, so that later ones free their own."""
    worker, needs = _worker(live, assignment), Counter(assignment.nodes)
    if all(_room(live, node, live.blocks.values()).fits(worker) >= count for node, count in needs.items()):
        return True
    for node, count in needs.items():
        claimed[node] = claimed[node].plus(worker, count)
        idle = [block for block in spare if node in block.nodes and not block.stopping_since]
        while idle and _overbooked(live, node, claimed[node]):
            live.stop(idle.pop(0))
        if _overbooked(live, node, claimed[node]):
            for other in live.all_assignments():
                if other.phase == "superseded" and node in other.nodes:
                    live.retire(other, other.reason)
    return False


def _overbooked(live: Live, node: str, claimed: Resources) -> bool:
    staying = [block for block in live.blocks.values() if not block.stopping_since]
    return _room(live, node, staying).fits(claimed) < 1


def _room(live: Live, node: str, blocks: Iterable[tables.Block]) -> Resources:
    room = scheduler_inputs.resources(live.nodes[node].offer)
    for block in blocks:
        room = room.plus(scheduler_inputs.resources(block.worker), -block.nodes.count(node))
    return room


def _worker(live: Live, assignment: tables.Assignment) -> Resources:
    return scheduler_inputs.resources(scheduler_inputs.worker_shape(live.jobs[assignment.job_id].spec))


def _steer(live: Live, waiting: list[tables.Assignment]) -> None:
    """Moves all that a job plans on one node to a like node where idle blocks would spare it a start."""
    idle = _idle(live)
    # While a job is kept waiting, the policy may be saving the other node for it.
    if not idle or any(live.may_grow(job) and not live.assignments(job) for job in live.jobs.values()):
        return
    stocked = {block.nodes[0] for block in idle} - scheduler_inputs.closed_nodes(
        live.nodes.values(), live.now
    ).keys()
    for job_id, node in dict.fromkeys((one.job_id, one.nodes[0]) for one in waiting):
        job = live.jobs[job_id]
        group = [one for one in live.assignments(job, "wanted") if node in one.nodes]
        if not group or any(one.block_id or set(one.nodes) != {node} for one in group):
            continue
        planned, request = live.nodes[node].offer, scheduler_inputs.request(job.id, job.spec)
        workers = sum(len(one.nodes) for one in group)
        others = [
            other.id
            for other in (row.offer for row in live.nodes.values())
            if other.id in stocked
            and (other.spot, other.gpu_type) == (planned.spot, planned.gpu_type)
            and request.accepts(scheduler_inputs.node(other, live.cluster))
            and _unplanned(live, other.id).fits(request.worker) >= workers
        ]
        # Of equals the first wins, which is the policy's own choice.
        _, target = max(
            ((_reuses(live, group, idle, one), one) for one in (node, *others)), key=lambda pair: pair[0]
        )
        for assignment in group:
            assignment.nodes = [target] * len(assignment.nodes)


def _reuses(live: Live, group: list[tables.Assignment], idle: list[tables.Block], node: str) -> int:
    sizes = Counter(len(one.nodes) for one in group)
    return sum(
        min(count, sum(_fits(live, block, group[0], [node] * size) for block in idle))
        for size, count in sizes.items()
    )


def _unplanned(live: Live, node: str) -> Resources:
    room = scheduler_inputs.resources(live.nodes[node].offer)
    for assignment in live.all_assignments():
        room = room.plus(_worker(live, assignment), -assignment.nodes.count(node))
    return room
