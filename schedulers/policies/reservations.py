"""The order in which the `shoal` policy hands out minimum sizes: priorities, reservations and backfill.

Small jobs pass a large one freely until it has waited `PATIENCE_S`. Then it gets a reservation. Younger
elastic jobs still run in the room kept for it, since they can be stopped through a checkpoint the moment it
fits. Younger rigid jobs would lose their work, so they start only if they should end before then.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property

from shoal.schedulers.allocation.capacity import Suitability
from shoal.schedulers.allocation.fair_share import Bid, Stage
from shoal.schedulers.resources import Resources
from shoal.schedulers.snapshot import Job, Snapshot

PATIENCE_S = 600.0


class Queue:
    """Bids for minimums. `time_left_s` gives a job's time left at a size, or None."""

    def __init__(
        self, snapshot: Snapshot, suitability: Suitability, time_left_s: Callable[[Job, int], float | None]
    ) -> None:
        self._snapshot, self._suitability, self._time_left_s = snapshot, suitability, time_left_s
        self._tenants, self._capacity = snapshot.tenants_by_id, snapshot.capacity
        self._heads: dict[str, Job] = {}  # Each tenant's first waiting job, of those that could ever run.
        waiting = [job for job in snapshot.jobs if not job.blocks]
        for job in sorted(waiting, key=lambda job: (-job.priority, job.submitted_at_s)):
            if job.tenant not in self._heads and self._attainable(job):
                self._heads[job.tenant] = job
        overdue = [job for job in self._heads.values() if snapshot.now_s - job.submitted_at_s >= PATIENCE_S]
        self._overdue = sorted(overdue, key=lambda job: job.submitted_at_s)
        self._sizes = {job.id: self._size(job) for job in overdue}
        self._opens_in_s: dict[str, float] = {}

    def bid(self, job: Job) -> Bid | None:
        head = self._heads.get(job.tenant)
        rank = (-job.priority, not job.blocks, job.submitted_at_s)
        ahead = [big for big in self._overdue if self._yields(job, big)]
        if job.blocks:
            if head and head.priority > job.priority:
                return Bid(Stage.START, rank, job.min_workers, insists=True)
            stage = Stage.BACKFILL if ahead and job.elastic else Stage.KEEP
            return Bid(stage, rank, job.min_workers, insists=True)

        blocking = [] if job.elastic else [big for big in ahead if not self._ends_before(job, big)]
        if any(big is head for big in blocking):
            return None
        reserved = job is head and job.id in self._reserved
        outranks = job is head and job.priority > self._lowest_running.get(job.tenant, math.inf)
        stage = Stage.RESERVED if reserved else Stage.START
        return Bid(stage, rank, job.min_workers, insists=reserved or outranks, needs_guarantee=bool(blocking))

    @cached_property
    def _reserved(self) -> set[str]:
        """The overdue jobs that some other job must make way for."""
        return {big.id for big in self._overdue if any(self._yields(job, big) for job in self._snapshot.jobs)}

    @cached_property
    def _lowest_running(self) -> dict[str, float]:
        running = sorted((job for job in self._snapshot.jobs if job.blocks), key=lambda job: -job.priority)
        return {job.tenant: job.priority for job in running}

    def _size(self, job: Job) -> float:
        return job.min_workers * job.worker.dominant_share(self._capacity)

    def _yields(self, job: Job, big: Job) -> bool:
        """Whether the job would pass the overdue one only by being smaller."""
        if job.submitted_at_s <= big.submitted_at_s or self._size(job) >= self._sizes[big.id]:
            return False
        if not self._suitability.compete(job, big):
            return False
        if job.tenant == big.tenant:
            return job.priority <= big.priority
        # A tenant with a long queue of large jobs must not turn reservations into more than its share.
        ours, theirs = self._tenants[job.tenant], self._tenants[big.tenant]
        return (
            theirs.usage / theirs.weight <= ours.usage / ours.weight or theirs.usage < self._sizes[big.id] / 2
        )

    def _attainable(self, job: Job) -> bool:
        """Whether waiting can help it, given its ceiling, the nodes, and the guarantees that others use."""
        rest = self._capacity
        for tenant, owed in self._owed.items():
            if tenant != job.tenant:
                rest = rest.plus(owed, -1)
        ceiling = self._tenants[job.tenant].ceiling.left(Resources())
        own = self._tenants[job.tenant].guarantee
        assured = own.left(Resources()).fits(job.worker) if own.covers(job.worker) else 0
        room = max(assured, rest.fits(job.worker))
        return min(ceiling.fits(job.worker), self._suitability.total(job), room) >= job.min_workers

    @cached_property
    def _owed(self) -> dict[str, Resources]:
        """By tenant, as much of its guarantee as its jobs could use."""
        owed: dict[str, Resources] = defaultdict(Resources)
        for job in self._snapshot.jobs:
            guarantee = self._tenants[job.tenant].guarantee
            if guarantee.covers(job.worker):
                count = min(job.most_workers, guarantee.left(owed[job.tenant]).fits(job.worker))
                if count >= job.min_workers:
                    owed[job.tenant] = owed[job.tenant].plus(job.worker, count)
        return owed

    def _ends_before(self, job: Job, big: Job) -> bool:
        if (left_s := self._time_left_s(job, job.min_workers)) is None:
            return False
        if big.id not in self._opens_in_s:
            self._opens_in_s[big.id] = self._wait_s(big)
        return left_s + job.costs.start_s <= self._opens_in_s[big.id]

    def _wait_s(self, big: Job) -> float:
        """How long until the jobs in its way should have ended; 0 if nobody can tell."""
        in_the_way = [j for j in self._snapshot.jobs if j.blocks and not (j.elastic and self._yields(j, big))]
        free, ends = self._capacity, []
        for job in in_the_way:
            free = free.plus(job.worker, -job.min_workers)
            if (left_s := self._time_left_s(job, job.workers)) is not None:
                ends.append((left_s, job))
        wait_s = 0.0
        for left_s, job in sorted(ends, key=lambda end: end[0]):
            if free.fits(big.worker) < big.min_workers:
                free, wait_s = free.plus(job.worker, job.min_workers), left_s
        return wait_s if free.fits(big.worker) >= big.min_workers else 0.0
