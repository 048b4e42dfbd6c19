"""Keeps track of the best weights by `checkpoints.best`, from their value until they are stored."""

import math
from dataclasses import dataclass

from shoal.protocol.messages import Report
from shoal.service.coordinator.block import BlockHandle
from shoal.spec import Goal


@dataclass(frozen=True)
class HeldWeights:
    """Weights from the middle of an epoch that a leader has a copy of, and the report that earned them."""

    leader: BlockHandle
    epoch: int
    report: Report


class BestWeights:
    """A restore does not roll this back, because stored weights keep the value that they earned."""

    def __init__(self, goal: Goal | None, stored_value: float | None) -> None:
        self._goal = goal
        self._stored = goal.score(stored_value) if goal and stored_value is not None else -math.inf
        self._claimed = -math.inf
        self.held: HeldWeights | None = None
        self.being_written: dict[str, float] = {}
        """The metrics of the checkpoint that is under way."""

    @property
    def score(self) -> float | None:
        """The score of the best weights that are stored, or are on their way to storage."""
        return self._secured if math.isfinite(self._secured) else None

    @property
    def unstored(self) -> bool:
        return self._secured > self._stored

    def claim(self, metrics: dict[str, float]) -> bool:
        """Whether weights with these metrics are the best so far, and so must be saved."""
        self._claimed = max(self._claimed, self._score(metrics))
        return self._score(metrics) > self._secured

    def note_held(self, held: HeldWeights) -> None:
        if self.claim(held.report.values):
            self.held = held

    def note_stored(self, metrics: dict[str, float]) -> None:
        self._stored = max(self._stored, self._score(metrics))
        if self.held and self._score(self.held.report.values) <= self._stored:
            self.held = None

    def forget(self, block: BlockHandle) -> None:
        if self.held and self.held.leader is block:
            self.held = None

    def warning_if_lost(self) -> str | None:
        """Returns a warning, once, if weights that were the best can no longer be saved."""
        if self._goal is None or self._claimed <= self._secured:
            return None
        value, self._claimed = self._goal.score(self._claimed), -math.inf
        return f"The weights that earned {self._goal.metric} {value:.6g} could not be saved as the best."

    @property
    def _secured(self) -> float:
        held = self.held.report.values if self.held else {}
        return max(self._stored, self._score(self.being_written), self._score(held))

    def _score(self, metrics: dict[str, float]) -> float:
        if self._goal is None or not math.isfinite(value := metrics.get(self._goal.metric, math.nan)):
            return -math.inf
        return self._goal.score(value)
