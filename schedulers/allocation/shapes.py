"""How a sharded job's blocks lie on nodes.

Scripts build their meshes from LOCAL_WORLD_SIZE, and blocks can exchange only like shards. So all of a job's
blocks have one shape, which follows from the nodes' sizes and not from what happens to be free.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import TypeVar

from shoal.schedulers.snapshot import Job, Node, Pool

Shape = tuple[int, ...]
"""A block's workers on each of its nodes, the most first."""

Place = TypeVar("Place")


def block_shape(job: Job, nodes: Sequence[int], to_come: Sequence[int] = ()) -> Shape:
    """Equal parts on the fewest nodes, or else unequal ones. A node is given as its room in workers."""
    if job.sites:
        return (job.stride,)
    if job.blocks:
        return tuple(sorted(job.blocks[0].layout.values(), reverse=True))
    for shapes in (_equal_parts, _largest_parts):
        for slots in (nodes, [*nodes, *to_come]):
            for shape in shapes(job.stride, slots):
                if room_in_blocks(shape, slots, job.min_workers) == job.min_workers:
                    return shape
    return next(_largest_parts(job.stride, [*nodes, *to_come]), (job.stride,))


def nodes_to_come(job: Job, nodes: Sequence[Node], pools: Sequence[Pool]) -> list[int]:
    """The job's workers that fit on each node which the pools could add, as far as it could use them."""
    slots: list[int] = []
    for pool in filter(job.accepts, pools):
        left = pool.max_nodes - sum(node.pool == pool.name for node in nodes)
        slots += [pool.capacity.fits(job.worker)] * min(left, job.min_workers)
    return slots


def room_in_blocks(shape: Shape, slots: Sequence[int], enough: int) -> int:
    """The workers that the nodes hold in whole blocks, counting no further than `enough`."""
    return len(whole_blocks(shape, dict(enumerate(slots)), enough // sum(shape))) * sum(shape)


def whole_blocks(
    shape: Shape, room: Mapping[Place, int], most: int, cost: Mapping[Place, int] | None = None
) -> list[dict[Place, int]]:
    """The layouts of up to `most` blocks within the room on each node, on the nodes of least cost."""
    alike: dict[tuple[int, int], deque[Place]] = defaultdict(deque)  # Nodes, by their cost and room.
    for node, slots in room.items():
        if slots >= shape[-1]:
            alike[cost[node] if cost else 0, slots].append(node)
    return list(islice(_layouts(shape, alike), most))


def _layouts(shape: Shape, alike: dict[tuple[int, int], deque[Place]]) -> Iterator[dict[Place, int]]:
    while True:
        layout, left = {}, []
        for part in shape:
            # The fullest node goes first, which keeps whole nodes free. But a node with room for several
            # parts can give a block only one, so it must begin early.
            fitting = [
                (cost, -(slots // part) if len(shape) > 1 else 0, slots)
                for (cost, slots), nodes in alike.items()
                if nodes and slots >= part
            ]
            if not fitting:
                return
            cost, _, slots = min(fitting)
            node = alike[cost, slots].popleft()
            layout[node] = part
            left.append((cost, slots - part, node))
        for cost, slots, node in reversed(left):
            alike[cost, slots].appendleft(node)
        yield layout


def _equal_parts(workers: int, slots: Sequence[int]) -> Iterator[Shape]:
    for part in range(min(workers, max(slots, default=0)), 0, -1):
        if workers % part == 0:
            yield (part,) * (workers // part)


def _largest_parts(workers: int, slots: Sequence[int]) -> Iterator[Shape]:
    """Parts as large as the nodes allow, and then ever smaller ones, which may leave room for more blocks."""
    largest_first = sorted(slots, reverse=True)
    for widest in range(min(workers, max(slots, default=0)), 0, -1):
        parts, missing = [], workers
        for room in largest_first:
            if part := min(room, widest, missing):
                parts.append(part)
                missing -= part
        if not missing:
            yield tuple(parts)
