"""Keeps a searcher from repeating a point of a finite space while other points are untried."""

import json
import math
import random
from collections import Counter
from collections.abc import Iterable, Sequence

from pydantic import JsonValue

from shoal.search_spec import Dimension, Search, Settings


def identity(value: JsonValue) -> str:
    """Equal only for values that a script cannot tell apart. To Python, `0 == False`."""
    return json.dumps(value, sort_keys=True)


def distinct(values: Iterable[JsonValue]) -> list[JsonValue]:
    return list({identity(value): value for value in values}.values())


def point_count(search: Search) -> int | None:
    """How many points can be drawn at each point of the grid, or in all without one. None if endless."""
    drawn = [dimension for dimension in search.space.values() if not dimension.grid]
    if any(dimension.uniform or dimension.loguniform for dimension in drawn):
        return None
    return math.prod(len(_options(dimension)) for dimension in drawn)


class Coverage:
    """Counts the trials at each point. Once all points are tried, another pass over them begins."""

    def __init__(self, search: Search, tried: Iterable[Settings]) -> None:
        self._search = search
        self._point_count = point_count(search)
        self._at_point: Counter[str] = Counter()
        self._at_grid_point: Counter[str] = Counter()
        for settings in tried:
            self._count(settings)

    def claim(self, number: int, proposed: Settings) -> Settings:
        """The settings of trial `number`: those proposed, or a point near them that this pass has not tried.

        Fields are drawn again one at a time, which keeps most of what a searcher has learned.
        """
        settings = dict(proposed)
        if self._point_count:
            passes = self._at_grid_point[self._grid_point(settings)] // self._point_count
            drawn = [(name, one) for name, one in self._search.space.items() if not one.grid]
            # Seeded by the trial, so that a new driver makes the same choice.
            generator = random.Random(f"{self._search.seed} {number}")
            while self._at_point[identity(settings)] > passes:
                name, dimension = generator.choice(drawn)
                settings[name] = generator.choice(_options(dimension))
        self._count(settings)
        return settings

    def _count(self, settings: Settings) -> None:
        self._at_point[identity(settings)] += 1
        self._at_grid_point[self._grid_point(settings)] += 1

    def _grid_point(self, settings: Settings) -> str:
        return identity([settings[name] for name, one in self._search.space.items() if one.grid])


def _options(dimension: Dimension) -> Sequence[JsonValue]:
    if dimension.integer:
        return range(dimension.integer[0], dimension.integer[1] + 1)
    return distinct(dimension.choice or ())
