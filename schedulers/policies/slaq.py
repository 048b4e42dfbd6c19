"""SLAQ (Zhang et al., 2017): workers go where the loss will fall most over the next `HORIZON_S`."""

from itertools import pairwise

from shoal.schedulers.allocation.fair_share import SizeRequest, Tier
from shoal.schedulers.estimates.curve_fit import MIN_POINTS, finite, fit_slaq
from shoal.schedulers.estimates.speed import valid_timings
from shoal.schedulers.policies.base import HELD_WORKER_BONUS, Policy, request_minimum
from shoal.schedulers.snapshot import Job, Snapshot

HORIZON_S = 10.0


class _LossForecast:
    """A job's loss over the horizon. As in the paper, its speed is taken as proportional to its workers."""

    def __init__(self, job: Job) -> None:
        curve, timings = finite(job.losses), valid_timings(job.timings)
        self.known = len(curve) >= MIN_POINTS and bool(timings)
        self._fit = fit_slaq(curve) if self.known else None
        if self._fit:
            (_, self._first_loss), (self._samples, _) = curve[0], curve[-1]
            timing = timings[-1]
            self._samples_per_worker = HORIZON_S * timing.batch / (timing.step_s * timing.workers)
            self._steepest = max((a[1] - b[1]) / (b[0] - a[0]) for a, b in pairwise(curve))
            self._largest_step = self._steepest * timing.batch

    def reduction(self, workers: int) -> float:
        """The fall in loss, in units of its largest fall in one step so far."""
        if not self._fit or self._largest_step <= 0:
            return 0.0
        later = self._fit.at(self._samples + workers * self._samples_per_worker)
        return (self._fit.at(self._samples) - later) / self._largest_step

    def remaining(self, workers: int) -> float:
        """The fraction of the job's whole fall in loss that would still lie ahead."""
        if not self._fit or self._first_loss <= self._fit.floor:
            return 0.0
        later = self._fit.at(self._samples + workers * self._samples_per_worker)
        return (later - self._fit.floor) / (self._first_loss - self._fit.floor)

    def relative_slope(self) -> float:
        """How fast the loss falls now, against its fastest."""
        if not self._fit or self._steepest <= 0:
            return 0.0
        ahead = self._samples_per_worker / HORIZON_S
        slope = (self._fit.at(self._samples) - self._fit.at(self._samples + ahead)) / ahead
        return min(1.0, slope / self._steepest)


class SlaqPolicy(Policy):
    """Maximises the sum of normalised loss reductions."""

    ranks_by_progress = True

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__(snapshot)
        self._losses = {job.id: _LossForecast(job) for job in snapshot.jobs}

    def request(self, job: Job, granted: int, at_most: int) -> SizeRequest:
        if not granted:
            return request_minimum(job)
        loss, held = self._losses[job.id], granted < job.workers
        # A job too young for a fit is at the steep start of its curve, so it goes first.
        urgency = self._urgency(loss, granted) * job.weight * (HELD_WORKER_BONUS if held else 1.0)
        return SizeRequest(Tier.GROW, (-job.priority, loss.known, -urgency, granted, not held), granted + 1)

    def describe_progress(self, job: Job, left_s: float | None) -> str:
        loss = self._losses[job.id]
        if not loss.known:
            return "It has no loss curve yet."
        fall = loss.relative_slope()
        trend = "has flattened to" if fall < 0.01 else "still falls at"
        return f"Its loss {trend} {fall:.1%} of its fastest rate."

    def _urgency(self, loss: _LossForecast, granted: int) -> float:
        return loss.reduction(granted + 1) - loss.reduction(granted)


class SlaqFairPolicy(SlaqPolicy):
    """Maximises the minimum quality: the next worker goes to the job furthest from its final loss."""

    def _urgency(self, loss: _LossForecast, granted: int) -> float:
        return loss.remaining(granted)
