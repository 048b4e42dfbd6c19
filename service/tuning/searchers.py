"""Tune's searchers and schedulers, set up from a spec and brought up to date from stored trials.

Trials are known to them by number, which outlasts the ids that one run of a `Tuner` gives out.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from ray import tune
from ray.tune.schedulers import ASHAScheduler, FIFOScheduler, MedianStoppingRule, TrialScheduler
from ray.tune.search.variant_generator import generate_variants

from shoal.search_spec import Dimension, Search, Settings
from shoal.service.tuning import rungs
from shoal.service.tuning.finite_space import Coverage, identity
from shoal.service.tuning.protocol import Result, TrialRecord

VALUE, PERIODS = "value", "periods"
_LAST_RUNG = 10**12


class RandomSearch:
    """Random draws, over and over across the grid if there is one. The seed fixes the whole sequence."""

    def __init__(self, search: Search, tried: list[Settings]) -> None:
        self._search = search
        self._coverage = Coverage(search, tried)
        self._points = islice(self._draw(), len(tried), None)

    def propose(self, number: int) -> Settings:
        return self._coverage.claim(number, _settings(self._search, next(self._points)))

    def learn(self, trial: TrialRecord) -> None:
        pass

    def _draw(self) -> Iterator[dict[str, Any]]:
        space, generator = _space(self._search), np.random.default_rng(self._search.seed)
        while True:
            yield from (point for _, point in generate_variants(space, random_state=generator))


class TpeSearch:
    """Optuna's tree-structured Parzen estimator."""

    def __init__(self, search: Search, tried: list[Settings]) -> None:
        from ray.tune.search.optuna import OptunaSearch  # Other searches need not wait for Optuna.

        self._search = search
        self._coverage = Coverage(search, tried)
        self._proposed: set[int] = set()
        # With its first seed, a new driver would make the first driver's draws again.
        self._optuna: Any = OptunaSearch(seed=search.seed + len(tried))
        self._optuna.set_search_properties(VALUE, search.mode, _space(search))

    def propose(self, number: int) -> Settings:
        suggested = _settings(self._search, self._optuna.suggest(str(number)))
        settings = self._coverage.claim(number, suggested)
        if identity(settings) == identity(suggested):
            self._proposed.add(number)
        else:
            self._optuna.on_trial_complete(str(number), error=True)  # Optuna ignores a failed trial.
        return settings

    def learn(self, trial: TrialRecord) -> None:
        """A trial that diverged has the worst value there is. A crash says nothing about its settings."""
        value = self._search.score(-math.inf) if trial.diverged else trial.value
        failed = value is None
        if trial.number in self._proposed:
            self._optuna.on_trial_complete(str(trial.number), {VALUE: value}, error=failed)
        else:
            self._optuna.add_evaluated_point(_point(self._search, trial.settings), value, error=failed)


def searcher_for(search: Search, trials: list[TrialRecord]) -> RandomSearch | TpeSearch:
    """It has learned from the trials that are over, and goes on after the last of all."""
    kind = TpeSearch if search.searcher == "tpe" else RandomSearch
    searcher = kind(search, [trial.settings for trial in trials])
    for trial in trials:
        if trial.over:
            searcher.learn(trial)
    return searcher


@dataclass(frozen=True)
class _Entrant:
    """All that Tune's schedulers ask of a trial."""

    trial_id: int


class Referee:
    """Early stopping. Stored results are judged again in their order, which gives the same verdicts."""

    def __init__(self, search: Search, trials: list[TrialRecord]) -> None:
        self.stops: dict[int, Result] = {}
        self.passed: dict[int, int] = {}
        self._search = search
        self._scheduler = _scheduler(search)
        self._last_not_finite: set[int] = set()
        self._entered: set[int] = set()
        for result, number in sorted((result, one.number) for one in trials for result in one.results):
            self.lets_pass(number, result)

    def lets_pass(self, number: int, result: Result) -> bool:
        if number in self.stops:
            return False
        if self._is_poor(number, result):
            self.stops[number] = result
        else:
            self.passed[number] = result.periods
        return number not in self.stops

    def _is_poor(self, number: int, result: Result) -> bool:
        if not math.isfinite(result.value):
            # Tune's schedulers would let NaN pass, and one infinity would spoil the cutoff for all.
            # Between rungs a trial is spared a single such value, since it may recover.
            at_rung = result.periods >= rungs.next_judged(self._search, self.passed.get(number, 0))
            repeated = number in self._last_not_finite
            self._last_not_finite.add(number)
            return self._search.early_stopping != "none" and (at_rung or repeated)
        self._last_not_finite.discard(number)
        if number not in self._entered:
            self._entered.add(number)
            self._scheduler.on_trial_add(None, _Entrant(number))
        reported = {PERIODS: result.periods, VALUE: result.value}
        return bool(self._scheduler.on_trial_result(None, _Entrant(number), reported) == TrialScheduler.STOP)


def _scheduler(search: Search) -> Any:
    common: dict[str, Any] = {"time_attr": PERIODS, "metric": VALUE, "mode": search.mode, "grace_period": 1}
    if search.early_stopping == "asha":
        # A trial's length is its script's business, so the rungs go on for ever.
        factor = search.reduction_factor
        return ASHAScheduler(**common, max_t=_LAST_RUNG, reduction_factor=factor, stop_last_trials=False)
    if search.early_stopping == "median":
        # Without an endless slice it would pause trials, which is for Shoal's scheduler to do.
        return MedianStoppingRule(**common, min_time_slice=math.inf)  # type: ignore[arg-type]
    return FIFOScheduler()  # type: ignore[no-untyped-call]


# Tune gives meanings to slashes in names and to mappings among values, so it is shown positions of both.


def _space(search: Search) -> dict[str, Any]:
    return {str(position): _domain(dimension) for position, dimension in enumerate(search.space.values())}


def _domain(dimension: Dimension) -> Any:
    if dimension.values:
        return (tune.grid_search if dimension.grid else tune.choice)(list(range(len(dimension.values))))
    if dimension.integer:
        return tune.randint(dimension.integer[0], dimension.integer[1] + 1)
    low, high = dimension.bounds
    return tune.loguniform(low, high) if dimension.loguniform else tune.uniform(low, high)


def _settings(search: Search, point: dict[str, Any]) -> Settings:
    settings: Settings = {}
    for position, (name, dimension) in enumerate(search.space.items()):
        drawn = point[str(position)]
        if dimension.values:
            settings[name] = dimension.values[drawn]
        else:
            settings[name] = int(drawn) if dimension.integer else float(drawn)
    return settings


def _point(search: Search, settings: Settings) -> dict[str, Any]:
    point: dict[str, Any] = {}
    for position, (name, dimension) in enumerate(search.space.items()):
        listed = [identity(value) for value in dimension.values or ()]
        point[str(position)] = listed.index(identity(settings[name])) if listed else settings[name]
    return point
