"""Keeps a searcher from repeating a point of a finite space while other points are untried."""

import json
import math
import random
from collections import Counter
from collections.abc import Iterable, Sequence

from pydantic import JsonValue

from shoal.search_spec import Dimension, Search, Settings


def canonical(value: JsonValue) -> str:
    """A text that two values share only if a script cannot tell them apart. To Python, `0 == False`."""
    return json.dumps(value, sort_keys=True)


def distinct(values: Iterable[JsonValue]) -> list[JsonValue]:
    return list({canonical(value): value for value in values}.values())


def point_count(search: Search) -> int | None:
    """How many combinations the dimensions outside the grid have, or None if one of them is continuous."""
    drawn = [dimension for dimension in search.space.values() if not dimension.grid]
    if any(dimension.uniform or dimension.loguniform for dimension in drawn):
        return None
    return math.prod(len(_options(dimension)) for dimension in drawn)


class TriedPoints:
    """Counts the trials at each point. Once all points are tried, another pass over them begins."""

    def __init__(self, search: Search, tried: Iterable[Settings]) -> None:
        self._search = search
        self._point_count = point_count(search)
        self._at_point: Counter[str] = Counter()
        self._at_grid_point: Counter[str] = Counter()
        for settings in tried:
            self._count(settings)

    def claim(self, number: int, proposed: Settings) -> Settings:
        """Records and returns a trial's settings: those proposed, or a near point that is new to this pass.

        Fields are drawn again one at a time, which keeps most of what a searcher has learned.
        """
        settings = dict(proposed)
        if self._point_count:
            passes = self._at_grid_point[self._grid_point(settings)] // self._point_count
            drawn = [(name, one) for name, one in self._search.space.items() if not one.grid]
            # The seed depends only on the trial, so that a new driver makes the same choice.
            generator = random.Random(f"{self._search.seed} {number}")
            while self._at_point[canonical(settings)] > passes:
                name, dimension = generator.choice(drawn)
                settings[name] = generator.choice(_options(dimension))
        self._count(settings)
        return settings

    def _count(self, settings: Settings) -> None:
        self._at_point[canonical(settings)] += 1
        self._at_grid_point[self._grid_point(settings)] += 1

    def _grid_point(self, settings: Settings) -> str:
        return canonical([settings[name] for name, one in self._search.space.items() if one.grid])


def _options(dimension: Dimension) -> Sequence[JsonValue]:
    if dimension.integer:
        return range(dimension.integer[0], dimension.integer[1] + 1)
    return distinct(dimension.choice or ())
