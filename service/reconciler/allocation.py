"""Finds a block for each planned assignment: an idle one that fits, or a new one once there is room."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from shoal.schedulers import Quota, Resources
from shoal.schedulers.resources import ROUNDING
from shoal.service.active.rows import ActiveRows
from shoal.service.db import scheduler_inputs, tables
from shoal.service.reconciler import devices
from shoal.service.runtime.interface import ClusterView


def assign_blocks(rows: ActiveRows, view: ClusterView) -> None:
    waiting = {one.job_id: rows.jobs[one.job_id] for one in rows.all_assignments() if one.block_id is None}
    rows.for_all(waiting.values(), "give it blocks", lambda jobs: _assign_blocks(rows, view, jobs))


def _assign_blocks(rows: ActiveRows, view: ClusterView, jobs: list[tables.Job]) -> None:
    waiting = [one for job in jobs for one in rows.assignments(job) if one.block_id is None]
    waiting = [one for one in waiting if _clear_other_shapes(rows, one)]
    _move_to_idle_blocks(rows, waiting)
    # Idle blocks are claimed before any is stopped to make room, or one might go that another could use.
    spare, unmatched = _idle_blocks(rows), []
    for assignment in waiting:
        block = next((one for one in spare if _fits(rows, one, assignment, assignment.nodes)), None)
        if block is None:
            unmatched.append(assignment)
            continue
        spare.remove(block)
        seen = view.blocks.get(block.name)
        if seen and seen.state == "idle" and _may_start(rows, view, assignment):
            _give_block(rows, assignment, block)

    claimed: dict[str, list[devices.Holder]] = defaultdict(list)
    for assignment in unmatched:
        if _may_start(rows, view, assignment) and _make_room(rows, assignment, spare, claimed):
            block = rows.add_block(rows.jobs[assignment.job_id], assignment.nodes, assignment.device)
            _give_block(rows, assignment, block)


def _clear_other_shapes(rows: ActiveRows, assignment: tables.Assignment) -> bool:
    """Whether the job's other blocks could train with this one. Sharded ones must lie alike on their nodes.

    Those that do not are retired first. The last saves a checkpoint, from which the new blocks go on.
    """
    job = rows.jobs[assignment.job_id]
    if not job.spec.workers.sharded:
        return True
    others = [one for one in rows.assignments(job) if _shape(one) != _shape(assignment)]
    for other in others:
        if other.phase == "superseded":
            rows.retire(other, "the job's blocks are changing their size")
    return not others


def _shape(assignment: tables.Assignment) -> list[int]:
    return sorted(Counter(assignment.nodes).values())


def _give_block(rows: ActiveRows, assignment: tables.Assignment, block: tables.Block) -> None:
    assignment.block_id, block.idle_since = block.id, None
    assignment.phase_at = assignment.charged_at = assignment.launched_at = rows.now


def _idle_blocks(rows: ActiveRows) -> list[tables.Block]:
    """The idle blocks, those that have waited longest first."""
    idle = [block for block in rows.blocks.values() if block.idle_since and not block.stopping_since]
    return sorted(idle, key=lambda block: block.idle_since or 0)


def _fits(rows: ActiveRows, block: tables.Block, assignment: tables.Assignment, nodes: list[str]) -> bool:
    job = rows.jobs[assignment.job_id]
    worker = scheduler_inputs.worker_shape(job.spec)
    planned = job.tenant, nodes, worker, assignment.device
    return (block.tenant, block.nodes, block.worker, block.device) == planned


def _may_start(rows: ActiveRows, view: ClusterView, assignment: tables.Assignment) -> bool:
    return _make_quota(rows, assignment) and _make_room_on_device(rows, view, assignment)


def _make_room_on_device(rows: ActiveRows, view: ClusterView, assignment: tables.Assignment) -> bool:
    """Whether the GPU that it shares, if any, has room now. If not, superseded blocks on it are retired.

    An idle block runs no command, and so has none of the GPU's memory.
    """
    planned = devices.of_assignment(rows, assignment)
    if not planned.device:
        return True
    used = planned.worker.gpus
    for block in rows.blocks.values():
        if block.nodes == assignment.nodes and devices.of_block(block).device == planned.device:
            seen = view.blocks.get(block.name)
            used += 0 if block.idle_since and seen and seen.state == "idle" else block.worker.gpus
    if used <= 1 + ROUNDING:
        return True
    for other in rows.all_assignments():
        if other.phase == "superseded" and devices.of_assignment(rows, other).device == planned.device:
            rows.retire(other, other.reason)
    return False


def _make_quota(rows: ActiveRows, assignment: tables.Assignment) -> bool:
    """Whether the tenant's ceiling and the user's allow the block now. If not, superseded blocks are retired.

    A ceiling counts the blocks that are still leaving, and a job that is not elastic never has two.
    """
    job = rows.jobs[assignment.job_id]
    if not job.spec.elastic and len(rows.assignments(job)) > 1:
        return False
    tenant = scheduler_inputs.tenant(rows.tenants[job.tenant])
    siblings = [one for one in rows.all_assignments() if rows.jobs[one.job_id].tenant == job.tenant]
    own = [one for one in siblings if rows.jobs[one.job_id].owner == job.owner]
    return _make_quota_among(rows, assignment, own, tenant.user_ceiling) and _make_quota_among(
        rows, assignment, siblings, tenant.ceiling
    )


def _make_quota_among(
    rows: ActiveRows, assignment: tables.Assignment, siblings: list[tables.Assignment], ceiling: Quota
) -> bool:
    blocks = [rows.block_of(sibling) for sibling in siblings]
    held = scheduler_inputs.total(scheduler_inputs.held_by(block) for block in blocks if block)
    if ceiling.left(held).fits(_worker(rows, assignment)) >= len(assignment.nodes):
        return True
    for sibling in siblings:
        if sibling.phase == "superseded":
            rows.retire(sibling, sibling.reason)
    return False


def _make_room(
    rows: ActiveRows,
    assignment: tables.Assignment,
    spare: list[tables.Block],
    claimed: dict[str, list[devices.Holder]],
) -> bool:
    """Whether the block fits now. If not, room is freed and `claimed`, so that later ones free their own."""
    planned, nodes = devices.of_assignment(rows, assignment), dict.fromkeys(assignment.nodes)
    if all(_has_room(rows, node, rows.blocks.values(), [planned]) for node in nodes):
        return True
    for node in nodes:
        claimed[node].append(planned)
        idle = [block for block in spare if node in block.nodes and not block.stopping_since]
        while idle and _is_overbooked(rows, node, claimed[node]):
            rows.stop_block(idle.pop(0))
        if _is_overbooked(rows, node, claimed[node]):
            for other in rows.all_assignments():
                in_the_way = other.phase == "superseded" and node in other.nodes
                if in_the_way and not (other.job_id == assignment.job_id and _awaits_relief(rows, other)):
                    rows.retire(other, other.reason)
    return False


def _awaits_relief(rows: ActiveRows, superseded: tables.Assignment) -> bool:
    """Whether the job's last working block should train on until one that is starting elsewhere has joined.

    The job's state then passes from block to block, and need not go through a checkpoint.
    """
    job = rows.jobs[superseded.job_id]
    others = [one for one in rows.assignments(job, "wanted", "superseded") if one is not superseded]
    return not any(one.working for one in others) and any(
        set(one.nodes).isdisjoint(superseded.nodes) for one in others if one.phase == "wanted"
    )


def _is_overbooked(rows: ActiveRows, node: str, claimed: list[devices.Holder]) -> bool:
    staying = [block for block in rows.blocks.values() if not block.stopping_since]
    return not _has_room(rows, node, staying, claimed)


def _has_room(
    rows: ActiveRows, node: str, blocks: Iterable[tables.Block], more: list[devices.Holder]
) -> bool:
    present = [devices.of_block(block) for block in blocks if node in block.nodes]
    return min(devices.room_beside([*present, *more], rows.nodes[node])) >= -ROUNDING


def _worker(rows: ActiveRows, assignment: tables.Assignment) -> Resources:
    return scheduler_inputs.worker_resources(rows.jobs[assignment.job_id].spec)


def _move_to_idle_blocks(rows: ActiveRows, waiting: list[tables.Assignment]) -> None:
    """Moves all that a job plans on one node to a similar node, where idle blocks would spare it a start."""
    idle = _idle_blocks(rows)
    # While a job is kept waiting, the policy may be saving the other node for it.
    if not idle or any(rows.may_grow(job) and not rows.assignments(job) for job in rows.jobs.values()):
        return
    with_idle_blocks = {block.nodes[0] for block in idle} - rows.closed_nodes().keys()
    for job_id, node in dict.fromkeys((one.job_id, one.nodes[0]) for one in waiting):
        job = rows.jobs[job_id]
        group = [one for one in rows.assignments(job, "wanted") if node in one.nodes]
        if (
            job.spec.federated or job.spec.workers.shares_gpu
        ):  # Its node was chosen for a site or a GPU there.
            continue
        if not group or any(one.block_id or set(one.nodes) != {node} for one in group):
            continue
        planned, request = rows.nodes[node].offer, scheduler_inputs.request(job.id, job.spec)
        workers = sum(len(one.nodes) for one in group)
        # On GPUs the job must not come to have a second block on a node.
        own = {node for one in rows.assignments(job) for node in one.nodes if request.merges_blocks}
        others = [
            other.id
            for other in (row.offer for row in rows.nodes.values())
            if other.id in with_idle_blocks - own
            and (other.spot, other.gpu_type) == (planned.spot, planned.gpu_type)
            and request.accepts(scheduler_inputs.node(other, rows.cluster))
            and _unplanned_room(rows, other.id).fits(request.worker) >= workers
        ]
        # In a tie the first node wins, which is the policy's own choice.
        _, target = max(
            ((_count_reusable(rows, group, idle, one), one) for one in (node, *others)),
            key=lambda pair: pair[0],
        )
        for assignment in group:
            assignment.nodes = [target] * len(assignment.nodes)


def _count_reusable(
    rows: ActiveRows, group: list[tables.Assignment], idle: list[tables.Block], node: str
) -> int:
    sizes = Counter(len(one.nodes) for one in group)
    return sum(
        min(count, sum(_fits(rows, block, group[0], [node] * size) for block in idle))
        for size, count in sizes.items()
    )


def _unplanned_room(rows: ActiveRows, node: str) -> Resources:
    planned = [devices.of_assignment(rows, one) for one in rows.all_assignments() if node in one.nodes]
    return devices.room_beside(planned, rows.nodes[node])
