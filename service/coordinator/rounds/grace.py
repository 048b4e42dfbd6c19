"""How long a round waits for the remaining blocks, once a quorum has arrived."""

from collections import deque
from statistics import median

from shoal.service.coordinator.rounds.discipline import Round

_SHORTEST_S = 0.01
"""About what it costs to go on without a block, and what an operating system may hold any process up."""
_ROUNDS_KEPT = 16


class Grace:
    """It covers the usual spread of the arrivals, so that only a block in trouble is left out."""

    def __init__(self) -> None:
        self._lags_s: deque[float] = deque([0], maxlen=_ROUNDS_KEPT)

    def note_lag(self, lag_s: float) -> None:
        """Takes the time from a round's quorum to its last arrival, or to the end of its grace."""
        self._lags_s.append(lag_s)

    def seconds(self, round: Round) -> float:
        paces = [one.work.compute_s / one.steps for one in round.leases if one.work and one.steps]
        step_s = median(paces or [0])
        longest_s = step_s * max(1, round.plan.steps / 4)
        if round.overlaps:  # The workers are busy with the next round, so this wait costs nothing.
            return max(_SHORTEST_S, longest_s)
        usual_s = sorted(self._lags_s)[len(self._lags_s) * 3 // 4]
        return max(_SHORTEST_S, min(step_s / 4 + 2 * usual_s, longest_s))
