"""How many samples a job has left: its declared budget, corrected by its curve if it can stop early."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from shoal.schedulers.estimates.curve_fit import MIN_POINTS, finite, fit_optimus
from shoal.schedulers.snapshot import Job, StopRule

# Curves mislead, above all before a drop in the learning rate, so W is at least this part of the budget left.
DEEPEST_CUT = 0.1


class WorkLeft(NamedTuple):
    """The samples that a job has left, and a phrase for its reason that says how that is known."""

    samples: float
    basis: str


def work_left(job: Job, deepest_cut: float = DEEPEST_CUT) -> WorkLeft | None:
    """W = min(B − D, max(X − D, deepest_cut·(B − D))), or None until the job has declared a sane budget.

    B is the budget, D the samples done, and X the samples at which the stop rule should end the job.
    """
    if job.budget_samples is None or not (0 < job.budget_samples < 1e30 and 0 <= job.done_samples < 1e30):
        return None
    declared = max(job.budget_samples - job.done_samples, 1.0)
    if job.stop and (end := _early_end(job.stop, job.budget_samples)):
        end_samples, basis = end
        expected = max(end_samples - job.done_samples, deepest_cut * declared, 1.0)
        if expected < declared:
            part = expected / declared
            return WorkLeft(expected, f"{basis}, which leaves {part:.0%} of its remaining budget")
    return WorkLeft(declared, "by its declared budget")


@lru_cache(maxsize=16384)
def _early_end(rule: StopRule, budget: float) -> tuple[float, str] | None:
    """The samples at which the rule should end the job, and a phrase that says why."""
    sign = 1 if rule.mode == "min" else -1
    curve = tuple((samples, sign * value) for samples, value in finite(rule.curve))
    if len(curve) < MIN_POINTS:
        return None
    fit, now, ends = fit_optimus(curve), curve[-1][0], []

    if rule.target is not None and fit:
        target = sign * rule.target
        crossing = _bisect(lambda samples: fit.at(samples) <= target, now, budget)
        ends.append((crossing, f"as its curve nears the target of {rule.target:g}"))

    if patience := rule.patience_samples:
        improved_at, best = curve[0]
        for samples, value in curve:
            if value < best - rule.min_delta:
                improved_at, best = samples, value
        flat_from = improved_at
        if fit:  # A gain smaller than the curve's noise will not be seen as one.
            visible = max(rule.min_delta, fit.error)
            flat_from = _bisect(lambda s: fit.at(s) - fit.at(s + patience) <= visible, improved_at, budget)
        ends.append((flat_from + patience, "as its curve nears a plateau"))
    return min(ends, default=None)


def _bisect(holds: Callable[[float], bool], low: float, high: float) -> float:
    """Where a condition that stays true once true first holds, or infinity."""
    if not holds(high):
        return math.inf
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high
