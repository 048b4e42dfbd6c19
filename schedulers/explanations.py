"""Why each job has the size it has, in words and numbers, and when it should start."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from shoal.schedulers.allocation.capacity import EligibleNodes
from shoal.schedulers.allocation.devices import Device
from shoal.schedulers.allocation.fair_share import Allocation, Fairness
from shoal.schedulers.allocation.holdings import Holdings
from shoal.schedulers.allocation.sites import sites_without_room
from shoal.schedulers.estimates.work import WorkLeft
from shoal.schedulers.plan import Cause, JobPlan
from shoal.schedulers.resources import ROUNDING, Resources, describe
from shoal.schedulers.snapshot import Job, Snapshot
from shoal.text import counted

NO_ESTIMATE = "Its start cannot be estimated: a job ahead of it has not reported how long it will take."


def describe_time_left(left_s: float | None, work: WorkLeft | None) -> str:
    """A sentence on the time left, if it is known. It is rough, so that it seldom changes."""
    if left_s is None or work is None:
        return ""
    for unit, length_s in (("days", 86400), ("h", 3600), ("min", 60)):
        if left_s >= 2 * length_s:
            return f"About {left_s / length_s:,.0f} {unit} to go, {work.basis}."
    return f"About {max(10, round(left_s, -1)):.0f} s to go, {work.basis}."


class Explainer:
    """Says why a job has no more workers than it has, and who holds the rest."""

    def __init__(
        self,
        snapshot: Snapshot,
        eligible: EligibleNodes,
        allocation: Allocation,
        sizes: Mapping[str, int],
        devices: Mapping[str, Device],
        fairness: Fairness,
        ranks_by_progress: bool,
    ) -> None:
        self._eligible, self._grants, self._sizes = eligible, allocation.grants, sizes
        self._fairness, self._ranks_by_progress = fairness, ranks_by_progress
        self._tenants, self._capacity = snapshot.tenants_by_id, snapshot.capacity
        self._holdings = Holdings(self._tenants)
        self._by_user: Counter[tuple[str, str]] = Counter()
        self._by_priority: dict[str, Counter[int]] = {name: Counter() for name in self._tenants}
        self._guaranteed: Counter[str] = Counter()
        self._held = Resources()
        for job in snapshot.jobs:
            if size := sizes[job.id]:
                self._holdings.add(job, size, devices.get(job.id))
                self._held = self._held.plus(job.worker, size)
                self._by_user[job.tenant, job.user] += size
                self._by_priority[job.tenant][_given_priority(job)] += size
                self._guaranteed[job.tenant] += min(size, self._grants[job.id].guaranteed)
        self._workers = sum(sizes.values())

    def explain(self, job: Job) -> tuple[Cause, str]:
        size, blocks = self._sizes[job.id], self._in_blocks(job)
        if size == job.most_workers:
            return Cause.FULL, f"Has the {counted(size, 'worker')} it asked for{blocks}."
        cause, because = self._why_not_more(job, size)
        if size:
            return cause, f"Has {size} of up to {job.most_workers} workers{blocks}: {because}."
        if job.risky_pools:
            because += f"; it keeps off {', '.join(job.risky_pools)}, where preemptions would cost too much"
        return cause, f"Waiting for {counted(job.min_workers, 'worker')}{blocks}: {because}."

    def _in_blocks(self, job: Job) -> str:
        if job.sites:
            return f", at {counted(len(job.sites), 'site')}"
        if not job.sharded:
            return f", on {job.worker.gpus:g} of a GPU" if job.shares_gpu else ""
        return f", in blocks of {job.stride} on {counted(len(self._eligible.shapes[job.id]), 'node')} each"

    def _why_not_more(self, job: Job, size: int) -> tuple[Cause, str]:
        grant, tenant, used = self._grants[job.id], self._tenants[job.tenant], self._holdings.of_tenant(job)
        needed, total = max(size + job.stride, job.min_workers), self._eligible.total(job)
        if grant.limited_by is Cause.USER_CEILING or self._holdings.allowed_by_user(job) < needed - size:
            return Cause.USER_CEILING, (
                f"{_user(job)} uses {describe(self._holdings.of_user(job))}, "
                f"and tenant {tenant.id} has a ceiling of {describe(tenant.user_ceiling)} for each user"
            )
        if grant.limited_by is Cause.CEILING or self._holdings.allowed_by_tenant(job) < needed - size:
            uses, taken = describe(used), self._holdings.taken(job).gpus
            if taken > used.gpus + ROUNDING:
                uses += f", on {counted(taken, 'device')}"
            return (
                Cause.CEILING,
                f"tenant {tenant.id} uses {uses}, and its ceiling is {describe(tenant.ceiling)}",
            )
        if total < needed and job.sites:
            lacking = sites_without_room(job, self._eligible.nodes[self._eligible.kind[job.id]])
            return Cause.CAPACITY, f"no open node suits it at {', '.join(lacking)}"
        if total < needed:
            room = counted(total // job.stride, "such block" if job.sharded else "worker")
            return Cause.CAPACITY, f"the open nodes that suit it hold only {room}"
        if size < grant.workers:
            unplaced, least = grant.workers - size, "a block" if job.sharded else "a worker"
            return Cause.CAPACITY, f"the room for {unplaced} more is in pieces too small for {least}"
        if grant.limited_by is Cause.RESERVED or not (grant.limited_by or size):
            reserved = f"the room for {total} that suits it"
            return Cause.RESERVED, f"{reserved} goes first to a job that has waited longer"
        if not grant.limited_by:
            return Cause.NO_GAIN, "more would not speed it up enough to pay for the move"

        own = self._by_priority[job.tenant]
        siblings, others = own.total() - size, self._workers - own.total()
        given = _given_priority(job)
        if higher := sum(count for priority, count in own.items() if priority > given):
            held = counted(higher, "worker")
            return Cause.PRIORITY, f"its tenant's jobs of a priority above {given} hold {held}"
        if job.gives_way and siblings:
            return (
                Cause.PRIORITY,
                "its search counts as one job, and lets its tenant's other jobs have their turn",
            )
        if others > siblings and self._fairness is not Fairness.ONE_QUEUE:
            if owed := self._guaranteed.total() - self._guaranteed[job.tenant]:
                return Cause.GUARANTEE, f"other tenants hold {counted(others, 'worker')}, {owed} by guarantee"
            share = self._holdings.taken(job).dominant_share(self._capacity)
            return Cause.FAIR_SHARE, (
                f"other tenants hold {counted(others, 'worker')} as their share, and tenant {tenant.id} "
                f"has {share:.0%} of the cluster at weight {tenant.weight:g}"
            )
        of_user = self._by_user[job.tenant, job.user]
        # A job that waits while its user holds nothing lacks only room: shares stop no running job.
        if 0 < of_user < own.total() and self._fairness is not Fairness.ONE_QUEUE:
            return Cause.USER_SHARE, (
                f"{_user(job)} holds {counted(of_user, 'worker')}, "
                f"and the other users of tenant {tenant.id} hold {own.total() - of_user}"
            )
        if size and siblings and self._ranks_by_progress:
            held = counted(siblings, "worker")
            return Cause.PROGRESS, f"its tenant's other jobs gain more from the {held} they hold"
        if job.shares_gpu:
            return (
                Cause.CAPACITY,
                f"neither a free GPU nor one that tenant {tenant.id} shares has room for it",
            )
        # Other jobs' workers may be of any size, so their number cannot be set against this job's room.
        taken_up = Resources(*(round(amount, 6) for amount in self._held.plus(job.worker, -size)))
        return Cause.CAPACITY, (
            f"the nodes that suit it have room for {total} of its workers, "
            f"but other jobs hold {describe(taken_up)}"
        )


def _user(job: Job) -> str:
    return f"user {job.user}" if job.user else "its user"


def _given_priority(job: Job) -> int:
    """The priority in the job's spec, which is the only one that its owner knows of."""
    return job.priority + job.gives_way


def estimate_starts(
    snapshot: Snapshot,
    plans: Mapping[str, JobPlan],
    time_left_s: Callable[[Job, int], float | None],
    rank: Callable[[Job], tuple[float, ...]],
) -> Iterator[tuple[Job, float, float | None]]:
    """Yields each waiting job with its likely start and finish, for as long as the jobs ahead have one.

    Jobs start in order as others end. Room is counted in totals, so this is rough where nodes differ.
    """
    free = capacity = snapshot.capacity
    ending: list[tuple[float, Resources, int]] = []
    for job in snapshot.jobs:
        if plans[job.id].workers:  # Workers beyond a minimum count as free, since waiting jobs come first.
            free = free.plus(job.worker, -job.min_workers)
            if (finish_s := plans[job.id].finishes_at_s) is not None:
                heapq.heappush(ending, (finish_s, job.worker, job.min_workers))

    waiting = [
        j for j in snapshot.jobs if not plans[j.id].workers and capacity.fits(j.worker) >= j.min_workers
    ]
    start_s = None
    for job in sorted(waiting, key=rank):
        while start_s is None or free.fits(job.worker) < job.min_workers:
            if not ending:
                return
            start_s, worker, count = heapq.heappop(ending)
            free = free.plus(worker, count)
        free, left_s = free.plus(job.worker, -job.min_workers), time_left_s(job, job.min_workers)
        finish_s = None if left_s is None else start_s + job.costs.start_s + left_s
        if finish_s is not None:
            heapq.heappush(ending, (finish_s, job.worker, job.min_workers))
        yield job, start_s, finish_s
