"""SLAQ (Zhang et al., 2017): workers go where the loss will fall most over the next moments."""

from itertools import pairwise

from shoal.schedulers.allocation.fair_share import Bid, Stage
from shoal.schedulers.estimates.curve_fit import MIN_POINTS, finite, fit_slaq
from shoal.schedulers.estimates.speed import believable
from shoal.schedulers.plan import Cause
from shoal.schedulers.policies.base import HELD_WORKER_BONUS, Decision, minimum_in_turn
from shoal.schedulers.snapshot import Job, Snapshot

HORIZON_S = 10.0


class _Prospect:
    """A job's loss over the horizon. As in the paper, its speed is taken as proportional to its workers."""

    def __init__(self, job: Job) -> None:
        curve, timings = finite(job.losses), believable(job.timings)
        self.known = len(curve) >= MIN_POINTS and bool(timings)
        self._fit = fit_slaq(curve) if self.known else None
        if self._fit:
            (_, self._first), (self._now, _) = curve[0], curve[-1]
            pace = timings[-1]
            self._samples_per_worker = HORIZON_S * pace.batch / (pace.step_s * pace.workers)
            self._steepest = max((a[1] - b[1]) / (b[0] - a[0]) for a, b in pairwise(curve))
            self._largest_step = self._steepest * pace.batch

    def reduction(self, workers: int) -> float:
        """The fall in loss, in units of its largest fall in one step so far."""
        if not self._fit or self._largest_step <= 0:
            return 0.0
        later = self._fit.at(self._now + workers * self._samples_per_worker)
        return (self._fit.at(self._now) - later) / self._largest_step

    def remaining(self, workers: int) -> float:
        """The part of its whole fall in loss that would still lie ahead."""
        if not self._fit or self._first <= self._fit.floor:
            return 0.0
        later = self._fit.at(self._now + workers * self._samples_per_worker)
        return (later - self._fit.floor) / (self._first - self._fit.floor)

    def pace_of_fall(self) -> float:
        """How fast the loss falls now, against its fastest."""
        if not self._fit or self._steepest <= 0:
            return 0.0
        ahead = self._samples_per_worker / HORIZON_S
        return min(1.0, (self._fit.at(self._now) - self._fit.at(self._now + ahead)) / ahead / self._steepest)


class Slaq(Decision):
    """Maximises the sum of normalised loss reductions."""

    rivalry = Cause.PROGRESS

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__(snapshot)
        self._prospects = {job.id: _Prospect(job) for job in snapshot.jobs}

    def bid(self, job: Job, has: int, most: int) -> Bid:
        if not has:
            return minimum_in_turn(job)
        prospect, held = self._prospects[job.id], has < job.workers
        # A job too young for a fit is at the steep start of its curve, so it goes first.
        claim = self._claim(prospect, has) * job.weight * (HELD_WORKER_BONUS if held else 1.0)
        return Bid(Stage.GROW, (-job.priority, prospect.known, -claim, has, not held), has + 1)

    def outlook(self, job: Job, workers: int) -> tuple[float | None, str]:
        left_s, _ = super().outlook(job, workers)
        prospect = self._prospects[job.id]
        if not prospect.known:
            return left_s, "It has no loss curve yet."
        fall = prospect.pace_of_fall()
        trend = "has flattened to" if fall < 0.01 else "still falls at"
        return left_s, f"Its loss {trend} {fall:.1%} of its fastest rate."

    def _claim(self, prospect: _Prospect, has: int) -> float:
        return prospect.reduction(has + 1) - prospect.reduction(has)


class SlaqFair(Slaq):
    """Maximises the minimum quality: the next worker goes to the job furthest from its final loss."""

    def _claim(self, prospect: _Prospect, has: int) -> float:
        return prospect.remaining(has)
