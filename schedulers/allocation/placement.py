"""Turns sizes into blocks on nodes. Existing blocks are kept, and new ones go on the fewest nodes."""

import math
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from shoal.schedulers.allocation.capacity import EligibleNodes
from shoal.schedulers.allocation.devices import Device, SharedDevices, present_devices
from shoal.schedulers.allocation.fair_share import Allocation
from shoal.schedulers.allocation.shapes import whole_blocks
from shoal.schedulers.allocation.sites import room_at_vacant_sites
from shoal.schedulers.resources import ROUNDING, Resources
from shoal.schedulers.snapshot import Block, Job, Layout, Snapshot


@dataclass
class PlacedBlocks:
    """A job's blocks under the plan."""

    keep: list[Block] = field(default_factory=list)
    start: list[Layout] = field(default_factory=list)
    device: Device | None = None  # If it shares a GPU.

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
        if not job.shares_gpu:
            placer.keep(job, blocks_to_keep(job, allocation.grants[job.id].workers, job.blocks))
    if allocation.claims.devices.of_job:
        placer.keep_devices(allocation)

    pending = deque(order)
    while pending:
        job = pending.popleft()
        grant, placed = allocation.grants[job.id], placer.placed[job.id]
        if job.id in placer.pinned or placed.workers == grant.workers:
            continue
        if job.shares_gpu:
            if device := placer.choose_device(job):
                placer.put_on_device(job, device)
            else:
                pending.extend(placer.pin_devices(job.tenant, allocation.claims.devices))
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
        self._devices, self._own_device = SharedDevices(), present_devices(snapshot.jobs)
        self._most_devices: dict[str, float] = {}  # By tenant: what its ceiling leaves beside whole GPUs.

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

    def keep_devices(self, allocation: Allocation) -> None:
        """Leaves the jobs that share a GPU where they are, as far as their tenants' ceilings allow."""
        self._most_devices = {name: one.ceiling.devices for name, one in self._snapshot.tenants_by_id.items()}
        claimed, running = allocation.claims.devices.of_job, []
        for job in self._snapshot.jobs:
            if not job.shares_gpu:
                self._most_devices[job.tenant] -= job.worker.gpus * allocation.grants[job.id].workers
            elif job.blocks and job.id in claimed:
                running.append(job)
        for job in sorted(running, key=lambda job: claimed[job.id] != self._own_device[job.id]):
            if self._fits_on(job, self._own_device[job.id]):
                self.put_on_device(job, self._own_device[job.id])

    def choose_device(self, job: Job) -> Device | None:
        """The job's own device, or its tenant's fullest that has room, or else a further one."""
        if (own := self._own_device.get(job.id)) and self._fits_on(job, own):
            return own
        is_open = self._is_eligible[self._eligible.kind[job.id]]
        for device in self._devices.with_room(job):
            if is_open[self._row[device.node]] and self._fits_on(job, device):
                return device
        # Of the nodes with the CPUs and memory to fill most of a device, the one with the fewest GPUs free.
        slots = np.minimum(self._slots(job), Resources(gpus=1).fits(Resources(gpus=job.worker.gpus)))
        if (most := slots.max(initial=0)) <= 0:
            return None
        row = int(np.where(slots == most, self._free[0], np.inf).argmin())
        device = self._devices.unused(job, self._snapshot.nodes[row].id)
        return device if self._fits_on(job, device) else None

    def put_on_device(self, job: Job, device: Device) -> None:
        self._free[:, self._row[device.node]] -= self._devices.add(job, device)
        if device == self._own_device.get(job.id):
            self.placed[job.id] = PlacedBlocks(keep=[job.blocks[0]], device=device)
        else:
            self.placed[job.id] = PlacedBlocks(start=[{device.node: 1}], device=device)

    def pin_devices(self, tenant: str, claims: SharedDevices) -> list[Job]:
        """`pin`, for all of a tenant's jobs that share GPUs: only together do they fit on its claims."""
        jobs = [job for device, jobs in claims.jobs_on.items() if device.tenant == tenant for job in jobs]
        for job in jobs:
            self._take_off_device(job)
        for job in jobs:
            self.pinned.add(job.id)
            self.put_on_device(job, claims.of_job[job.id])
        nodes = dict.fromkeys(claims.of_job[job.id].node for job in jobs)
        return [moved for node in nodes for moved in self._evict_from(node)]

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

    def _fits_on(self, job: Job, device: Device) -> bool:
        cost = self._devices.cost(job, device)
        return (
            self._devices.has_room(job, device)
            and self._devices.by_tenant[job.tenant] + cost.gpus <= self._most_devices[job.tenant]
            and Resources(*self._free[:, self._row[device.node]].tolist()).fits(cost) > 0
        )

    def _take_off_device(self, job: Job) -> None:
        if device := self.placed[job.id].device:
            self._free[:, self._row[device.node]] += self._devices.remove(job)
            self.placed[job.id] = PlacedBlocks()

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

        def leaving_with(job: Job) -> list[Job]:
            """A shared GPU is freed only if all its jobs leave."""
            device = self.placed[job.id].device
            return self._devices.jobs_on[device] if device and free[0] < -ROUNDING else [job]

        def loss(job: Job, layout: Layout) -> tuple[bool, bool, int]:
            if not job.shares_gpu:
                return all(layout is not new for new in self.placed[job.id].start), not job.elastic, 1
            running = [one for one in leaving_with(job) if self.placed[one.id].keep]
            return bool(running), any(not one.elastic for one in running), len(running)

        for job, layout in sorted(blocks, key=lambda block: loss(*block)):
            if not any(left < -ROUNDING and need > 0 for left, need in zip(free, job.worker, strict=True)):
                continue
            if job.shares_gpu:
                for one in leaving_with(job):
                    self._take_off_device(one)
                    moved.append(one)
            else:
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
