"""Which jobs must make way for a job that has waited too long."""

from collections.abc import Sequence
from functools import cached_property

from shoal.schedulers.allocation.capacity import EligibleNodes
from shoal.schedulers.allocation.holdings import Holdings
from shoal.schedulers.policies.queue_order import QueueOrder, queued_at_s
from shoal.schedulers.snapshot import Job, Snapshot


class Yielding:
    """`heads` are the waiting jobs that may reserve, in order. In every method, `head` is one of those."""

    def __init__(
        self, snapshot: Snapshot, eligible: EligibleNodes, order: QueueOrder, heads: Sequence[Job]
    ) -> None:
        self._jobs, self._eligible, self._order, self._heads = snapshot.jobs, eligible, order, heads
        self._tenants, capacity = snapshot.tenants_by_id, snapshot.capacity
        self._sizes = {job.id: job.min_workers * job.worker.dominant_share(capacity) for job in snapshot.jobs}

    def yields(self, job: Job, head: Job) -> bool:
        return _is_younger(job, head) and self.would_pass(job, head)

    def stops(self, job: Job, head: Job) -> bool:
        """Whether a running job gives up its minimum as soon as that lets the head start."""
        return job.can_stop and self._sizes[job.id] < self._sizes[head.id] and self.yields(job, head)

    def would_pass(self, job: Job, head: Job) -> bool:
        """Whether the job could take the head's room, with no better right than being smaller or cheaper."""
        same_user = job.tenant == head.tenant and job.user == head.user
        if not (
            self._sizes[job.id] < self._sizes[head.id]
            or (same_user and self._order.cost(job) < self._order.cost(head))
            or (job.blocks and self._order.has_had_its_turn(job))
        ):
            return False
        if job.tenant == head.tenant and job.priority != head.priority:
            has_the_right = head.priority > job.priority
        else:
            has_the_right = same_user or self._has_used_little(head, job)
        return has_the_right and self._room_is_of_use(job, head, same_user)

    def _has_used_little(self, head: Job, job: Job) -> bool:
        """A long queue of large jobs must not turn reservations into more than its owner's share.

        So the owner's usage must be no higher than that of the job's owner, or under half the reserved size.
        """
        owner, other = self._tenants[head.tenant], self._tenants[job.tenant]
        if owner is other:
            usage = owner.user_usage.get(head.user, 0.0)
            used_no_more = usage <= owner.user_usage.get(job.user, 0.0)
        else:
            usage = owner.usage
            used_no_more = usage / owner.weight <= other.usage / other.weight
        return used_no_more or usage < self._sizes[head.id] / 2

    def _room_is_of_use(self, job: Job, head: Job, same_user: bool) -> bool:
        """While a ceiling keeps the head out, only the jobs under that ceiling can make room for it."""
        if job.tenant != head.tenant and head.id in self._at_tenants_ceiling:
            return False
        return (same_user or head.id not in self._at_users_ceiling) and self._eligible.compete(job, head)

    @cached_property
    def _at_tenants_ceiling(self) -> set[str]:
        return {job.id for job in self._heads if self._kept.allowed_by_tenant(job) < job.min_workers}

    @cached_property
    def _at_users_ceiling(self) -> set[str]:
        return {job.id for job in self._heads if self._kept.allowed_by_user(job) < job.min_workers}

    @cached_property
    def _kept(self) -> Holdings:
        """The minimums of the running jobs that would not stop for their own tenant's head."""
        kept, firsts = Holdings(self._tenants), {head.tenant: head for head in reversed(self._heads)}
        for job in self._jobs:
            if job.blocks and (head := firsts.get(job.tenant)) and job.priority >= head.priority:
                behind = self._sizes[job.id] < self._sizes[head.id] and _is_younger(job, head)
                if not ((job.can_stop and behind) or self._order.has_had_its_turn(job)):
                    kept.add(job, job.min_workers)
        return kept


def _is_younger(job: Job, head: Job) -> bool:
    return job.submitted_at_s > head.submitted_at_s and queued_at_s(job) > queued_at_s(head)
