"""Whether workers fit on the nodes. One decision asks this thousands of times, so the answers are indexed."""

from collections import Counter, deque
from collections.abc import Hashable

from shoal.schedulers.snapshot import Job, Node, Snapshot


class EligibleNodes:
    """Which open nodes can hold a worker of each job, worked out once for each kind of job."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.kind: dict[str, int] = {}  # By job id. Jobs of one kind fit in the same places.
        self.nodes: list[list[Node]] = []  # By kind.
        slots: list[list[int]] = []
        kinds: dict[Hashable, int] = {}
        for job in snapshot.jobs:
            needs = job.worker, job.gpu_type, job.allow_spot, frozenset(job.labels.items())
            self.kind[job.id] = kind = kinds.setdefault(needs, len(kinds))
            if kind == len(self.nodes):
                nodes = [n for n in snapshot.nodes if not n.closed and job.accepts(n)]
                self.nodes.append([node for node in nodes if node.capacity.fits(job.worker)])
                slots.append([node.capacity.fits(job.worker) for node in self.nodes[kind]])
        self._ids = [{node.id for node in nodes} for nodes in self.nodes]
        self._totals = [sum(counts) for counts in slots]
        self._widest = [max(counts, default=1) for counts in slots]

    def total(self, job: Job) -> int:
        """The workers that the job could have with the open nodes to itself."""
        return self._totals[self.kind[job.id]]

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
        self._kind = eligible.kind
        self._free = {node.id: node.capacity for node in snapshot.nodes}  # Not claimed.
        self._idle = dict(self._free)  # Neither claimed nor under a present block.
        self._own: dict[str, dict[str, int]] = {}  # Each job's present places, not yet claimed again.
        closed = {node.id for node in snapshot.nodes if node.closed}
        for job in snapshot.jobs:
            own: dict[str, int] = {}
            for block in job.blocks:
                for node, count in block.layout.items():
                    own[node] = own.get(node, 0) + count
                    self._idle[node] = self._idle[node].plus(job.worker, -count)
            # A job's place on a closed node is of use to nobody else, so it is claimed first.
            self._own[job.id] = dict(sorted(own.items(), key=lambda item: item[0] not in closed))

        # Nodes that few kinds of job can use go first, which leaves the others for those who need them.
        wanted = Counter(node.id for nodes in eligible.nodes for node in nodes)
        orders = [sorted((node.id for node in nodes), key=wanted.__getitem__) for nodes in eligible.nodes]
        self._with_idle = [deque(order) for order in orders]
        self._with_free = [deque(order) for order in orders]
        self._open = [set(order) for order in orders]

    def available(self, job: Job, enough: int) -> int:
        """How many more workers of the job fit, counting no further than `enough`."""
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
        while count and free:
            if count := count - self._take(job, free[0], count):
                free.popleft()

    def _take(self, job: Job, node: str, count: int) -> int:
        free = self._free[node]
        if count := min(count, free.fits(job.worker)):
            self._free[node] = free.plus(job.worker, -count)
            self.by_job[job.id][node] += count
        return count
