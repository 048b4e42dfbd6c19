"""Optimus (Peng et al., 2018): each further worker goes where the summed time left falls most."""

from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache

import numpy as np

from shoal.schedulers.allocation.fair_share import SizeGrant, SizeRequest, Tier
from shoal.schedulers.estimates.forecast import PRIOR_WORK_S
from shoal.schedulers.estimates.speed import valid_timings
from shoal.schedulers.estimates.work import work_left
from shoal.schedulers.explanations import describe_time_left
from shoal.schedulers.policies.base import HELD_WORKER_BONUS, Policy, request_minimum
from shoal.schedulers.snapshot import Job, Snapshot, StepTiming


class OptimusPolicy(Policy):
    """A step of batch M on k workers takes θ0·M/k + θ1 + θ2·k. A job's curve may cut its work to nothing."""

    ranks_by_progress = True
    best_fit = False
    held_worker_bonus = HELD_WORKER_BONUS

    def request(self, job: Job, granted: int, at_most: int) -> SizeRequest | None:
        if not granted:
            return request_minimum(job)
        larger = granted + job.stride
        gain_s = self.assumed_time_s(job, granted) - self.assumed_time_s(job, larger)
        if gain_s <= 0:
            return None
        gain_s *= job.weight * (self.held_worker_bonus if granted < job.workers else 1.0)
        per_share = gain_s / (job.stride * job.worker.dominant_share(self.capacity))
        return SizeRequest(Tier.GROW, (-job.priority, -per_share, job.submitted_at_s), larger)

    def assumed_time_s(self, job: Job, workers: int) -> float:
        """The time left by which jobs are ranked. A job that has reported nothing gets a prior."""
        return self.time_left_s(job, workers) or PRIOR_WORK_S / workers

    def time_left_s(self, job: Job, workers: int) -> float | None:
        work, model = work_left(job, deepest_cut=0.0), _fit_step_time(job.timings)
        if not (work and model):
            return None
        per_sample_s, fixed_s, per_worker_s, batch = model
        return work.samples / batch * (per_sample_s * batch / workers + fixed_s + per_worker_s * workers)

    def describe_progress(self, job: Job, left_s: float | None) -> str:
        return describe_time_left(left_s, work_left(job, deepest_cut=0.0))

    def placing_order(self, grants: Mapping[str, SizeGrant]) -> Iterable[Job]:
        return sorted(self.snapshot.jobs, key=lambda job: grants[job.id].workers)


class OptimusOracle(OptimusPolicy):
    """Optimus told the true time left, as the Pollux benchmark runs it. Only a simulator can supply that."""

    held_worker_bonus = 1.0

    def __init__(self, snapshot: Snapshot, true_time_left_s: Callable[[Job, int], float]) -> None:
        super().__init__(snapshot)
        self._true_time_left_s = true_time_left_s

    def assumed_time_s(self, job: Job, workers: int) -> float:
        return self._true_time_left_s(job, workers)


@lru_cache(maxsize=16384)
def _fit_step_time(timings: tuple[StepTiming, ...]) -> tuple[float, float, float, int] | None:
    """θ0, θ1, θ2 by non-negative least squares, and the latest batch."""
    if not (timings := valid_timings(timings)):
        return None
    last = timings[-1]
    if len({timing.workers for timing in timings}) == 1:
        # The paper profiles several sizes first. With only one, compute gives θ0 and averaging gives θ1.
        sync_s = min(max(last.sync_s, 0.0), last.step_s)
        return (last.step_s - sync_s) * last.workers / last.batch, sync_s, 0.0, last.batch

    from scipy.optimize import nnls  # Slow to import, and no other live policy needs it.

    terms = np.array([(timing.batch / timing.workers, 1, timing.workers) for timing in timings], dtype=float)
    theta, _ = nnls(terms, np.array([timing.step_s for timing in timings]))
    return float(theta[0]), float(theta[1]), float(theta[2]), last.batch
