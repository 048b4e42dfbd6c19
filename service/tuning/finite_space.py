"""Keeps a searcher from repeating a point of a space while other points are untried."""

import math
import random
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice

from shoal.search_space import Point, Space, Variable, canonical
from shoal.search_spec import Settings

_MOST_REDRAWS = 10_000
"""Deep in a chain of conditions, the last untried point may be too unlikely ever to be drawn."""


def point_count(space: Space, most: int) -> int:
    """How many points the space has, or `most` if it has more."""
    if any(variable.options is None for variable in space.variables):
        return most
    return len(list(islice(space.points(lambda variable: variable.options or ()), most)))


class TriedPoints:
    """Counts the trials at each point. Once all points are tried, another pass over them begins."""

    def __init__(self, space: Space, seed: int, tried: Iterable[Settings]) -> None:
        self._space = space
        self._seed = seed
        self._options = {variable: variable.options for variable in space.variables}
        self._counts = Counter(canonical(settings) for settings in tried)

    def claim(self, number: int, proposed: Point) -> Point:
        """Records and returns a trial's point: the one proposed, or a near one that is new to this pass."""
        point = proposed
        if self._count(point):
            # The seed depends only on the trial, so that a new driver makes the same choice.
            point = self._less_tried(point, random.Random(f"{self._seed} {number}"))
        self._counts[canonical(self._space.settings(point))] += 1
        return point

    def _less_tried(self, point: Point, generator: random.Random) -> Point:
        """Variables are drawn again one at a time, which keeps most of what a searcher has learned."""
        least = self._least_tried(point)
        for _ in range(_MOST_REDRAWS):
            if self._count(point) <= self._count(least):
                return point
            changed = generator.choice([one for one in point if not one.dimension.grid])
            point = self._completed({one: at for one, at in point.items() if one is not changed}, generator)
        return least

    def _least_tried(self, like: Point) -> Point:
        """Of the points with the same grid coordinates, one that has had the fewest trials."""
        generator = random.Random(self._counts.total())

        def coordinates(variable: Variable) -> Sequence[float]:
            if variable.dimension.grid:
                return [like[variable]]
            return self._options[variable] or [self._draw(variable, generator)]

        least = like
        for point in islice(self._space.points(coordinates), _MOST_REDRAWS):
            if not self._count(least := min(least, point, key=self._count)):
                break
        return least

    def _completed(self, kept: Point, generator: random.Random) -> Point:
        return self._space.point(lambda one: kept[one] if one in kept else self._draw(one, generator))

    def _draw(self, variable: Variable, generator: random.Random) -> float:
        if options := self._options[variable]:
            return generator.choice(options)
        low, high = variable.dimension.bounds
        if variable.dimension.loguniform:
            return math.exp(generator.uniform(math.log(low), math.log(high)))
        return generator.uniform(low, high)

    def _count(self, point: Point) -> int:
        return self._counts[canonical(self._space.settings(point))]
