"""Makes a search's trial wait for its verdict, so that it trains no further than the rung that stops it."""

from shoal.service.coordinator.control import Rung
from shoal.service.coordinator.metrics.curves import CurveRecorder
from shoal.service.coordinator.outbox import Clock

_PATIENCE_S = 5.0
"""After this the trial trains on, since its driver or the server may be away."""


class RungWait:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._reached: tuple[Rung, float] | None = None

    def awaited(self, rung: Rung | None, curves: CurveRecorder, epoch_size: int) -> bool:
        """Whether the trial is at its rung and must wait. The verdict is either a new rung or a stop."""
        if rung is None or (rung.in_epochs and not epoch_size):
            return False
        position = rung.at * (epoch_size if rung.in_epochs else 1)
        if curves.reported_at(rung.metric) < position - 1e-6:
            return False
        if self._reached is None or self._reached[0] != rung:
            self._reached = rung, self._clock()
        return self._clock() - self._reached[1] < _PATIENCE_S
