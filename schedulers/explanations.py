"""Why each job has the size it has, in words and numbers, and when it should start."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from shoal.schedulers.allocation.capacity import Suitability
from shoal.schedulers.allocation.fair_share import Award, Sharing
from shoal.schedulers.plan import Cause, JobPlan
from shoal.schedulers.resources import Resources, describe
from shoal.schedulers.snapshot import Job, Snapshot
from shoal.text import counted


def duration(seconds: float) -> str:
    """A rough time, so that the wording holds still between decisions."""
    for unit, length_s in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length_s:
            return f"{seconds / length_s:,.0f} {unit}"
    return f"{max(10, round(seconds, -1)):.0f} s"


class Explainer:
    """Says who holds the workers that a job lacks. `rivalry` is the cause when its own tenant does."""

    def __init__(
        self,
        snapshot: Snapshot,
        suitability: Suitability,
        awards: Mapping[str, Award],
        sizes: Mapping[str, int],
        sharing: Sharing,
        rivalry: Cause,
    ) -> None:
        self._suitability, self._awards, self._sizes = suitability, awards, sizes
        self._sharing, self._rivalry = sharing, rivalry
        self._tenants, self._capacity = snapshot.tenants_by_id, snapshot.capacity
        self._used = dict.fromkeys(self._tenants, Resources())
        self._by_priority: dict[str, Counter[int]] = {name: Counter() for name in self._tenants}
        self._guaranteed: Counter[str] = Counter()
        for job in snapshot.jobs:
            if size := sizes[job.id]:
                self._used[job.tenant] = self._used[job.tenant].plus(job.worker, size)
                self._by_priority[job.tenant][job.priority] += size
                self._guaranteed[job.tenant] += min(size, awards[job.id].guaranteed)
        self._workers = sum(sizes.values())

    def explain(self, job: Job) -> tuple[Cause, str]:
        size = self._sizes[job.id]
        if size == job.most_workers:
            return Cause.FULL, f"Has the {counted(size, 'worker')} it asked for."
        cause, because = self._why_not_more(job, size)
        if size:
            return cause, f"Has {size} of up to {job.most_workers} workers: {because}."
        return cause, f"Waiting for {counted(job.min_workers, 'worker')}: {because}."

    def _why_not_more(self, job: Job, size: int) -> tuple[Cause, str]:
        award, tenant, used = self._awards[job.id], self._tenants[job.tenant], self._used[job.tenant]
        needed, total = max(size + 1, job.min_workers), self._suitability.total(job)
        if award.limit is Cause.CEILING or tenant.ceiling.left(used).fits(job.worker) < needed - size:
            ceiling = describe(tenant.ceiling)
            return Cause.CEILING, f"tenant {tenant.id} uses {describe(used)}, and its ceiling is {ceiling}"
        if total < needed:
            return Cause.CAPACITY, f"the open nodes that suit it hold only {counted(total, 'worker')}"
        if size < award.workers:
            return (
                Cause.CAPACITY,
                f"the room for {award.workers - size} more is in pieces too small for a worker",
            )
        if award.limit is Cause.RESERVED or not (award.limit or size):
            return (
                Cause.RESERVED,
                f"the room for {total} that suits it goes first to a job that has waited longer",
            )
        if not award.limit:
            return Cause.NO_GAIN, "more would not speed it up enough to pay for the move"

        own = self._by_priority[job.tenant]
        siblings, others = own.total() - size, self._workers - own.total()
        if higher := sum(count for priority, count in own.items() if priority > job.priority):
            return Cause.PRIORITY, f"jobs of a priority above {job.priority} hold {counted(higher, 'worker')}"
        if others > siblings and self._sharing is not Sharing.ONE_QUEUE:
            if owed := self._guaranteed.total() - self._guaranteed[job.tenant]:
                return Cause.GUARANTEE, f"other tenants hold {counted(others, 'worker')}, {owed} by guarantee"
            share = used.dominant_share(self._capacity)
            return Cause.FAIR_SHARE, (
                f"other tenants hold {counted(others, 'worker')} as their share, and tenant {tenant.id} "
                f"has {share:.0%} of the cluster at weight {tenant.weight:g}"
            )
        if size and siblings and self._rivalry is Cause.PROGRESS:
            return (
                Cause.PROGRESS,
                f"its tenant's other jobs gain more from the {counted(siblings, 'worker')} they hold",
            )
        return (
            Cause.CAPACITY,
            f"other jobs hold {counted(siblings + others, 'worker')}, on nodes with room for {total}",
        )


def turns(
    snapshot: Snapshot, plans: Mapping[str, JobPlan], time_left_s: Callable[[Job], float | None]
) -> Iterator[tuple[Job, float, float | None]]:
    """When waiting jobs should start and finish, if they take turns as others end, as far as that is known.

    Room is counted in totals, so this is rough where nodes differ.
    """
    free = capacity = snapshot.capacity
    ending: list[tuple[float, Resources, int]] = []
    for job in snapshot.jobs:
        if plans[job.id].workers:  # What it holds beyond its minimum is only lent, and did not suffice.
            free = free.plus(job.worker, -job.min_workers)
            if (finish_s := plans[job.id].finishes_at_s) is not None:
                heapq.heappush(ending, (finish_s, job.worker, job.min_workers))

    waiting = [
        j for j in snapshot.jobs if not plans[j.id].workers and capacity.fits(j.worker) >= j.min_workers
    ]
    start_s = None
    for job in sorted(waiting, key=lambda job: (-job.priority, job.submitted_at_s)):
        while start_s is None or free.fits(job.worker) < job.min_workers:
            if not ending:
                return
            start_s, worker, count = heapq.heappop(ending)
            free = free.plus(worker, count)
        free, left_s = free.plus(job.worker, -job.min_workers), time_left_s(job)
        finish_s = None if left_s is None else start_s + job.costs.start_s + left_s
        if finish_s is not None:
            heapq.heappush(ending, (finish_s, job.worker, job.min_workers))
        yield job, start_s, finish_s
