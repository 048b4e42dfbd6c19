"""Tune's searchers, set up from a search's spec.

Tune interprets slashes in names, and mappings among values. So it knows each variable by its position in the
space, and each listed value by its index.
"""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
from ray import tune
from ray.tune.search.variant_generator import generate_variants

from shoal.search_space import Point, Space, Variable
from shoal.search_spec import MAX_TRIALS, Search, Settings
from shoal.service.tuning.early_stopping import VALUE
from shoal.service.tuning.finite_space import TriedPoints
from shoal.service.tuning.protocol import TrialRecord

_GRID = "grid"


class RandomSearch:
    """Draws at random, in passes over the grid if there is one. The seed fixes the whole sequence."""

    def __init__(self, search: Search, tried: list[Settings]) -> None:
        self._space = Space(search)
        self._tried = TriedPoints(self._space, search.seed, tried)
        self._points = islice(self._draw(search.seed), len(tried), None)

    def propose(self, number: int) -> Settings:
        return self._space.settings(self._tried.claim(number, next(self._points)))

    def learn(self, trial: TrialRecord) -> None:
        pass

    def _draw(self, seed: int) -> Iterator[Point]:
        names, grid = _names(self._space), self._space.grid(MAX_TRIALS)
        domains = {name: _domain(one) for one, name in names.items() if not one.dimension.grid}
        domains[_GRID] = tune.grid_search(list(range(len(grid))))
        generator = np.random.default_rng(seed)
        while True:
            for _, drawn in generate_variants(domains, random_state=generator):
                coordinates = {one: drawn.get(name) for one, name in names.items()} | grid[drawn[_GRID]]
                yield self._space.point(coordinates.get)


class TpeSearch:
    """Optuna's tree-structured Parzen estimator. It learns about a variable only from trials that had it."""

    def __init__(self, search: Search, tried: list[Settings]) -> None:
        import optuna  # Other searches need not wait for it.
        from ray.tune.search.optuna import OptunaSearch

        self._search = search
        self._space = Space(search)
        self._names = _names(self._space)
        self._tried = TriedPoints(self._space, search.seed, tried)
        self._proposed: set[int] = set()
        storage = optuna.storages.InMemoryStorage()
        # With the search's own seed, a new driver would repeat the first driver's draws.
        self._optuna: Any = OptunaSearch(
            self._suggest, VALUE, search.mode, storage=storage, seed=search.seed + len(tried)
        )
        # Tune cannot be told of a finished trial that lacks some variables, but Optuna's study can.
        self._study = optuna.load_study(study_name=None, storage=storage)
        self._distributions = OptunaSearch.convert_search_space(
            {name: _domain(variable) for variable, name in self._names.items()}
        )

    def propose(self, number: int) -> Settings:
        drawn = self._optuna.suggest(str(number))
        suggested = self._space.point(lambda variable: drawn[self._names[variable]])
        point = self._tried.claim(number, suggested)
        if point == suggested:
            self._proposed.add(number)
        else:
            self._optuna.on_trial_complete(str(number), error=True)  # Optuna ignores a failed trial.
        return self._space.settings(point)

    def learn(self, trial: TrialRecord) -> None:
        """A trial that diverged gets the worst possible value. A crash says nothing about its settings."""
        from optuna import create_trial

        value = self._search.score(-math.inf) if trial.diverged else trial.value
        if trial.number in self._proposed:
            self._optuna.on_trial_complete(str(trial.number), {VALUE: value}, error=value is None)
        elif value is not None:
            params = {self._names[one]: at for one, at in self._space.locate(trial.settings).items()}
            distributions = {name: self._distributions[name] for name in params}
            self._study.add_trial(create_trial(params=params, distributions=distributions, value=value))

    def _suggest(self, trial: Any) -> None:
        def coordinate(variable: Variable) -> Any:
            name, dimension = self._names[variable], variable.dimension
            if variable.listed:
                return trial.suggest_categorical(name, list(range(len(variable.listed))))
            if dimension.integer:
                return trial.suggest_int(name, *dimension.integer)
            return trial.suggest_float(name, *dimension.bounds, log=bool(dimension.loguniform))

        self._space.point(coordinate)


def searcher_for(search: Search, tried: list[Settings]) -> RandomSearch | TpeSearch:
    """A searcher that goes on after the trials with the `tried` settings."""
    return TpeSearch(search, tried) if search.searcher == "tpe" else RandomSearch(search, tried)


def _names(space: Space) -> dict[Variable, str]:
    return {variable: str(position) for position, variable in enumerate(space.variables)}


def _domain(variable: Variable) -> Any:
    dimension = variable.dimension
    if variable.listed:
        return tune.choice(list(range(len(variable.listed))))
    if dimension.integer:
        return tune.randint(dimension.integer[0], dimension.integer[1] + 1)
    low, high = dimension.bounds
    return tune.loguniform(low, high) if dimension.loguniform else tune.uniform(low, high)
