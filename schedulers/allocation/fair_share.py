"""Tenants first: whose turn it is, and how far it may go.

A policy only bids, job by job, for the next workers. This module takes the tenants in turn, and gives each
its best bid: first within guarantees, then by weighted dominant share. Bids are never compared across
tenants, so nothing that a job reports can cost another tenant its share.
"""

import heapq
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import NamedTuple

from shoal.schedulers.allocation.capacity import Room, Suitability
from shoal.schedulers.plan import Cause
from shoal.schedulers.resources import Resources
from shoal.schedulers.snapshot import Job, Snapshot, Tenant

USAGE_HALF_LIFE_S = 24 * 3600.0


def decayed_usage(
    usage: float, share: float, elapsed_s: float, half_life_s: float = USAGE_HALF_LIFE_S
) -> float:
    """A tenant's `usage` after it has held this dominant share of the cluster for a while longer."""
    remembered: float = 0.5 ** (max(elapsed_s, 0.0) / half_life_s)
    return usage * remembered + share * (1 - remembered)


class Sharing(Enum):
    """How much a policy knows of tenants. Ceilings always hold."""

    ONE_QUEUE = auto()
    DOMINANT_SHARE = auto()
    GUARANTEES = auto()  # Guarantees, then dominant shares with past usage counted against them.


class Stage(IntEnum):
    """Beyond guarantees, all tenants finish one stage before the next, so jobs shrink before any stops."""

    KEEP = auto()  # A running job's minimum.
    RESERVED = auto()  # The minimum of a job that has waited too long.
    BACKFILL = auto()  # The minimum of a job that runs in the room kept for such a one.
    START = auto()
    GROW = auto()
    SPARE = auto()  # Workers that nobody gains from.


class Bid(NamedTuple):
    """A job's wish to have `workers` in all. Within a tenant and a stage, the lowest rank is served first."""

    stage: Stage
    rank: tuple[float, ...]
    workers: int
    insists: bool = False  # If it overflows the guarantee, its tenant's later bids may not go ahead of it.
    blocks_queue: bool = False  # If there is no room for it, no later job starts.
    needs_guarantee: bool = False  # It lapses unless the guarantee covers it.


Bidder = Callable[[Job, int, int], Bid | None]
"""Given a job, the workers it has won and the most it can get, its next bid between the two, if any."""


@dataclass
class Award:
    """What a job won."""

    workers: int = 0
    guaranteed: int = 0
    turn: int = 0  # When it first won anything.
    limit: Cause | None = None  # What cut its bids short; None if it stopped bidding.


@dataclass
class Shares:
    """The outcome, by job id."""

    awards: dict[str, Award]
    room: Room


def share_out(snapshot: Snapshot, suitability: Suitability, bidder: Bidder, sharing: Sharing) -> Shares:
    """Decides how many workers each job gets."""
    overruled: set[str] = set()
    while True:
        auction = _Auction(snapshot, suitability, bidder, sharing)
        deferred = auction.within_guarantees(overruled) if sharing is Sharing.GUARANTEES else {}
        auction.beyond_guarantees()
        # A tenant that set its guarantee aside for a job which then found no room gets it back.
        in_vain = {tenant for tenant, job in deferred.items() if not auction.awards[job.id].workers}
        if not in_vain:
            return Shares(auction.awards, auction.room)
        overruled |= in_vain


@dataclass
class _Queue:
    """The bids of one tenant, or of all where the policy knows no tenants."""

    bids: list[tuple[Stage, tuple[float, ...], int, Bid]] = field(default_factory=list)
    blocked: bool = False


class _Auction:
    def __init__(
        self, snapshot: Snapshot, suitability: Suitability, bidder: Bidder, sharing: Sharing
    ) -> None:
        self.awards = {job.id: Award() for job in snapshot.jobs}
        self.room = Room(snapshot, suitability)
        self._jobs, self._capacity = snapshot.jobs, snapshot.capacity
        self._suitability, self._bidder, self._sharing = suitability, bidder, sharing
        self._tenants = snapshot.tenants_by_id
        self._used = dict.fromkeys(self._tenants, Resources())
        self._held = [job.workers for job in snapshot.jobs]
        self._turns = 0

    def within_guarantees(self, overruled: set[str]) -> dict[str, Job]:
        """Serves what guarantees cover. Returns, by tenant, the job that made it stop early."""
        covered = [i for i, j in enumerate(self._jobs) if self._tenants[j.tenant].guarantee.covers(j.worker)]
        return self._serve(covered, guaranteed=True, overruled=overruled)

    def beyond_guarantees(self) -> None:
        self._serve(list(range(len(self._jobs))), guaranteed=False, overruled=set())

    def _serve(self, indices: list[int], guaranteed: bool, overruled: set[str]) -> dict[str, Job]:
        queues: dict[str, _Queue] = {}
        for index in indices:
            job = self._jobs[index]
            name = "" if self._sharing is Sharing.ONE_QUEUE else job.tenant
            self._ask(queues.setdefault(name, _Queue()), index, job.most_workers)
        turns = [(self._standing(queue), name) for name, queue in queues.items() if queue.bids]
        heapq.heapify(turns)

        deferred: dict[str, Job] = {}
        while turns:
            _, name = heapq.heappop(turns)
            queue = queues[name]
            _, _, index, bid = queue.bids[0]
            job = self._jobs[index]
            award = self.awards[job.id]
            wanted = bid.workers - award.workers
            allowed, limit = self._allowance(job, wanted, guaranteed)
            if limit is Cause.GUARANTEE and bid.insists and name not in overruled:
                deferred[name] = job
                continue
            if (bid.needs_guarantee and not guaranteed) or (queue.blocked and not award.workers):
                allowed, limit = 0, Cause.RESERVED

            if limit:
                heapq.heappop(queue.bids)
                award.limit = None if guaranteed else limit
                if bid.blocks_queue and limit is Cause.CAPACITY:
                    queue.blocked |= self._suitability.total(job) >= job.min_workers
                self._ask(queue, index, award.workers + allowed)
            else:
                # Among rivals a bid is filled a worker at a time, so that no tenant gets ahead of its share.
                self._grant(job, max(1, job.min_workers - award.workers) if turns else wanted, guaranteed)
                if award.workers == bid.workers:
                    heapq.heappop(queue.bids)
                    self._ask(queue, index, job.most_workers)
            if queue.bids:
                heapq.heappush(turns, (self._standing(queue) if turns else (0, 0.0), name))
        return deferred

    def _ask(self, queue: _Queue, index: int, most: int) -> None:
        job = self._jobs[index]
        has = self.awards[job.id].workers
        if most > has and most >= job.min_workers and (bid := self._bidder(job, has, most)):
            heapq.heappush(queue.bids, (bid.stage, bid.rank, index, bid))

    def _allowance(self, job: Job, wanted: int, guaranteed: bool) -> tuple[int, Cause | None]:
        """How many of the workers wanted the job can have, and what stands in the way of the rest."""
        tenant, used = self._tenants[job.tenant], self._used[job.tenant]
        allowed, limit = wanted, None
        if guaranteed and (count := tenant.guarantee.left(used).fits(job.worker)) < allowed:
            allowed, limit = count, Cause.GUARANTEE
        if (count := tenant.ceiling.left(used).fits(job.worker)) < allowed:
            allowed, limit = count, Cause.CEILING
        if (count := self.room.available(job, allowed)) < allowed:
            allowed, limit = count, Cause.CAPACITY
        return allowed, limit

    def _grant(self, job: Job, count: int, guaranteed: bool) -> None:
        award = self.awards[job.id]
        if not award.workers:
            award.turn = self._turns = self._turns + 1
        award.workers += count
        award.guaranteed += count * guaranteed
        self.room.claim(job, count)
        self._used[job.tenant] = self._used[job.tenant].plus(job.worker, count)

    def _standing(self, queue: _Queue) -> tuple[int, float]:
        """The stage of the tenant's best bid, and its weighted share with one more worker."""
        stage, _, index, _ = queue.bids[0]
        job = self._jobs[index]
        tenant: Tenant = self._tenants[job.tenant]
        # A worker already running counts half, or an odd one would change hands at every drift in usage.
        next_worker = 0.5 if self.awards[job.id].workers < self._held[index] else 1.0
        share = self._used[job.tenant].plus(job.worker, next_worker).dominant_share(self._capacity)
        past = tenant.usage if self._sharing is Sharing.GUARANTEES else 0.0
        return stage, share * (1 + past) / tenant.weight
