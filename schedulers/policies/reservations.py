"""The order in which the `shoal` policy hands out minimum sizes: priorities, reservations and backfill.

A tenant's first waiting job is overdue once now − submitted ≥ RESERVE_AFTER_S. Smaller, younger jobs then
yield to it, a job's size being its minimum times one worker's share of the cluster. Elastic ones still run in
the reserved room, since they can stop through a checkpoint the moment the overdue job fits. Rigid ones would
lose their work, so they start only if start-up + time left ≤ the overdue job's expected wait.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property

from shoal.schedulers.allocation.capacity import EligibleNodes
from shoal.schedulers.allocation.fair_share import SizeRequest, Tier
from shoal.schedulers.resources import Resources
from shoal.schedulers.snapshot import Job, Snapshot

RESERVE_AFTER_S = 600.0


class Reservations:
    """Makes each job's request for its minimum. `time_left_s` gives a job's time left at a size, or None."""

    def __init__(
        self, snapshot: Snapshot, eligible: EligibleNodes, time_left_s: Callable[[Job, int], float | None]
    ) -> None:
        self._snapshot, self._eligible, self._time_left_s = snapshot, eligible, time_left_s
        self._tenants, self._capacity = snapshot.tenants_by_id, snapshot.capacity
        self._heads: dict[str, Job] = {}  # Each tenant's first waiting job, of those that could ever start.
        waiting = [job for job in snapshot.jobs if not job.blocks]
        for job in sorted(waiting, key=lambda job: (-job.priority, job.submitted_at_s)):
            if job.tenant not in self._heads and self._could_ever_start(job):
                self._heads[job.tenant] = job
        overdue = [j for j in self._heads.values() if snapshot.now_s - j.submitted_at_s >= RESERVE_AFTER_S]
        self._overdue = sorted(overdue, key=lambda job: job.submitted_at_s)
        self._sizes = {job.id: self._size(job) for job in overdue}
        self._waits_s: dict[str, float] = {}  # Caches `_expected_wait_s`.

    def request_minimum(self, job: Job) -> SizeRequest | None:
        head = self._heads.get(job.tenant)
        rank = (-job.priority, not job.blocks, job.submitted_at_s)
        ahead = [large for large in self._overdue if self._yields(job, large)]
        if job.blocks:
            if head and head.priority > job.priority:  # The job queues again, behind the higher priority.
                return SizeRequest(Tier.START, rank, job.min_workers, holds_up_guarantee=True)
            yields_to = tuple(large.id for large in ahead if job.elastic)
            tier = Tier.BACKFILL if yields_to else Tier.KEEP
            return SizeRequest(tier, rank, job.min_workers, holds_up_guarantee=True, yields_to=yields_to)

        blocking = [] if job.elastic else [large for large in ahead if not self._ends_in_time(job, large)]
        if any(large is head for large in blocking):
            return None  # Its own tenant's job is waiting for the room, the guarantee included.
        reserved = job is head and job.id in self._reserved
        outranks = job is head and job.priority > self._lowest_priorities.get(job.tenant, math.inf)
        tier = Tier.RESERVED if reserved else Tier.START
        return SizeRequest(
            tier,
            rank,
            job.min_workers,
            holds_up_guarantee=reserved or outranks,
            guarantee_only=bool(blocking),
        )

    @cached_property
    def _reserved(self) -> set[str]:
        """The overdue jobs that some other job must make way for."""
        jobs = self._snapshot.jobs
        return {large.id for large in self._overdue if any(self._yields(job, large) for job in jobs)}

    @cached_property
    def _lowest_priorities(self) -> dict[str, float]:
        running = sorted((job for job in self._snapshot.jobs if job.blocks), key=lambda job: -job.priority)
        return {job.tenant: job.priority for job in running}

    def _size(self, job: Job) -> float:
        return job.min_workers * job.worker.dominant_share(self._capacity)

    def _yields(self, job: Job, large: Job) -> bool:
        """Whether the job must make way for an overdue one that it would pass only by being smaller."""
        if job.submitted_at_s <= large.submitted_at_s or self._size(job) >= self._sizes[large.id]:
            return False
        if not self._eligible.compete(job, large):
            return False
        if job.tenant == large.tenant:
            return job.priority <= large.priority
        # A tenant with a long queue of large jobs must not turn reservations into more than its share. So its
        # usage must be no higher than that of the job's tenant, by weight, or under half the reserved size.
        ours, theirs = self._tenants[job.tenant], self._tenants[large.tenant]
        used_no_more = theirs.usage / theirs.weight <= ours.usage / ours.weight
        return used_no_more or theirs.usage < self._sizes[large.id] / 2

    def _could_ever_start(self, job: Job) -> bool:
        """Whether the job fits within its ceiling, the nodes, and what others' guarantees leave over."""
        rest = self._capacity
        for tenant, owed in self._owed.items():
            if tenant != job.tenant:
                rest = rest.plus(owed, -1)
        ceiling = self._tenants[job.tenant].ceiling.left(Resources())
        own = self._tenants[job.tenant].guarantee
        assured = own.left(Resources()).fits(job.worker) if own.covers(job.worker) else 0
        room = max(assured, rest.fits(job.worker))
        return min(ceiling.fits(job.worker), self._eligible.total(job), room) >= job.min_workers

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

    def _ends_in_time(self, job: Job, large: Job) -> bool:
        if (left_s := self._time_left_s(job, job.min_workers)) is None:
            return False
        if large.id not in self._waits_s:
            self._waits_s[large.id] = self._expected_wait_s(large)
        return left_s + job.costs.start_s <= self._waits_s[large.id]

    def _expected_wait_s(self, large: Job) -> float:
        """How long until enough jobs have ended for the overdue one to fit; 0 if that is unknown."""
        running = (job for job in self._snapshot.jobs if job.blocks)
        in_the_way = [job for job in running if not (job.elastic and self._yields(job, large))]
        free, ends = self._capacity, []
        for job in in_the_way:
            free = free.plus(job.worker, -job.min_workers)
            if (left_s := self._time_left_s(job, job.workers)) is not None:
                ends.append((left_s, job))
        wait_s = 0.0
        for left_s, job in sorted(ends, key=lambda end: end[0]):
            if free.fits(large.worker) < large.min_workers:
                free, wait_s = free.plus(job.worker, job.min_workers), left_s
        return wait_s if free.fits(large.worker) >= large.min_workers else 0.0
