"""Orders a search's trials. Repeats of one setting share a place, which their mean decides."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from shoal.search_spec import Search


class Place(NamedTuple):
    values: dict[int, float]
    """The values of the trials that share it, by their numbers, with the best first."""

    @property
    def best(self) -> int:
        return next(iter(self.values))

    @property
    def mean(self) -> float:
        return statistics.mean(self.values.values())

    @property
    def spread(self) -> float | None:
        """The sample standard deviation, unless it is too large for a float."""
        is_known = len(self.values) > 1 and max(map(abs, self.values.values())) < 1e300
        return statistics.stdev(self.values.values()) if is_known else None


def places(goal: Search, values: Mapping[int, float | None]) -> list[Place]:
    """The best first. A setting with fewer values comes after one with more, since it may have been lucky."""
    known = {number: value for number, value in values.items() if value is not None}
    by_setting: dict[int, dict[int, float]] = defaultdict(dict)
    for number in sorted(known, key=lambda number: (-goal.score(known[number]), number)):
        by_setting[goal.setting_of(number)][number] = known[number]
    found = map(Place, by_setting.values())
    return sorted(found, key=lambda place: (-len(place.values), -goal.score(place.mean), place.best))


def format_value(value: float, others: Iterable[float] = ()) -> str:
    """For a reason: four digits, or as many more as tell it from the others and from a perfect 1."""
    rivals = {1, *others} - {value}
    for digits in range(4, 18):
        if all(f"{value:.{digits}g}" != f"{rival:.{digits}g}" for rival in rivals):
            break
    return f"{value:.{digits}g}"
