"""The scheduler and the stopper with which Tune's controller judges a search's results."""

import math
from typing import Any

from ray.tune import Stopper
from ray.tune.schedulers import ASHAScheduler, FIFOScheduler, MedianStoppingRule, TrialScheduler

from shoal.search_spec import Search
from shoal.service.tuning import rungs
from shoal.service.tuning.protocol import Result

VALUE, PERIODS = "value", "periods"
_LAST_RUNG = 10**12


def tune_result(result: Result) -> dict[str, float]:
    """Leaves out a value that is not finite, so that the scheduler skips the result.

    Tune's schedulers would let NaN pass, and one infinity would spoil the cutoff for all trials.
    """
    return {PERIODS: result.periods} | ({VALUE: result.value} if math.isfinite(result.value) else {})


def scheduler_for(search: Search) -> TrialScheduler:
    common: dict[str, Any] = {"time_attr": PERIODS, "metric": VALUE, "mode": search.mode, "grace_period": 1}
    if search.early_stopping == "asha":
        # A trial's script decides how long it trains, so the rungs go on for ever.
        factor = search.reduction_factor
        return ASHAScheduler(**common, max_t=_LAST_RUNG, reduction_factor=factor, stop_last_trials=False)
    if search.early_stopping == "median":
        # With a shorter time slice the rule would pause trials, which is for Shoal's scheduler to do.
        return _MedianRule(**common, min_time_slice=math.inf)  # type: ignore[arg-type]
    return FIFOScheduler()  # type: ignore[no-untyped-call]


class _MedianRule(MedianStoppingRule):
    def on_trial_complete(self, tune_controller: Any, trial: Any, result: Any) -> None:
        """Tune's rule would count the last result twice, at a moment that a new driver cannot know."""


class NotFiniteStopper(Stopper):
    """Stops a trial whose value is not finite at a rung, or twice in a row: between rungs it may recover."""

    def __init__(self, search: Search) -> None:
        self._search = search
        self._latest: dict[str, dict[str, Any]] = {}

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        previous, self._latest[trial_id] = self._latest.get(trial_id), result
        if VALUE in result or self._search.early_stopping == "none":
            return False
        if previous is None or VALUE not in previous:
            return True  # A trial's first result is always at a rung.
        return bool(result[PERIODS] >= rungs.next_judged(self._search, previous[PERIODS]))
