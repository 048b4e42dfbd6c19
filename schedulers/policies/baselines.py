"""The policies that know nothing of a job's progress: FIFO, DRF and Tiresias."""

from collections.abc import Iterable

from shoal.schedulers.allocation.fair_share import Bid, Shares, Sharing, Stage
from shoal.schedulers.policies.base import Decision, minimum_in_turn
from shoal.schedulers.snapshot import Job

TIRESIAS_THRESHOLD_S = 16 * 3600  # Worker-seconds.


class Fifo(Decision):
    """Each job in turn takes all it can use, and none passes one that is waiting. No job is stopped."""

    sharing = Sharing.ONE_QUEUE

    def bid(self, job: Job, has: int, most: int) -> Bid:
        rank = (job.submitted_at_s,)
        if has:
            return Bid(Stage.START, rank, most)
        if job.blocks:
            return Bid(Stage.KEEP, rank, job.min_workers)
        return Bid(Stage.START, rank, job.min_workers, blocks_queue=True)


class Drf(Decision):
    """Dominant resource fairness (Ghodsi et al., 2011): the tenant with the smallest share is served next.

    Within a tenant it is the job with the smallest share. No job is stopped.
    """

    sharing = Sharing.DOMINANT_SHARE

    def bid(self, job: Job, has: int, most: int) -> Bid:
        if not has:
            return minimum_in_turn(job)
        share = has * job.worker.dominant_share(self.capacity) / job.weight
        return Bid(Stage.GROW, (-job.priority, share, job.submitted_at_s), has + 1)


class Tiresias(Decision):
    """Two queues by service attained (Gu et al., 2019). A job in the first stops jobs in the second."""

    best_fit = False

    def bid(self, job: Job, has: int, most: int) -> Bid:
        return Bid(
            Stage.START, (-job.priority, job.service_s >= TIRESIAS_THRESHOLD_S, job.submitted_at_s), most
        )

    def placing_order(self, shares: Shares) -> Iterable[Job]:
        return sorted(self.snapshot.jobs, key=lambda job: shares.awards[job.id].turn)
