"""Notices a learning rate that the script sets from a count of its own, which a new worker starts afresh."""

import math
from typing import Any

_WATCHED_STEPS = 2
"""A script may set the rate before a step, or after it for the next."""

ADVICE = (
    "The script sets the learning rate from a count that began again on a new worker. "
    "Use loop.global_step for the count, or pass the schedule as lr_scheduler"
)


class HandSetRates:
    """A schedule has started again when a worker's first steps change the rates to those that began it."""

    def __init__(self) -> None:
        self._of_job: list[list[float]] = []
        self._of_epoch: list[list[float]] = []
        self._inherited: list[float] = []
        self._steps_taken = 0
        self.restarted: str | None = None
        """`job` or `epoch`, if this worker's schedule has gone back to the start of one."""

    def begin_epoch(self) -> None:
        self._of_epoch = []

    def before_step(self, rates: list[float]) -> None:
        if not self._steps_taken:
            self._inherited = rates

    def note_step(self, rates: list[float]) -> None:
        step = self._steps_taken
        for beginning, first in (("epoch", self._of_epoch), ("job", self._of_job)):
            if rates != self._inherited and step < len(first) and _alike(first[step], rates):
                self.restarted = beginning
            if len(first) < _WATCHED_STEPS:
                first.append(rates)
        self._steps_taken += 1

    def state_dict(self) -> dict[str, Any]:
        return {"job": self._of_job, "epoch": self._of_epoch}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._of_job, self._of_epoch = state["job"], state["epoch"]


def _alike(first: list[float], rates: list[float]) -> bool:
    """A job that continues another at a new rate has scaled the first rates, which rounds them."""
    return len(first) == len(rates) and all(map(math.isclose, first, rates))
