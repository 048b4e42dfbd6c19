"""From sizes to blocks on nodes: existing blocks kept, new ones on the fewest nodes."""

from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from shoal.schedulers.allocation.capacity import Suitability
from shoal.schedulers.allocation.fair_share import Shares
from shoal.schedulers.resources import ROUNDING
from shoal.schedulers.snapshot import Block, Job, Layout, Snapshot


@dataclass
class Placed:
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
    """By default half of an elastic job, so that at full size it can lose a block without stopping."""
    return min(per_node, job.per_block or -(-job.max_workers // 2))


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
    snapshot: Snapshot, suitability: Suitability, shares: Shares, order: Iterable[Job], best_fit: bool
) -> dict[str, Placed]:
    """Gives each job its award, starting new blocks in the order given.

    With `best_fit` the last workers go to the fullest node that holds them, which keeps whole nodes
    free; without it, to the emptiest, as Tiresias and Optimus do.
    """
    floor = _Floor(snapshot, suitability, best_fit)
    for job in snapshot.jobs:
        floor.keep(job, blocks_to_keep(job, shares.awards[job.id].workers, job.blocks))

    pending = deque(order)
    while pending:
        job = pending.popleft()
        award, placed = shares.awards[job.id], floor.placed[job.id]
        if job.id in floor.pinned or placed.workers == award.workers:
            continue
        floor.start(job, floor.choose_nodes(job, award.workers - placed.workers))
        # The free room is in the wrong places. That is worth moving others only for what a job is owed.
        if placed.workers < max(job.min_workers, min(award.guaranteed, award.workers)):
            pending.extend(floor.pin(job, shares.room.claims[job.id], award.workers))
    return floor.placed


class _Floor:
    """The nodes, and the blocks on them so far."""

    def __init__(self, snapshot: Snapshot, suitability: Suitability, best_fit: bool) -> None:
        self.placed = {job.id: Placed() for job in snapshot.jobs}
        self.pinned: set[str] = set()
        self._snapshot, self._suitability, self._best_fit = snapshot, suitability, best_fit
        self._row = {node.id: row for row, node in enumerate(snapshot.nodes)}
        self._free = np.array([node.capacity for node in snapshot.nodes], dtype=float).reshape(-1, 3).T.copy()
        self._suits = np.zeros((len(suitability.nodes), len(snapshot.nodes)), dtype=bool)
        for kind, nodes in enumerate(suitability.nodes):
            self._suits[kind, [self._row[node.id] for node in nodes]] = True

    def keep(self, job: Job, blocks: list[Block]) -> None:
        self.placed[job.id].keep += blocks
        for block in blocks:
            self._occupy(job, block.layout, 1)

    def start(self, job: Job, layout: Layout) -> None:
        """Cuts the new workers into blocks."""
        self._occupy(job, layout, 1)
        blocks = self.placed[job.id].start
        if not job.elastic:
            blocks += [layout] if layout else []
            return
        largest = largest_block(job, self._suitability.per_node(job))
        for node, count in layout.items():
            blocks += [{node: min(largest, count - done)} for done in range(0, count, largest)]

    def choose_nodes(self, job: Job, count: int) -> Layout:
        """Room for up to `count` workers: on the job's own nodes, then on as few others as possible."""
        slots = np.where(self._suits[self._suitability.kind[job.id]], np.inf, 0)
        for free, need in zip(self._free, job.worker, strict=True):
            if need > 0:
                np.minimum(slots, np.floor(free / need + ROUNDING), out=slots)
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
        self._lift(job, list(self.placed[job.id].layouts))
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
            if missing and self._suits[self._suitability.kind[job.id], self._row[node]]:
                layout[node] = min(count, missing)
                missing -= layout[node]
        if workers - missing < job.min_workers:  # It counted on part of a block on a closed node.
            return []
        self.keep(job, kept)
        self.start(job, layout)
        return [moved for node in claims for moved in self._clear(node)]

    def _clear(self, node: str) -> list[Job]:
        """Lifts blocks off an overfull node: those not yet started first, those of rigid jobs last."""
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
                self._lift(job, self.placed[job.id].layouts if whole else [layout])
                moved.append(job)
        return moved

    def _lift(self, job: Job, layouts: list[Layout]) -> None:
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
