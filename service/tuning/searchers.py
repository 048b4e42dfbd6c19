"""Tune's searchers, set up from a search's spec."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
from ray import tune
from ray.tune.search.variant_generator import generate_variants

from shoal.search_spec import Dimension, Search, Settings
from shoal.service.tuning.early_stopping import VALUE
from shoal.service.tuning.finite_space import TriedPoints, canonical
from shoal.service.tuning.protocol import TrialRecord


class RandomSearch:
    """Draws at random, in passes over the grid if there is one. The seed fixes the whole sequence."""

    def __init__(self, search: Search, tried: list[Settings]) -> None:
        self._search = search
        self._tried = TriedPoints(search, tried)
        self._points = islice(self._draw(), len(tried), None)

    def propose(self, number: int) -> Settings:
        return self._tried.claim(number, _settings(self._search, next(self._points)))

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
        self._tried = TriedPoints(search, tried)
        self._proposed: set[int] = set()
        # With the search's own seed, a new driver would repeat the first driver's draws.
        self._optuna: Any = OptunaSearch(seed=search.seed + len(tried))
        self._optuna.set_search_properties(VALUE, search.mode, _space(search))

    def propose(self, number: int) -> Settings:
        suggested = _settings(self._search, self._optuna.suggest(str(number)))
        settings = self._tried.claim(number, suggested)
        if canonical(settings) == canonical(suggested):
            self._proposed.add(number)
        else:
            self._optuna.on_trial_complete(str(number), error=True)  # Optuna ignores a failed trial.
        return settings

    def learn(self, trial: TrialRecord) -> None:
        """A trial that diverged gets the worst possible value. A crash says nothing about its settings."""
        value = self._search.score(-math.inf) if trial.diverged else trial.value
        failed = value is None
        if trial.number in self._proposed:
            self._optuna.on_trial_complete(str(trial.number), {VALUE: value}, error=failed)
        else:
            self._optuna.add_evaluated_point(_point(self._search, trial.settings), value, error=failed)


def searcher_for(search: Search, tried: list[Settings]) -> RandomSearch | TpeSearch:
    """A searcher that goes on after the trials with the `tried` settings."""
    return TpeSearch(search, tried) if search.searcher == "tpe" else RandomSearch(search, tried)


# Tune interprets slashes in names, and mappings among values. So it gets each name and listed value by index.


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
        listed = [canonical(value) for value in dimension.values or ()]
        point[str(position)] = listed.index(canonical(settings[name])) if listed else settings[name]
    return point
