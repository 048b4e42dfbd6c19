"""How the `shoal` policy keeps a large job from starving: reservations, and backfill of the reserved room.

A tenant's first waiting job is overdue once it has waited RESERVE_AFTER_S. The younger jobs that would pass
it then yield to it. Elastic and resumable ones still run in the reserved room, since they can stop the moment
that it fits. The others would lose their work, so they can only be held back, which leaves GPUs idle. That is
done much later (see `_holds_back`), and even then one starts if it will end before the room is needed.
"""

import math
from functools import cached_property

from shoal.schedulers.allocation.capacity import EligibleNodes
from shoal.schedulers.allocation.fair_share import SizeRequest, Tier
from shoal.schedulers.policies.heads import Heads
from shoal.schedulers.policies.queue_order import QueueOrder, queued_at_s
from shoal.schedulers.policies.yielding import Yielding
from shoal.schedulers.snapshot import Job, Snapshot

RESERVE_AFTER_S = 600.0
PATIENCE = 4  # How many times as long as the jobs that it holds back an overdue job must have waited.


class Reservations:
    """Makes each job's request for its minimum."""

    def __init__(self, snapshot: Snapshot, eligible: EligibleNodes, order: QueueOrder) -> None:
        self._snapshot, self._eligible, self._order = snapshot, eligible, order
        self._running = [job for job in snapshot.jobs if job.blocks]
        self._waiting = [job for job in snapshot.jobs if not job.blocks]
        self._heads = Heads(snapshot, eligible)
        self._yielding = Yielding(snapshot, eligible, order, self._heads.all)
        self._overdue = [job for job in self._heads.all if self._waited_s(job) >= RESERVE_AFTER_S]
        self._holding_back = [large for large in self._overdue if self._holds_back(large)]
        self._requests: dict[str, SizeRequest | None] = {}  # Each pass over the jobs asks again.
        self._waits_s: dict[str, float] = {}  # Caches `_expected_wait_s`.
        self._above: dict[tuple[str, int], tuple[str, ...]] = {}  # Caches `_waiting_above`.

    def request_minimum(self, job: Job) -> SizeRequest | None:
        if job.id not in self._requests:
            self._requests[job.id] = self._request(job)
        return self._requests[job.id]

    def _request(self, job: Job) -> SizeRequest | None:
        head, rank = self._heads.of_tenant.get(job.tenant), self._order.rank(job)
        if job.blocks:
            tier, yields_to = self._standing(job, head)
            return SizeRequest(tier, rank, job.min_workers, holds_up_guarantee=True, yields_to=yields_to)

        blocking = [
            large
            for large in (() if job.can_stop else self._holding_back)
            if self._yielding.yields(job, large) and not self._ends_in_time(job, large)
        ]
        if any(large.tenant == job.tenant for large in blocking):
            return None  # Its own tenant's job is waiting for the room, the guarantee included.
        reserved = job.id in self._reserved
        outranks = job is head and job.priority > self._lowest_priorities.get(job.tenant, math.inf)
        return SizeRequest(
            Tier.RESERVED if reserved else Tier.START,
            rank,
            job.min_workers,
            holds_up_guarantee=reserved or outranks,
            guarantee_only=bool(blocking),
        )

    def _standing(self, job: Job, head: Job | None) -> tuple[Tier, tuple[str, ...]]:
        """The tier of a running job's minimum, and the jobs of which one must start if it is to stop."""
        if self._order.has_had_its_turn(job):
            # In a later tier than its tenant's reserved job, it would be stopped for a lower priority.
            own = (large for large in self._overdue if large.tenant == job.tenant)
            outranks = any(job.priority > large.priority and large.id in self._reserved for large in own)
            return Tier.RESERVED if outranks else Tier.START, ()
        overdue = tuple(large.id for large in self._overdue if self._yielding.stops(job, large))
        if head and head.priority > job.priority:
            return Tier.START, overdue + self._waiting_above(job)
        return Tier.BACKFILL if overdue else Tier.KEEP, overdue

    def _waiting_above(self, job: Job) -> tuple[str, ...]:
        """Its tenant's waiting jobs of a higher priority."""
        if (key := (job.tenant, job.priority)) not in self._above:
            own = (other for other in self._waiting if other.tenant == job.tenant)
            self._above[key] = tuple(other.id for other in own if other.priority > job.priority)
        return self._above[key]

    @cached_property
    def _reserved(self) -> set[str]:
        return {large.id for large in self._overdue if self._is_reserved(large)}

    def _is_reserved(self, large: Job) -> bool:
        """Whether some other job must make way for the overdue one."""
        return any(job is large for job in self._holding_back) or any(
            job.can_stop and self._yielding.yields(job, large) for job in self._snapshot.jobs
        )

    def _holds_back(self, large: Job) -> bool:
        """Whether the overdue job keeps out the jobs that could not stop for it.

        It must have waited PATIENCE times as long as any of them has. Or PATIENCE times as long as any such
        job has been running, which bounds its wait at PATIENCE + 1 times the length of the longest.
        """
        passing = (job for job in self._waiting if not job.can_stop and self._yielding.would_pass(job, large))
        if (longest_s := max(map(self._waited_s, passing), default=None)) is None:
            return False
        in_the_way = (job for job in self._running if not job.can_stop and self._eligible.compete(job, large))
        now_s = self._snapshot.now_s
        oldest_s = max((now_s - job.blocks[0].started_at_s for job in in_the_way), default=0.0)
        return self._waited_s(large) >= RESERVE_AFTER_S + PATIENCE * min(longest_s, oldest_s)

    @cached_property
    def _lowest_priorities(self) -> dict[str, float]:
        return {job.tenant: job.priority for job in sorted(self._running, key=lambda job: -job.priority)}

    def _waited_s(self, job: Job) -> float:
        return self._snapshot.now_s - queued_at_s(job)

    def _ends_in_time(self, job: Job, large: Job) -> bool:
        if (left_s := self._order.left_s(job)) is None:
            return False
        if large.id not in self._waits_s:
            self._waits_s[large.id] = self._expected_wait_s(large)
        return left_s + job.costs.start_s <= self._waits_s[large.id]

    def _expected_wait_s(self, large: Job) -> float:
        """How long until enough jobs have ended for the overdue one to fit; 0 if that is unknown."""
        free, ends = self._snapshot.capacity, []
        for job in self._running:
            if not (self._order.has_had_its_turn(job) or self._yielding.stops(job, large)):
                free = free.plus(job.worker, -job.min_workers)
                if (left_s := self._order.left_s(job)) is not None:
                    ends.append((left_s, job))
        wait_s = 0.0
        for left_s, job in sorted(ends, key=lambda end: end[0]):
            if free.fits(large.worker) < large.min_workers:
                free, wait_s = free.plus(job.worker, job.min_workers), left_s
        return wait_s if free.fits(large.worker) >= large.min_workers else 0.0
