"""Turns sizes into blocks on nodes. Existing blocks are kept, and new ones go on the fewest nodes."""

import math
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from shoal.schedulers.allocation.capacity import EligibleNodes
from shoal.schedulers.allocation.fair_share import Allocation
from shoal.schedulers.allocation.shapes import whole_blocks
from shoal.schedulers.allocation.sites import room_at_vacant_sites
from shoal.schedulers.resources import ROUNDING
from shoal.schedulers.snapshot import Block, Job, Layout, Snapshot


@dataclass
class PlacedBlocks:
    """A job's blocks under the plan."""

    keep: list[Block] = field(default_factory=list)
    start: list[Layout] = field(default_factory=list)

    @property
    def layouts(self) -> list[Layout]:
        return [block.layout for block in self.keep] + self.start

    @property
    def workers(self) -> int:
        return sum(sum(layout.values()) for layout in self.layouts)


def largest_block(job: Job, per_node: int) -> int:
    """The most workers in one block. Without GPUs that is half the job, so it can lose one and train on."""
    if job.sharded:
        return job.stride
    return min(per_node, job.per_block or (per_node if job.merges_blocks else -(-job.max_workers // 2)))


def blocks_to_keep(job: Job, workers: int, among: Sequence[Block]) -> list[Block]:
    """The whole blocks that come closest to `workers` without passing it; older, running ones on a tie."""
    held = sum(block.workers for block in among)
    if not job.elastic or job.costs.always_restarts:
        return list(among) if held == workers == job.workers else []
    if held <= workers:
        return list(among)
    by_total: dict[int, list[Block]] = {0: []}
    for block in sorted(among, key=lambda block: block.starting):
        size = block.workers
        for total, blocks in list(by_total.items()):
            if total + size <= workers and total + size not in by_total:
                by_total[total + size] = [*blocks, block]
    return by_total[max(by_total)]


def place(
    snapshot: Snapshot, eligible: EligibleNodes, allocation: Allocation, order: Iterable[Job], best_fit: bool
) -> dict[str, PlacedBlocks]:
    """Places the workers granted to each job, starting new blocks in the order given.

    With `best_fit` the last workers go to the fullest node that holds them, which keeps whole nodes
    free; without it, to the emptiest, as Tiresias and Optimus do.
    """
    placer = _Placer(snapshot, eligible, best_fit)
    for job in snapshot.jobs:
        placer.keep(job, blocks_to_keep(job, allocation.grants[job.id].workers, job.blocks))

    pending = deque(order)
    while pending:
        job = pending.popleft()
        grant, placed = allocation.grants[job.id], placer.placed[job.id]
        if job.id in placer.pinned or placed.workers == grant.workers:
            continue
        if job.sharded:
            placer.start_whole_blocks(job, grant.workers - placed.workers)
            if placed.workers < grant.workers:  # Room for most of a block would be of no use to it.
                pending.extend(placer.pin_whole_blocks(job, allocation.claims.blocks[job.id]))
            continue
        if job.merges_blocks and placer.move_only_block(job, grant.workers):
            continue
        placer.start(job, placer.choose_nodes(job, grant.workers - placed.workers))
        # The free room is in the wrong places. Others are moved only for a minimum or a guarantee.
        if placed.workers < max(job.min_workers, min(grant.guaranteed, grant.workers)):
            pending.extend(placer.pin(job, allocation.claims.by_job[job.id], grant.workers))
    return placer.placed


class _Placer:
    """The blocks placed so far, and the room that they leave on each node."""

    def __init__(self, snapshot: Snapshot, eligible: EligibleNodes, best_fit: bool) -> None:
        self.placed = {job.id: PlacedBlocks() for job in snapshot.jobs}
        self.pinned: set[str] = set()  # The jobs that lie on their claims, and may not be moved.
        self._snapshot, self._eligible, self._best_fit = snapshot, eligible, best_fit
        self._nodes = {node.id: node for node in snapshot.nodes}
        self._row = {node.id: row for row, node in enumerate(snapshot.nodes)}
        self._free = np.array([node.capacity for node in snapshot.nodes], dtype=float).reshape(-1, 3).T.copy()
        self._is_eligible = np.zeros((len(eligible.nodes), len(snapshot.nodes)), dtype=bool)
        for kind, nodes in enumerate(eligible.nodes):
            self._is_eligible[kind, [self._row[node.id] for node in nodes]] = True

    def keep(self, job: Job, blocks: list[Block]) -> None:
        self.placed[job.id].keep += blocks
        for block in blocks:
            self._occupy(job, block.layout, 1)

    def start(self, job: Job, layout: Layout) -> None:
        """Adds new workers to the job, divided into blocks."""
        self._occupy(job, layout, 1)
        blocks = self.placed[job.id].start
        if job.sharded or not job.elastic:
            blocks += [layout] if layout else []
            return
        largest = largest_block(job, self._eligible.per_node(job))
        for node, new in layout.items():
            count = new + (self._absorb(job, node, new, largest) if job.merges_blocks else 0)
            blocks += [{node: min(largest, count - done)} for done in range(0, count, largest)]

    def move_only_block(self, job: Job, workers: int) -> bool:
        """Replaces a job's only block by one of this size on another node. Returns whether one had room.

        The old block can then train until the new one has its state. In place, it would have to stop first.
        """
        if len(job.blocks) != 1 or job.blocks[0].starting or job.costs.always_restarts:
            return False
        slots, ((node, held),) = self._slots(job), job.blocks[0].layout.items()
        slots[self._row[node]] = 0
        if workers == held or workers > min(slots.max(), largest_block(job, self._eligible.per_node(job))):
            return False
        self._remove(job, self.placed[job.id].layouts)
        row = int(np.where(slots >= workers, slots, np.inf).argmin())
        self.start(job, {self._snapshot.nodes[row].id: workers})
        return True

    def start_whole_blocks(self, job: Job, count: int) -> None:
        """Adds to a sharded job as many blocks as there is room for, up to `count` workers."""
        slots, nodes = self._slots(job), self._snapshot.nodes
        room = {nodes[row].id: int(slots[row]) for row in np.flatnonzero(slots > 0)}
        usable = room_at_vacant_sites(job, room, self._nodes, self.placed[job.id].layouts)
        for layout in whole_blocks(self._eligible.shapes[job.id], usable, count // job.stride):
            self.start(job, layout)

    def choose_nodes(self, job: Job, count: int) -> Layout:
        """Finds room for up to `count` workers: on the job's own nodes, then on the fewest others."""
        slots = self._slots(job)
        own = [self._row[node] for layout in self.placed[job.id].layouts for node in layout]
        layout: dict[str, int] = {}
        while count and slots.max(initial=0) > 0:
            row = next((row for row in own if slots[row] > 0), None)
            if row is None:
                row = int(slots.argmax())
                if self._best_fit and slots[row] > count:
                    row = int(np.where(slots >= count, slots, np.inf).argmin())
            layout[self._snapshot.nodes[row].id] = taken = int(min(count, slots[row]))
            count -= taken
            slots[row] = 0
        return layout

    def pin(self, job: Job, claims: Counter[str], workers: int) -> list[Job]:
        """Puts the job on its claims, which always fit together. Returns the jobs that had to make way."""
        self._remove(job, list(self.placed[job.id].layouts))
        self.pinned.add(job.id)
        rest, inside = claims.copy(), []
        for block in job.blocks:
            if Counter(block.layout) <= rest:
                inside.append(block)
                rest -= Counter(block.layout)
        kept = blocks_to_keep(job, workers, inside)
        rest = claims - sum((Counter(block.layout) for block in kept), Counter[str]())
        missing, layout = workers - sum(block.workers for block in kept), {}
        for node, count in rest.items():
            if missing and self._is_eligible[self._eligible.kind[job.id], self._row[node]]:
                layout[node] = min(count, missing)
                missing -= layout[node]
        if workers - missing < job.min_workers:  # Its claims counted on part of a block on a closed node.
            return []
        self.keep(job, kept)
        self.start(job, layout)
        return [moved for node in claims for moved in self._evict_from(node)]

    def pin_whole_blocks(self, job: Job, claims: list[Layout]) -> list[Job]:
        """`pin`, for a sharded job."""
        self._remove(job, list(self.placed[job.id].layouts))
        self.pinned.add(job.id)
        rest, inside = list(claims), []
        for block in job.blocks:
            if block.layout in rest:
                inside.append(block)
                rest.remove(block.layout)
        if not (kept := blocks_to_keep(job, len(claims) * job.stride, inside)):
            is_open = self._is_eligible[self._eligible.kind[job.id]]
            rest = [layout for layout in claims if all(is_open[self._row[node]] for node in layout)]
        if (len(kept) + len(rest)) * job.stride < job.min_workers:
            return []
        self.keep(job, kept)
        for layout in rest:
            self.start(job, layout)
        return [moved for layout in claims for node in layout for moved in self._evict_from(node)]

    def _absorb(self, job: Job, node: str, new: int, largest: int) -> int:
        """Gives up the node's small blocks if new workers then make fewer in all. Returns their workers."""
        small = [layout for layout in self.placed[job.id].layouts if 0 < layout.get(node, 0) < largest]
        workers = sum(layout[node] for layout in small)
        if math.ceil((new + workers) / largest) >= len(small) + math.ceil(new / largest):
            return 0
        self._remove(job, small)
        self._occupy(job, {node: workers}, 1)
        return workers

    def _slots(self, job: Job) -> NDArray[np.float64]:
        """The job's workers that each node still has room for."""
        slots = np.where(self._is_eligible[self._eligible.kind[job.id]], np.inf, 0)
        for free, need in zip(self._free, job.worker, strict=True):
            if need > 0:
                np.minimum(slots, np.floor(free / need + ROUNDING), out=slots)
        return slots

    def _evict_from(self, node: str) -> list[Job]:
        """Removes blocks from an overfull node: those not yet started first, those of rigid jobs last."""
        moved = []
        free = self._free[:, self._row[node]]
        blocks = [
            (job, layout)
            for job in self._snapshot.jobs
            if free.min() < -ROUNDING and job.id not in self.pinned
            for layout in self.placed[job.id].layouts
            if node in layout
        ]
        blocks.sort(
            key=lambda b: (all(b[1] is not new for new in self.placed[b[0].id].start), not b[0].elastic)
        )
        for job, layout in blocks:
            if any(left < -ROUNDING and need > 0 for left, need in zip(free, job.worker, strict=True)):
                whole = not job.elastic or job.costs.always_restarts
                self._remove(job, self.placed[job.id].layouts if whole else [layout])
                moved.append(job)
        return moved

    def _remove(self, job: Job, layouts: list[Layout]) -> None:
        placed = self.placed[job.id]
        for layout in layouts:
            self._occupy(job, layout, -1)
            if layout in placed.start:
                placed.start.remove(layout)
            else:
                placed.keep.remove(next(block for block in reversed(placed.keep) if block.layout == layout))

    def _occupy(self, job: Job, layout: Layout, times: int) -> None:
        for node, count in layout.items():
            row = self._row[node]
            for resource, need in enumerate(job.worker):
                if need:
                    self._free[resource, row] -= need * count * times
