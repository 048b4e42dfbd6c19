"""The nodes that one decision asks for, each from the pool that is cheapest for the job that needs it."""

from collections import Counter
from collections.abc import Callable, Iterable

from shoal.schedulers.allocation.capacity import NodeClaims
from shoal.schedulers.allocation.devices import Device, SharedDevices
from shoal.schedulers.allocation.shapes import Shape, whole_blocks
from shoal.schedulers.estimates.forecast import Forecast
from shoal.schedulers.pools.costs import PoolCosts
from shoal.schedulers.resources import UNLIMITED, Resources
from shoal.schedulers.snapshot import Job, Pool, Snapshot

_Place = str | int | tuple[str, int]
"""A present node's id, the index of one that has been asked for, or a pool and a further node's index."""


class NewNodes:
    """The nodes asked for so far, and the room left on them."""

    def __init__(self, snapshot: Snapshot, forecast: Callable[[Job], Forecast]) -> None:
        self.counts: Counter[str] = Counter()
        self._pools = {pool.name: pool for pool in snapshot.pools}
        self._costs, self._forecast = PoolCosts(snapshot.pools), forecast
        present = Counter(node.pool for node in snapshot.nodes)
        self._left = {pool.name: max(0, pool.max_nodes - present[pool.name]) for pool in snapshot.pools}
        self._open = [pool for pool in snapshot.pools if self._left[pool.name]]
        self._left_in_all = (
            UNLIMITED if snapshot.max_nodes is None else max(0, snapshot.max_nodes - len(snapshot.nodes))
        )
        self._spare: list[tuple[Pool, Resources]] = []
        self._devices = SharedDevices()  # Their nodes are named by their indices in `_spare`.

    def pools(self, job: Job) -> list[Pool]:
        """The pools that suit the job and can grow. Sold-out ones are asked only if there is no other."""
        suitable = [pool for pool in self._open if job.accepts(pool) and pool.capacity.fits(job.worker)]
        return [pool for pool in suitable if not pool.sold_out] or suitable

    def available(self, job: Job) -> int:
        """How many workers of the job `add` could still find room for."""
        spare = sum(free.fits(job.worker) for pool, free in self._spare if job.accepts(pool))
        return spare + self._room(job, self.pools(job))

    def add(self, job: Job, count: int, others: int) -> None:
        """Finds room for `count` workers. `others` more of their kind wait, and could share a large node."""
        for i, (pool, free) in enumerate(self._spare):
            if count and job.accepts(pool):
                taken = min(count, free.fits(job.worker))
                self._spare[i] = pool, free.plus(job.worker, -taken)
                count -= taken
        pools = self.pools(job)
        while count > 0:
            # Under the cluster's cap, a small node may use up the place of a large one that the job needs.
            pool = next(
                pool
                for pool in self._cheapest_first(job, pools, count + others)
                if self._left[pool.name] and self._room(job, pools, beginning_with=pool) >= count
            )
            taken = min(count, pool.capacity.fits(job.worker))
            self._ask_for(pool, job, taken)
            count -= taken

    def add_part(self, job: Job, may_take_gpu: bool, others: int) -> Device | None:
        """`add`, for a job that shares a GPU. Returns its device, if there is room for it."""

        def fits(index: int, need: Resources) -> bool:
            pool, free = self._spare[index]
            return free.fits(need) > 0 and job.accepts(pool)

        beside_gpu = job.worker._replace(gpus=0)
        device = next((one for one in self._devices.with_room(job) if fits(int(one.node), beside_gpu)), None)
        if device is None:
            if not may_take_gpu:
                return None
            index = next((i for i in range(len(self._spare)) if fits(i, job.worker)), len(self._spare))
            if index == len(self._spare):
                pools = [pool for pool in self.pools(job) if self._left[pool.name]]
                if not (pools and self._left_in_all):
                    return None
                self._ask_for(self._cheapest_first(job, pools, 1 + others)[0], job, 0)
            device = self._devices.unused(job, str(index))
        pool, free = self._spare[int(device.node)]
        self._spare[int(device.node)] = pool, free.plus(self._devices.add(job, device), -1)
        return device

    def blocks(self, job: Job, shape: Shape, workers: int, claims: NodeClaims) -> list[dict[_Place, int]]:
        """Where more blocks of a sharded job would go. A part of one may lie on a present node."""
        if not (most := workers // job.stride):
            return []
        pools = [pool for pool in self.pools(job) if pool.capacity.fits(job.worker) >= shape[-1]]
        layouts = self._blocks_on(self._cheapest_first(job, pools, workers), job, shape, most, claims)
        if len(layouts) < most and len(pools) > 1:
            return max(
                layouts, self._blocks_on(_largest_first(job, pools), job, shape, most, claims), key=len
            )
        return layouts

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

    def _cheapest_first(self, job: Job, pools: Iterable[Pool], workers: int) -> list[Pool]:
        return sorted(pools, key=lambda pool: self._costs.rank(pool, self._forecast(job), workers))

    def _room(self, job: Job, pools: Iterable[Pool], beginning_with: Pool | None = None) -> int:
        """The most workers that further nodes of these pools could hold, within the caps."""
        workers, left_in_all = 0, self._left_in_all
        if beginning_with:
            workers, left_in_all = beginning_with.capacity.fits(job.worker), left_in_all - 1
        for pool in _largest_first(job, pools):
            nodes = min(self._left[pool.name] - (pool is beginning_with), left_in_all)
            workers += nodes * pool.capacity.fits(job.worker)
            left_in_all -= nodes
        return workers

    def _blocks_on(
        self, pools: list[Pool], job: Job, shape: Shape, most: int, claims: NodeClaims
    ) -> list[dict[_Place, int]]:
        """Uses the present nodes first, then those asked for already, and then the pools in their order."""
        room: dict[_Place, int] = dict(claims.unclaimed(job).items())
        cost = dict.fromkeys(room, 0)
        for i, (pool, free) in enumerate(self._spare):
            if job.accepts(pool):
                room[i], cost[i] = free.fits(job.worker), 1
        left_in_all = self._left_in_all
        for i, pool in enumerate(pools):
            nodes = min(self._left[pool.name], left_in_all, most * len(shape))
            left_in_all -= nodes
            for number in range(nodes):
                room[pool.name, number], cost[pool.name, number] = pool.capacity.fits(job.worker), 2 + i
        return whole_blocks(shape, room, most, cost)

    def _ask_for(self, pool: Pool, job: Job, workers: int) -> None:
        self._spare.append((pool, pool.capacity.plus(job.worker, -workers)))
        self.counts[pool.name] += 1
        self._left[pool.name] -= 1
        self._left_in_all -= 1


def _largest_first(job: Job, pools: Iterable[Pool]) -> list[Pool]:
    return sorted(pools, key=lambda pool: -pool.capacity.fits(job.worker))
