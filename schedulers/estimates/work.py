"""How many samples a job has left: its declared budget, corrected by its curve if it can stop early."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from shoal.schedulers.estimates.curve_fit import MIN_POINTS, finite, fit_optimus
from shoal.schedulers.snapshot import Job, StopRule

# Curves mislead, above all before a step in the learning rate, so one can only cut the budget so far.
DEEPEST_CUT = 0.1


class Work(NamedTuple):
    """Samples left, and a phrase that says how we know."""

    samples: float
    basis: str


def work_left(job: Job, deepest_cut: float = DEEPEST_CUT) -> Work | None:
    """None until the job has declared a believable budget."""
    if job.budget_samples is None or not (0 < job.budget_samples < 1e30 and 0 <= job.done_samples < 1e30):
        return None
    declared = max(job.budget_samples - job.done_samples, 1.0)
    if job.stop and (end := _early_end(job.stop, job.budget_samples)):
        expected = max(end.samples - job.done_samples, deepest_cut * declared, 1.0)
        if expected < declared:
            return Work(
                expected, f"{end.basis}, which leaves {expected / declared:.0%} of its remaining budget"
            )
    return Work(declared, "by its declared budget")


@lru_cache(maxsize=16384)
def _early_end(rule: StopRule, budget: float) -> Work | None:
    """The samples at which the rule should first fire."""
    sign = 1 if rule.mode == "min" else -1
    curve = tuple((samples, sign * value) for samples, value in finite(rule.curve))
    if len(curve) < MIN_POINTS:
        return None
    fit, now, ends = fit_optimus(curve), curve[-1][0], []

    if rule.target is not None and fit:
        target = sign * rule.target
        crossing = _first(lambda samples: fit.at(samples) <= target, now, budget)
        ends.append(Work(crossing, f"as its curve nears the target of {rule.target:g}"))

    if patience := rule.patience_samples:
        improved_at, best = curve[0]
        for samples, value in curve:
            if value < best - rule.min_delta:
                improved_at, best = samples, value
        flat_from = improved_at
        if fit:  # A gain smaller than the curve's noise will not be seen as one.
            visible = max(rule.min_delta, fit.error)
            flat_from = _first(lambda s: fit.at(s) - fit.at(s + patience) <= visible, improved_at, budget)
        ends.append(Work(flat_from + patience, "as its curve nears a plateau"))
    return min(ends, default=None)


def _first(holds: Callable[[float], bool], low: float, high: float) -> float:
    """Where a condition that stays true once true first holds, or infinity."""
    if not holds(high):
        return math.inf
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high
