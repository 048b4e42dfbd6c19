"""Whether workers fit on the nodes. One decision asks this thousands of times, so the answers are indexed."""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable
from itertools import chain

from shoal.schedulers.allocation.devices import Device, SharedDevices, present_devices
from shoal.schedulers.allocation.shapes import Shape, block_shape, nodes_to_come, room_in_blocks, whole_blocks
from shoal.schedulers.allocation.sites import room_at_vacant_sites, sites_without_room
from shoal.schedulers.resources import Resources
from shoal.schedulers.snapshot import Job, Layout, Node, Snapshot


class EligibleNodes:
    """Which open nodes can hold a worker of each job, worked out once for each kind of job."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.kind: dict[str, int] = {}  # By job id. Jobs of one kind fit in the same places.
        self.nodes: list[list[Node]] = []  # By kind.
        slots: list[list[int]] = []
        kinds: dict[Hashable, int] = {}
        for job in snapshot.jobs:
            needs = job.worker, job.gpu_type, job.allow_spot, frozenset(job.labels.items()), job.avoided
            self.kind[job.id] = kind = kinds.setdefault((needs, job.sites), len(kinds))
            if kind == len(self.nodes):
                nodes = [
                    n for n in snapshot.nodes if not (n.closed or n.id in job.avoided) and job.accepts(n)
                ]
                self.nodes.append([node for node in nodes if node.capacity.fits(job.worker)])
                slots.append([node.capacity.fits(job.worker) for node in self.nodes[kind]])
        self._ids = [{node.id for node in nodes} for nodes in self.nodes]
        self._totals = [sum(counts) for counts in slots]
        self._widest = [max(counts, default=1) for counts in slots]
        self._slots = slots
        self._in_blocks: dict[tuple[int, Shape], int] = {}
        self.shapes: dict[str, Shape] = {  # Of the sharded jobs, by id.
            job.id: block_shape(
                job, slots[self.kind[job.id]], nodes_to_come(job, snapshot.nodes, snapshot.pools)
            )
            for job in snapshot.jobs
            if job.sharded
        }

    def total(self, job: Job) -> int:
        """The workers that the job could have with the open nodes to itself."""
        kind = self.kind[job.id]
        if not job.sharded:
            return self._totals[kind]
        if job.sites:
            return (len(job.sites) - len(sites_without_room(job, self.nodes[kind]))) * job.stride
        if (key := (kind, self.shapes[job.id])) not in self._in_blocks:
            self._in_blocks[key] = room_in_blocks(key[1], self._slots[kind], self._totals[kind])
        return self._in_blocks[key]

    def per_node(self, job: Job) -> int:
        """The most workers of the job that one node holds."""
        return self._widest[self.kind[job.id]]

    def compete(self, job: Job, other: Job) -> bool:
        """Whether some node is eligible for both jobs."""
        return not self._ids[self.kind[job.id]].isdisjoint(self._ids[self.kind[other.id]])


class NodeClaims:
    """Claims on the nodes, made as if the cluster were empty.

    The claims prove that the sizes granted fit together. Placement usually finds a tidier layout,
    and falls back on them where it does not.
    """

    def __init__(self, snapshot: Snapshot, eligible: EligibleNodes) -> None:
        self.by_job: dict[str, Counter[str]] = {job.id: Counter() for job in snapshot.jobs}
        self.blocks: dict[str, list[Layout]] = {job_id: [] for job_id in eligible.shapes}  # If sharded.
        self.devices = SharedDevices()  # The claims of the jobs that share a GPU.
        self._kind, self._shapes = eligible.kind, eligible.shapes
        self._nodes = {node.id: node for node in snapshot.nodes}
        self._free = {node.id: node.capacity for node in snapshot.nodes}  # Not claimed.
        self._idle = dict(self._free)  # Neither claimed nor under a present block.
        self._own: dict[str, dict[str, int]] = {}  # Each job's present places, not yet claimed again.
        self._own_blocks: dict[str, dict[int, Layout]] = {}  # The same for a sharded job.
        # The room under those blocks: all of them, and those of the jobs' minimums. See `_spare`.
        self._under_blocks: dict[str, Resources] = defaultdict(Resources)
        self._under_minimums: dict[str, Resources] = defaultdict(Resources)
        closed = {node.id for node in snapshot.nodes if node.closed}
        self._present = SharedDevices()
        own_devices = present_devices(snapshot.jobs)
        for job in snapshot.jobs:
            if device := own_devices.get(job.id):
                self._idle[device.node] = self._idle[device.node].plus(self._present.add(job, device), -1)
                continue
            own: dict[str, int] = {}
            for block in job.blocks:
                for node, count in block.layout.items():
                    own[node] = own.get(node, 0) + count
                    self._idle[node] = self._idle[node].plus(job.worker, -count)
            # A job's place on a closed node is of use to nobody else, so it is claimed first.
            self._own[job.id] = dict(sorted(own.items(), key=lambda item: item[0] not in closed))
            if job.sharded:
                blocks = sorted(job.blocks, key=lambda b: (closed.isdisjoint(b.layout), b.starting))
                self._own_blocks[job.id] = dict(enumerate(block.layout for block in blocks))
                for number, block in enumerate(blocks):
                    self._shield(job, block.layout, number, 1)

        # Nodes that few kinds of job can use go first, which leaves the others for those who need them.
        wanted = Counter(node.id for nodes in eligible.nodes for node in nodes)
        orders = [sorted((node.id for node in nodes), key=wanted.__getitem__) for nodes in eligible.nodes]
        self._with_idle = [deque(order) for order in orders]
        self._with_free = [deque(order) for order in orders]
        self._open = [set(order) for order in orders]

    def available(self, job: Job, enough: int) -> int:
        """How many more workers of the job fit, counting no further than `enough`.

        This and `claim` are not for a job that shares a GPU, which has `next_device` and `claim_device`.
        """
        if job.sharded:
            own, new = self._next_blocks(job, enough)
            return (len(own) + len(new)) * job.stride
        kind, found = self._kind[job.id], 0
        for node, count in self._own[job.id].items():
            if node not in self._open[kind]:
                found += min(count, self._free[node].fits(job.worker))
        nodes, seen = self._with_free[kind], 0
        while found < enough and seen < len(nodes):
            if count := self._free[nodes[seen]].fits(job.worker):
                found += count
                seen += 1
            else:
                del nodes[seen]
        return min(found, enough)

    def claim(self, job: Job, count: int) -> None:
        """Claims what `available` promised: its own places first, then idle ones, then other jobs'."""
        if job.sharded:
            self._claim_blocks(job, count)
            return
        own = self._own[job.id]
        while count and own:
            node = next(iter(own))
            taken = self._take(job, node, min(count, own[node]))
            count -= taken
            own[node] -= taken
            if count or not own[node]:
                del own[node]
        kind = self._kind[job.id]
        idle, free = self._with_idle[kind], self._with_free[kind]
        while count and idle:
            taken = self._take(job, idle[0], min(count, self._idle[idle[0]].fits(job.worker)))
            self._idle[idle[0]] = self._idle[idle[0]].plus(job.worker, -taken)
            if count := count - taken:
                idle.popleft()
        for shielded in (self._under_blocks, self._under_minimums):
            for node in free if shielded else ():
                if not count:
                    return
                count -= self._take(job, node, min(count, self._spare(job, node, shielded)))
        while count and free:
            if count := count - self._take(job, free[0], count):
                free.popleft()

    def next_device(self, job: Job, may_take_gpu: bool) -> Device | None:
        """Where a job that shares a GPU fits: on its own device, its tenant's fullest, or a further one."""

        def fits(device: Device) -> bool:
            cost = self.devices.cost(job, device)
            return (may_take_gpu or not cost.gpus) and self._free[device.node].fits(cost) > 0

        own = self._present.of_job.get(job.id)
        if own and self.devices.has_room(job, own) and fits(own):
            return own
        is_open = self._open[self._kind[job.id]]
        for device in self.devices.with_room(job):
            if device.node in is_open and fits(device):
                return device
        node = self._node_with_a_gpu(job) if may_take_gpu else None
        return None if node is None else self.devices.unused(job, node, self._present.jobs_on)

    def claim_device(self, job: Job, device: Device) -> None:
        cost, node = self.devices.add(job, device), device.node
        self._free[node] = self._free[node].plus(cost, -1)
        if device != self._present.of_job.get(job.id) and self._idle[node].fits(cost):
            self._idle[node] = self._idle[node].plus(cost, -1)

    def unclaimed(self, job: Job) -> dict[str, int]:
        """The job's workers that still fit on each open node that is not full."""
        kind = self._kind[job.id]
        room = {node: count for node in self._with_free[kind] if (count := self._free[node].fits(job.worker))}
        self._with_free[kind] = deque(room)
        return room

    def claim_at(self, job: Job, layout: Layout) -> None:
        """Claims places that are not yet the job's own."""
        for node, count in layout.items():
            self._idle[node] = self._idle[node].plus(
                job.worker, -min(count, self._idle[node].fits(job.worker))
            )
            self._take(job, node, count)

    def _node_with_a_gpu(self, job: Job) -> str | None:
        """A node for a further device, in the order in which `claim` takes places."""
        idle, free = self._with_idle[self._kind[job.id]], self._with_free[self._kind[job.id]]
        while idle and not (self._idle[idle[0]].fits(job.worker) and self._free[idle[0]].fits(job.worker)):
            idle.popleft()
        while free and not self._free[free[0]].fits(job.worker):
            free.popleft()
        shields = (self._under_blocks, self._under_minimums)
        spare = (node for shield in shields if shield for node in free if self._spare(job, node, shield))
        return next(chain(idle, spare, free), None)

    def _spare(self, job: Job, node: str, shielded: dict[str, Resources]) -> int:
        """Unclaimed places, apart from sharded blocks'. To take one of those would end a whole block."""
        return self._free[node].plus(shielded.get(node, Resources()), -1).fits(job.worker)

    def _shield(self, job: Job, layout: Layout, number: int, times: int) -> None:
        """Counts the room under the job's block of this number, from 0, or with -1 stops counting it."""
        is_needed = number * job.stride < job.min_workers
        for shielded in (self._under_blocks, self._under_minimums)[: 1 + is_needed]:
            for node, count in layout.items():
                shielded[node] = shielded[node].plus(job.worker, count * times)

    def _claim_blocks(self, job: Job, count: int) -> None:
        own, new = self._next_blocks(job, count)
        for number in own:
            self.blocks[job.id].append(layout := self._own_blocks[job.id].pop(number))
            self._shield(job, layout, number, -1)
            for node, workers in layout.items():
                self._take(job, node, workers)
        for layout in new:
            self.claim_at(job, layout)
        self.blocks[job.id] += new

    def _next_blocks(self, job: Job, workers: int) -> tuple[list[int], list[Layout]]:
        """A sharded job's own blocks by number, and then new ones, for up to this many workers."""
        wanted, shape = workers // job.stride, self._shapes[job.id]
        own: list[int] = []
        taken: Counter[str] = Counter()
        for number, layout in self._own_blocks[job.id].items():
            fits = all(self._free[node].fits(job.worker) - taken[node] >= n for node, n in layout.items())
            if fits and len(own) < wanted:
                own.append(number)
                taken.update(layout)
        new: list[Layout] = []
        free = self.unclaimed(job) if len(own) < wanted else {}
        idle = {node: self._idle[node].fits(job.worker) for node, slots in free.items() if slots >= shape[-1]}
        for shielded in (None, self._under_blocks, self._under_minimums, {}):
            if missing := wanted - len(own) - len(new):
                room = {
                    node: (min(free[node], slots) if shielded is None else self._spare(job, node, shielded))
                    - taken[node]
                    for node, slots in idle.items()
                }
                displacing = {node: -slots for node, slots in idle.items()} if shielded is not None else None
                held = chain(self.blocks[job.id], map(self._own_blocks[job.id].__getitem__, own), new)
                usable = room_at_vacant_sites(job, room, self._nodes, held)
                for layout in whole_blocks(shape, usable, missing, displacing):
                    new.append(layout)
                    taken.update(layout)
        return own, new

    def _take(self, job: Job, node: str, count: int) -> int:
        free = self._free[node]
        if count := min(count, free.fits(job.worker)):
            self._free[node] = free.plus(job.worker, -count)
            self.by_job[job.id][node] += count
        return count
