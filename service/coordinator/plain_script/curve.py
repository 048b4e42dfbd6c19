"""Combines what a script's ranks report under one name into one curve."""

import math
from collections import OrderedDict, deque
from dataclasses import dataclass, field
from typing import NamedTuple

from shoal.service.coordinator.metrics.curves import mean

GATHER_S = 2.0
"""How long a step waits for the other ranks. A value that comes later still corrects the mean."""
_WRITERS_KEPT = 1000


class Writer(NamedTuple):
    """A thread that reports, or a TensorBoard file."""

    block: str
    rank: int
    name: str


class Point(NamedTuple):
    step: int
    value: float
    advances: bool
    """Whether it extends the curve. If not, it corrects a point or fills a gap."""
    rewinds: bool = False
    """It is the first since the script started, or went back to an earlier step."""


@dataclass
class _Step:
    first_at: float
    values: dict[Writer, float] = field(default_factory=dict)
    due: bool = False
    """Its mean has yet to be recorded, or has changed."""
    recorded: bool = False


@dataclass
class _Place:
    """How often a writer has gone back, and its first and latest steps since."""

    rewinds: int
    first: int
    last: int


class ScriptCurve:
    """Values go in by `add`, and `take_points` gives the mean at each step once the ranks have all been."""

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._steps: OrderedDict[int, _Step] = OrderedDict()
        self._due: deque[int] = deque()
        self._points: list[Point] = []
        self._places: dict[Writer, _Place] = {}
        self._expected: set[Writer] = set()
        """Those who gave the last point, and so should give the next."""
        self._rewinds = 0
        self._highest = -1
        """The highest step that has been recorded since the last rewind."""
        self._highest_forgotten = -1

    @property
    def went_back(self) -> bool:
        """Whether a writer has returned to a step that it had passed."""
        return self._rewinds > 0

    def add(self, writer: Writer, step: int, value: float, now: float) -> None:
        """A writer's second value at its present step replaces its first."""
        place = self._move(writer, step)
        if place.rewinds < self._rewinds:
            return  # Another rank has gone back already, and this one will follow.
        if place.rewinds > self._rewinds:
            self._record_ready(math.inf)
            self._steps.clear()
            self._rewinds, self._highest, self._highest_forgotten = place.rewinds, -1, -1
        gathered = self._steps.setdefault(step, _Step(now))
        if writer in gathered.values or len(gathered.values) < _WRITERS_KEPT:
            gathered.values[writer] = value
        if not gathered.due:
            gathered.due = True
            self._due.append(step)

    def take_points(self, now: float, steps_kept: int) -> list[Point]:
        """The points that all ranks have given their values for, or that have waited long enough."""
        self._record_ready(now)
        points, self._points = self._points, []
        if points and points[-1].step < self._highest and (newest := self._steps.get(self._highest)):
            # The job's latest value is that of the last point to be stored.
            points.append(Point(self._highest, mean(newest.values.values()), advances=False))
        while len(self._steps) > steps_kept and not next(iter(self._steps.values())).due:
            self._highest_forgotten = max(self._highest_forgotten, self._steps.popitem(last=False)[0])
        return points

    def _move(self, writer: Writer, step: int) -> _Place:
        place = self._places.pop(writer, None) or _Place(self._rewinds, step, step)
        # Steps that are merely out of order, as a pool's are, have not been reported before.
        if step < place.last and self._has_reported(writer, place, step):
            place = _Place(place.rewinds + 1, step, step)
        place.last, self._places[writer] = step, place
        if len(self._places) > _WRITERS_KEPT:
            del self._places[next(iter(self._places))]
        return place

    def _has_reported(self, writer: Writer, place: _Place, step: int) -> bool:
        if step == place.first or place.rewinds < self._rewinds:
            return True
        if step in self._steps:
            return writer in self._steps[step].values
        return place.first < step <= self._highest_forgotten

    def _record_ready(self, now: float) -> None:
        while self._due and self._is_ready(gathered := self._steps[self._due[0]], now):
            step, value = self._due.popleft(), mean(gathered.values.values())
            self._points.append(Point(step, value, step > self._highest, rewinds=self._highest < 0))
            self._expected = gathered.values.keys() | (self._expected if gathered.recorded else set())
            self._highest, gathered.due, gathered.recorded = max(step, self._highest), False, True

    def _is_ready(self, gathered: _Step, now: float) -> bool:
        if gathered.recorded or now - gathered.first_at >= GATHER_S:
            return True
        if not self._expected:
            return len({(writer.block, writer.rank) for writer in gathered.values}) >= self._workers
        return self._expected <= gathered.values.keys()
