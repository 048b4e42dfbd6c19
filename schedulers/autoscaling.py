"""The nodes worth asking the autoscaler for. Each decision works the demand out afresh."""

from collections import Counter
from collections.abc import Callable, Mapping

from shoal.schedulers.allocation.capacity import EligibleNodes, NodeClaims
from shoal.schedulers.allocation.fair_share import Allocation
from shoal.schedulers.allocation.holdings import Holdings
from shoal.schedulers.allocation.shapes import Shape, whole_blocks
from shoal.schedulers.estimates.forecast import Forecast
from shoal.schedulers.plan import Cause
from shoal.schedulers.resources import UNLIMITED, Resources
from shoal.schedulers.snapshot import Job, Pool, Snapshot

MIN_EFFICIENCY = 0.4  # A new worker must add this much of what the job's average worker gives at its minimum.

_Place = str | int | tuple[int, int]
"""A present node's id, the index of one that has been asked for, or a pool's index and a further node's."""


def nodes_wanted(
    snapshot: Snapshot,
    eligible: EligibleNodes,
    allocation: Allocation,
    sizes: Mapping[str, int],
    forecast: Callable[[Job], Forecast],
) -> dict[str, int]:
    """Nodes to add, by pool: first for the jobs that wait, then for those that would gain enough."""
    if not snapshot.pools:
        return {}
    new_nodes, claims = _NewNodes(snapshot), allocation.claims
    sizes, holdings = dict(sizes), Holdings(snapshot.tenants_by_id)
    for job in snapshot.jobs:
        holdings.add(job, sizes[job.id])
    allowed = holdings.allowed

    def idle(job: Job) -> int:
        """The places on present nodes that would go to a job that is not sharded."""
        return 0 if sizes[job.id] else claims.available(job, job.min_workers)

    def available(job: Job, enough: int) -> int:
        if job.sharded:
            return len(new_nodes.blocks(job, eligible.shapes[job.id], enough, claims)) * job.stride
        return min(enough, idle(job) + new_nodes.available(job))

    def add(job: Job, count: int) -> None:
        if job.sharded:
            new_nodes.add_blocks(job, eligible.shapes[job.id], count, claims)
        else:
            claims.claim(job, present := idle(job))
            new_nodes.add(job, count - present)
        sizes[job.id] += count
        holdings.add(job, count)

    # A new node would not have a site's data.
    jobs = sorted((job for job in snapshot.jobs if not job.sites), key=lambda job: job.submitted_at_s)
    short = [j for j in jobs if not sizes[j.id] or allocation.grants[j.id].limited_by is Cause.CAPACITY]
    for job in short:
        if not sizes[job.id] and min(allowed(job), available(job, job.min_workers)) >= job.min_workers:
            add(job, job.min_workers)
    for job in short:
        if held := sizes[job.id]:
            most = held + available(job, min(job.most_workers - held, allowed(job)))
            boot_s = min((pool.boot_s for pool in new_nodes.pools(job)), default=0.0)
            if held >= job.preferred_workers:
                add(job, _worthwhile_size(forecast(job), held, most, boot_s) - held)
            elif job.blocks:  # A job that is only now starting does not wait for its preferred size.
                add(job, min(most, job.preferred_workers) - held)
    return dict(new_nodes.counts)


def _worthwhile_size(forecast: Forecast, held: int, most: int, boot_s: float) -> int:
    """The size k that maximises goodput(k) − k · MIN_EFFICIENCY · (goodput per worker at the minimum)."""
    job = forecast.job
    if most <= held or forecast.nominal_time_s(held) < 2 * (boot_s + job.costs.start_s):
        return held  # The job would be over before a new node had paid for its start.
    price = MIN_EFFICIENCY * forecast.goodput(job.min_workers) / job.min_workers
    sizes = [held, *(size for size in forecast.sizes if held < size < most), most]
    return max(sizes, key=lambda size: forecast.goodput(size) - price * size)


class _NewNodes:
    """The nodes asked for so far, and the room left on them."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.counts: Counter[str] = Counter()
        self._pools = sorted(snapshot.pools, key=lambda pool: (not pool.spot, pool.capacity.gpus))
        present = Counter(node.pool for node in snapshot.nodes)
        self._left = {pool.name: max(0, pool.max_nodes - present[pool.name]) for pool in self._pools}
        self._left_in_all = (
            UNLIMITED if snapshot.max_nodes is None else max(0, snapshot.max_nodes - len(snapshot.nodes))
        )
        self._spare: list[tuple[Pool, Resources]] = []

    def pools(self, job: Job) -> list[Pool]:
        return [pool for pool in self._pools if job.accepts(pool) and pool.capacity.fits(job.worker)]

    def available(self, job: Job) -> int:
        """How many workers of the job `add` could still find room for."""
        count = sum(free.fits(job.worker) for pool, free in self._spare if job.accepts(pool))
        left_in_all = self._left_in_all
        for pool in self.pools(job):
            nodes = min(self._left[pool.name], left_in_all)
            count += nodes * pool.capacity.fits(job.worker)
            left_in_all -= nodes
        return count

    def add(self, job: Job, count: int) -> None:
        for i, (pool, free) in enumerate(self._spare):
            if count and job.accepts(pool):
                taken = min(count, free.fits(job.worker))
                self._spare[i] = pool, free.plus(job.worker, -taken)
                count -= taken
        for pool in self.pools(job):
            while count and self._left[pool.name] and self._left_in_all:
                taken = min(count, pool.capacity.fits(job.worker))
                self._ask_for(pool, job, taken)
                count -= taken

    def blocks(self, job: Job, shape: Shape, workers: int, claims: NodeClaims) -> list[dict[_Place, int]]:
        """Where more blocks of a sharded job would go. A part of one may lie on a present node."""
        most = workers // job.stride
        room: dict[_Place, int] = dict(claims.unclaimed(job).items())
        cost = dict.fromkeys(room, 0)
        for i, (pool, free) in enumerate(self._spare):
            if job.accepts(pool):
                room[i], cost[i] = free.fits(job.worker), 1
        left_in_all = self._left_in_all
        for i, pool in enumerate(self._pools):
            if job.accepts(pool) and (slots := pool.capacity.fits(job.worker)) >= shape[-1]:
                nodes = min(self._left[pool.name], left_in_all, most * len(shape))
                left_in_all -= nodes
                for number in range(nodes):
                    room[i, number], cost[i, number] = slots, 2 + i
        return whole_blocks(shape, room, most, cost)

    def add_blocks(self, job: Job, shape: Shape, workers: int, claims: NodeClaims) -> None:
        places: Counter[_Place] = Counter()
        for layout in self.blocks(job, shape, workers, claims):
            places.update(layout)
        for place, count in places.items():
            if isinstance(place, str):
                claims.claim_at(job, {place: count})
            elif isinstance(place, int):
                pool, free = self._spare[place]
                self._spare[place] = pool, free.plus(job.worker, -count)
            else:
                self._ask_for(self._pools[place[0]], job, count)

    def _ask_for(self, pool: Pool, job: Job, workers: int) -> None:
        self._spare.append((pool, pool.capacity.plus(job.worker, -workers)))
        self.counts[pool.name] += 1
        self._left[pool.name] -= 1
        self._left_in_all -= 1
