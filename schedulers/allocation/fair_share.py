"""Divides the cluster among tenants: first within their guarantees, then by weighted dominant share.

A policy only makes requests, job by job, for the next workers. This module takes the tenants in turn, and
serves each one's most urgent request. Ranks are compared only within a tenant, so nothing that a job reports
can cost another tenant its share. A tenant's users take turns in the same way; see `SharedQueue`.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from typing import NamedTuple

from shoal.schedulers.allocation.capacity import EligibleNodes, NodeClaims
from shoal.schedulers.allocation.devices import Device
from shoal.schedulers.allocation.holdings import Holdings
from shoal.schedulers.allocation.queues import Queue, SharedQueue
from shoal.schedulers.plan import Cause
from shoal.schedulers.resources import Resources
from shoal.schedulers.snapshot import Job, Snapshot

USAGE_HALF_LIFE_S = 24 * 3600.0


def decayed_usage(
    usage: float, share: float, elapsed_s: float, half_life_s: float = USAGE_HALF_LIFE_S
) -> float:
    """A tenant's usage u after it has held a share s for a time t: u·d + s·(1 − d), d = ½^(t / half-life)."""
    remembered: float = 0.5 ** (max(elapsed_s, 0.0) / half_life_s)
    return usage * remembered + share * (1 - remembered)


class Fairness(Enum):
    """Which of the tenants' terms a policy respects. Ceilings always hold, those of users too."""

    ONE_QUEUE = auto()  # No others: all jobs queue together, whoever their user is.
    DOMINANT_SHARE = auto()  # Weights.
    GUARANTEES = auto()  # Guarantees, then weights, with past usage counted against a tenant.


class Tier(IntEnum):
    """Beyond guarantees, all tenants finish one tier before the next, so jobs shrink before any stops."""

    KEEP = auto()  # A running job's minimum.
    RESERVED = auto()  # The minimum of a job that has waited too long.
    BACKFILL = auto()  # The minimum of a job that runs in the room reserved for such a job.
    START = auto()  # A waiting job's minimum.
    GROW = auto()  # Workers that speed a job up.
    SPARE = auto()  # Workers that no job gains from.


class SizeRequest(NamedTuple):
    """A job asks to have `workers` in all. Of a user's requests in a tier, the lowest rank goes first."""

    tier: Tier
    rank: tuple[float, ...]
    workers: int
    holds_up_guarantee: bool = False  # If the guarantee is too small for it, later requests may not use it.
    holds_up_queue: bool = False  # If there is no room for it, no later job starts.
    guarantee_only: bool = False  # It is dropped unless the guarantee covers it.
    yields_to: tuple[str, ...] = ()  # The waiting jobs for whose sake a running job's minimum is not `KEEP`.


NextRequest = Callable[[Job, int, int], SizeRequest | None]
"""Given a job, the workers granted to it so far and the most it can get: its next request, if any."""


@dataclass
class SizeGrant:
    """The workers that one job is given."""

    workers: int = 0
    guaranteed: int = 0  # How many of them came from its tenant's guarantee.
    turn: int = 0  # Its place in the order in which jobs got their first workers.
    limited_by: Cause | None = None  # Why a request was refused; None if the job asked for no more.


@dataclass
class Allocation:
    """Each job's grant by its id, and the claims on nodes which prove that the grants fit together."""

    grants: dict[str, SizeGrant]
    claims: NodeClaims


def allocate(snapshot: Snapshot, eligible: EligibleNodes, ask: NextRequest, fairness: Fairness) -> Allocation:
    """Decides how many workers each job gets."""
    never_held_up: set[str] = set()
    never_yield: set[str] = set()

    def ask_again(job: Job, granted: int, at_most: int) -> SizeRequest | None:
        request = ask(job, granted, at_most)
        if request and request.yields_to and job.id in never_yield:
            return request._replace(tier=Tier.KEEP, yields_to=())
        return request

    while True:
        allocator = _Allocator(snapshot, eligible, ask_again if never_yield else ask, fairness)
        holding_up = allocator.serve_guarantees(never_held_up) if fairness is Fairness.GUARANTEES else {}
        allocator.serve_the_rest()
        # A tenant whose guarantee was held up by a job that then found no room must get it after all.
        in_vain = {tenant for tenant, job in holding_up.items() if not allocator.grants[job.id].workers}
        # Nor may a job be stopped for one that found no room, or it would swap with a third job for ever.
        stopped = allocator.stopped_in_vain()
        if not (in_vain or stopped):
            return Allocation(allocator.grants, allocator.claims)
        never_held_up |= in_vain
        never_yield |= stopped


class _Allocator:
    """One pass over the requests, starting from an empty cluster."""

    def __init__(
        self, snapshot: Snapshot, eligible: EligibleNodes, ask: NextRequest, fairness: Fairness
    ) -> None:
        self.grants = {job.id: SizeGrant() for job in snapshot.jobs}
        self.claims = NodeClaims(snapshot, eligible)
        self._jobs, self._capacity, self._tenants = snapshot.jobs, snapshot.capacity, snapshot.tenants_by_id
        self._eligible, self._ask, self._fairness = eligible, ask, fairness
        self._holdings = Holdings(self._tenants)
        self._held = [job.workers for job in snapshot.jobs]
        self._beyond_guarantee: set[str] = set()  # Tenants that share more GPUs than they are guaranteed.
        self._turns = 0
        self._yielding: dict[str, SizeRequest] = {}

    def serve_guarantees(self, never_held_up: set[str]) -> dict[str, Job]:
        """Serves what guarantees cover. Returns, by tenant, the job that held its guarantee up."""
        covered = [i for i, j in enumerate(self._jobs) if self._tenants[j.tenant].guarantee.covers(j.worker)]
        return self._serve(covered, guaranteed=True, never_held_up=never_held_up)

    def serve_the_rest(self) -> None:
        self._serve(range(len(self._jobs)), guaranteed=False, never_held_up=set())

    def stopped_in_vain(self) -> set[str]:
        """The running jobs that got no workers, although no job that they yield to got any."""
        stopped = {
            job
            for job, request in self._yielding.items()
            if not any(self.grants[one].workers for one in (job, *request.yields_to))
        }
        # Jobs that queue again are spared together, or each pass would only stop the next of them.
        absent = {self._yielding[job].yields_to for job in stopped}
        return stopped | {
            job for job, one in self._yielding.items() if one.tier is Tier.START and one.yields_to in absent
        }

    def _serve(self, indices: Iterable[int], guaranteed: bool, never_held_up: set[str]) -> dict[str, Job]:
        queues = self._queues(indices)
        turns = [(self._turn_key(queue), name) for name, queue in queues.items() if queue.requests]
        heapq.heapify(turns)

        holding_up: dict[str, Job] = {}
        while turns:
            _, name = heapq.heappop(turns)
            queue = queues[name]
            _, _, index, request = queue.requests[0]
            job = self._jobs[index]
            grant = self.grants[job.id]
            wanted = request.workers - grant.workers
            if job.shares_gpu:
                device, obstacle = self._device_for(job, guaranteed)
                allowed = 0 if obstacle else 1
            else:
                device, (allowed, obstacle) = None, self._allowed(job, wanted, guaranteed)
            if obstacle is Cause.GUARANTEE and request.holds_up_guarantee and name not in never_held_up:
                holding_up[name] = job
                continue
            if (request.guarantee_only and not guaranteed) or (queue.held_up and not grant.workers):
                allowed, obstacle = 0, Cause.RESERVED

            if obstacle:
                queue.pop()
                grant.limited_by = None if guaranteed else obstacle
                if request.holds_up_queue and obstacle is Cause.CAPACITY:
                    queue.held_up |= self._eligible.total(job) >= job.min_workers
                self._enqueue(queue, index, grant.workers + allowed)
            else:
                # While others wait, workers go out one by one, so that nobody gets ahead of their share.
                least = max(job.stride, job.min_workers - grant.workers)
                self._give(job, least if turns or queue.shared else wanted, guaranteed, device)
                if grant.workers == request.workers:
                    queue.pop()
                    self._enqueue(queue, index, job.most_workers)
            queue.next_turn()
            if queue.requests:
                heapq.heappush(turns, (self._turn_key(queue) if turns else (0, 0.0), name))
        return holding_up

    def _queues(self, indices: Iterable[int]) -> dict[str, Queue[SizeRequest]]:
        """The first requests of these jobs, in a queue for each tenant, or in one under `ONE_QUEUE`."""
        one_queue = self._fairness is Fairness.ONE_QUEUE
        by_name: dict[str, list[int]] = defaultdict(list)
        for index in indices:
            by_name["" if one_queue else self._jobs[index].tenant].append(index)
        queues: dict[str, Queue[SizeRequest]] = {}
        for name, own in by_name.items():
            shared = not one_queue and len({self._jobs[index].user for index in own}) > 1
            queues[name] = (
                SharedQueue(self._jobs, self._user_share, self._lacks_minimum) if shared else Queue()
            )
            for index in own:
                self._enqueue(queues[name], index, self._jobs[index].most_workers)
            queues[name].next_turn()
        return queues

    def _enqueue(self, queue: Queue[SizeRequest], index: int, at_most: int) -> None:
        job = self._jobs[index]
        granted = self.grants[job.id].workers
        if at_most > granted and at_most >= job.min_workers and (request := self._ask(job, granted, at_most)):
            if request.yields_to:
                self._yielding[job.id] = request
            if job.sharded:  # A request for a part of a block is one for the whole.
                request = request._replace(workers=job.usable(request.workers + job.stride - 1))
            queue.push((request.tier, request.rank, index, request))

    def _allowed(self, job: Job, wanted: int, guaranteed: bool) -> tuple[int, Cause | None]:
        """How many of the workers wanted the job can have, and what stands in the way of the rest."""
        tenant, used = self._tenants[job.tenant], self._holdings.taken(job)
        allowed, obstacle = wanted, None
        if guaranteed and (count := tenant.guarantee.left(used).fits(job.worker)) < allowed:
            allowed, obstacle = job.usable(count), Cause.GUARANTEE
        if (count := self._holdings.allowed_by_tenant(job)) < allowed:
            allowed, obstacle = job.usable(count), Cause.CEILING
        if (count := self._holdings.allowed_by_user(job)) < allowed:
            allowed, obstacle = job.usable(count), Cause.USER_CEILING
        if (count := self.claims.available(job, allowed)) < allowed:
            allowed, obstacle = count, Cause.CAPACITY
        return allowed, obstacle

    def _device_for(self, job: Job, guaranteed: bool) -> tuple[Device | None, Cause | None]:
        """`_allowed`, for a job that shares a GPU: where it can go, or else what stands in the way."""
        may_take_gpu = self._holdings.devices_left(job) >= 1
        device = self.claims.next_device(job, may_take_gpu)
        if guaranteed:
            left = self._tenants[job.tenant].guarantee.left(self._holdings.taken(job))
            if not left.fits(self.claims.devices.cost(job, device)):
                if job.blocks:
                    self._beyond_guarantee.add(job.tenant)
                return None, Cause.GUARANTEE
            # A waiting job must not pass a running one by fitting beside others, or the two would swap.
            if job.tenant in self._beyond_guarantee and not job.blocks:
                return None, Cause.GUARANTEE
        if not self._holdings.allowed_by_tenant(job) or not (device or may_take_gpu):
            return None, Cause.CEILING
        if not self._holdings.allowed_by_user(job):
            return None, Cause.USER_CEILING
        return device, None if device else Cause.CAPACITY

    def _give(self, job: Job, count: int, guaranteed: bool, device: Device | None) -> None:
        grant = self.grants[job.id]
        if not grant.workers:
            grant.turn = self._turns = self._turns + 1
        grant.workers += count
        grant.guaranteed += count * guaranteed
        if device:
            self.claims.claim_device(job, device)
        else:
            self.claims.claim(job, count)
        self._holdings.add(job, count, device)

    def _turn_key(self, queue: Queue[SizeRequest]) -> tuple[int, float]:
        """Tenants go by tier, then by least share·(1 + usage) / weight, the next worker in the share."""
        tier, _, index, _ = queue.requests[0]
        job = self._jobs[index]
        tenant = self._tenants[job.tenant]
        share = self._share_with_next_worker(self._holdings.taken(job), index)
        usage = tenant.usage if self._fairness is Fairness.GUARANTEES else 0.0
        return tier, share * (1 + usage) / tenant.weight

    def _user_share(self, index: int) -> float:
        """Users go by least share·(1 + usage), so they alternate even where only one job fits at a time."""
        job = self._jobs[index]
        usage = self._tenants[job.tenant].user_usage.get(job.user, 0.0)
        return self._share_with_next_worker(self._holdings.of_user(job), index) * (1 + usage)

    def _share_with_next_worker(self, used: Resources, index: int) -> float:
        job = self._jobs[index]
        # A worker already running counts half, or an odd one would change hands at every drift in usage.
        next_worker = 0.5 if self.grants[job.id].workers < self._held[index] else 1.0
        return used.plus(job.worker, next_worker).dominant_share(self._capacity)

    def _lacks_minimum(self, index: int) -> bool:
        return bool(self._held[index]) and not self.grants[self._jobs[index].id].workers
