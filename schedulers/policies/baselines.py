"""The policies that know nothing of a job's progress: FIFO, DRF and Tiresias."""

from collections.abc import Iterable, Mapping

from shoal.schedulers.allocation.fair_share import Fairness, SizeGrant, SizeRequest, Tier
from shoal.schedulers.policies.base import Policy, request_minimum
from shoal.schedulers.snapshot import Job

TIRESIAS_THRESHOLD_S = 16 * 3600  # After this many worker-seconds a job drops to the second queue.


class FifoPolicy(Policy):
    """Each job in turn takes all it can use, and none passes one that is waiting. No job is stopped."""

    fairness = Fairness.ONE_QUEUE
    chooses_sizes = False

    def request(self, job: Job, granted: int, at_most: int) -> SizeRequest:
        rank = (job.submitted_at_s,)
        if granted:
            return SizeRequest(Tier.START, rank, at_most)
        if job.blocks:
            return SizeRequest(Tier.KEEP, rank, job.min_workers)
        return SizeRequest(Tier.START, rank, job.min_workers, holds_up_queue=True)


class DrfPolicy(Policy):
    """Dominant resource fairness (Ghodsi et al., 2011): the tenant with the smallest share is served next.

    Within a tenant it is the job with the smallest share. No job is stopped.
    """

    fairness = Fairness.DOMINANT_SHARE

    def request(self, job: Job, granted: int, at_most: int) -> SizeRequest:
        if not granted:
            return request_minimum(job)
        share = granted * job.worker.dominant_share(self.capacity) / job.weight
        return SizeRequest(Tier.GROW, (-job.priority, share, job.submitted_at_s), granted + 1)


class TiresiasPolicy(Policy):
    """Two queues by service attained (Gu et al., 2019). A job in the first stops jobs in the second."""

    chooses_sizes = False
    best_fit = False

    def request(self, job: Job, granted: int, at_most: int) -> SizeRequest:
        in_second_queue = job.service_s >= TIRESIAS_THRESHOLD_S
        return SizeRequest(Tier.START, (-job.priority, in_second_queue, job.submitted_at_s), at_most)

    def placing_order(self, grants: Mapping[str, SizeGrant]) -> Iterable[Job]:
        return sorted(self.snapshot.jobs, key=lambda job: grants[job.id].turn)
