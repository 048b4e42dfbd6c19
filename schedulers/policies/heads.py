"""Finds the waiting jobs that are first in line, and so may reserve room."""

from collections import defaultdict
from functools import cached_property

from shoal.schedulers.allocation.capacity import EligibleNodes
from shoal.schedulers.allocation.holdings import Holdings
from shoal.schedulers.policies.queue_order import queued_at_s
from shoal.schedulers.resources import Quota, Resources
from shoal.schedulers.snapshot import Job, Snapshot


class Heads:
    """`of_tenant` has each tenant's first waiting job that could ever start. `all` may add other users'."""

    def __init__(self, snapshot: Snapshot, eligible: EligibleNodes) -> None:
        self._snapshot, self._eligible = snapshot, eligible
        self._tenants, self._capacity = snapshot.tenants_by_id, snapshot.capacity
        self._nothing_held = Holdings(self._tenants)
        waiting = (job for job in snapshot.jobs if not job.blocks)
        self._waiting = sorted(waiting, key=lambda job: (-job.priority, queued_at_s(job)))
        self.of_tenant: dict[str, Job] = {}
        for job in self._waiting:
            if job.tenant not in self.of_tenant and self._could_ever_start(job):
                self.of_tenant[job.tenant] = job
        firsts = self.of_tenant.values()
        self.all = [*firsts, *filter(None, map(self._next_user_in_line, firsts))]

    def _next_user_in_line(self, head: Job) -> Job | None:
        """A user whose ceiling paces a long queue must not keep the others from reserving all that time."""
        if self._tenants[head.tenant].user_ceiling == Quota():
            return None
        wanted, held = Holdings(self._tenants), Holdings(self._tenants)
        for job in self._snapshot.jobs:
            if job.tenant == head.tenant and job is not head:
                wanted.add(job, job.min_workers)
                held.add(job, job.min_workers if job.blocks else 0)
        if wanted.allowed_by_user(head) >= head.min_workers:
            return None
        peers = (job for job in self._waiting if (job.tenant, job.priority) == (head.tenant, head.priority))
        others = (job for job in peers if job.user != head.user)
        with_room = (job for job in others if held.allowed_by_user(job) >= job.min_workers)
        return next(filter(self._could_ever_start, with_room), None)

    def _could_ever_start(self, job: Job) -> bool:
        """Whether the job fits within its ceilings, the nodes, and what others' guarantees leave over."""
        rest = self._capacity
        for tenant, owed in self._owed.items():
            if tenant != job.tenant:
                rest = rest.plus(owed, -1)
        own = self._tenants[job.tenant].guarantee
        assured = own.left(Resources()).fits(job.worker) if own.covers(job.worker) else 0
        room = max(assured, rest.fits(job.worker))
        return min(self._nothing_held.allowed(job), self._eligible.total(job), room) >= job.min_workers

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
