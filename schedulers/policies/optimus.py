"""Optimus (Peng et al., 2018): each further worker goes where the summed time left falls most."""

from collections.abc import Callable, Iterable
from functools import lru_cache

import numpy as np

from shoal.schedulers.allocation.fair_share import Bid, Shares, Stage
from shoal.schedulers.estimates.forecast import PRIOR_WORK_S
from shoal.schedulers.estimates.speed import believable
from shoal.schedulers.estimates.work import work_left
from shoal.schedulers.plan import Cause, Plan
from shoal.schedulers.policies.base import HELD_WORKER_BONUS, Decision, minimum_in_turn, outlook_from
from shoal.schedulers.snapshot import Job, Snapshot, StepTiming

TimeLeft = Callable[[Job, int], float]


class Optimus(Decision):
    """Step time is fitted as θ0·M/w + θ1 + θ2·w, and the work left comes from the job's curve, unbounded."""

    rivalry = Cause.PROGRESS
    best_fit = False
    held_worker_bonus = HELD_WORKER_BONUS

    def bid(self, job: Job, has: int, most: int) -> Bid | None:
        if not has:
            return minimum_in_turn(job)
        gain_s = self.time_left_s(job, has) - self.time_left_s(job, has + 1)
        if gain_s <= 0:
            return None
        gain_s *= job.weight * (self.held_worker_bonus if has < job.workers else 1.0)
        per_share = gain_s / job.worker.dominant_share(self.capacity)
        return Bid(Stage.GROW, (-job.priority, -per_share, job.submitted_at_s), has + 1)

    def time_left_s(self, job: Job, workers: int) -> float:
        return _fitted_time_left_s(job, workers) or PRIOR_WORK_S / workers

    def outlook(self, job: Job, workers: int) -> tuple[float | None, str]:
        return outlook_from(_fitted_time_left_s(job, workers), work_left(job, deepest_cut=0.0))

    def placing_order(self, shares: Shares) -> Iterable[Job]:
        return sorted(self.snapshot.jobs, key=lambda job: shares.awards[job.id].workers)


class OptimusOracle:
    """Optimus told the true time left, as the Pollux benchmark runs it. Only a simulator can supply that."""

    def __init__(self, truth: TimeLeft) -> None:
        self._truth = truth

    def plan(self, snapshot: Snapshot) -> Plan:
        return _Informed(snapshot, self._truth).decide()


class _Informed(Optimus):
    held_worker_bonus = 1.0

    def __init__(self, snapshot: Snapshot, truth: TimeLeft) -> None:
        super().__init__(snapshot)
        self._truth = truth

    def time_left_s(self, job: Job, workers: int) -> float:
        return self._truth(job, workers)


def _fitted_time_left_s(job: Job, workers: int) -> float | None:
    work, model = work_left(job, deepest_cut=0.0), fit_step_time(job.timings)
    if not (work and model):
        return None
    per_sample_s, fixed_s, per_worker_s, batch = model
    return work.samples / batch * (per_sample_s * batch / workers + fixed_s + per_worker_s * workers)


@lru_cache(maxsize=16384)
def fit_step_time(timings: tuple[StepTiming, ...]) -> tuple[float, float, float, int] | None:
    """θ0, θ1, θ2 by non-negative least squares, and the latest batch."""
    if not (timings := believable(timings)):
        return None
    last = timings[-1]
    if len({timing.workers for timing in timings}) == 1:
        # The paper profiles several sizes before a job starts. With one, the split of its step must do.
        sync_s = min(max(last.sync_s, 0.0), last.step_s)
        return (last.step_s - sync_s) * last.workers / last.batch, sync_s, 0.0, last.batch

    from scipy.optimize import nnls  # Slow to import, and no other live policy needs it.

    terms = np.array([(timing.batch / timing.workers, 1, timing.workers) for timing in timings], dtype=float)
    theta, _ = nnls(terms, np.array([timing.step_s for timing in timings]))
    return float(theta[0]), float(theta[1]), float(theta[2]), last.batch
