"""What the reconciler and a search's driver say to each other.

The driver keeps nothing that matters: a new one is briefed from the rows, and carries on.
"""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from shoal.search_spec import Search, Settings


class Result(NamedTuple):
    """A trial's value on entering another grace period. Rungs lie at whole numbers of those."""

    order: int
    """Rises with the time at which it was stored, over all trials."""
    periods: int
    samples: int
    value: float
    """It may be NaN or infinite."""


@dataclass(frozen=True)
class TrialRecord:
    number: int
    settings: Settings
    results: list[Result]
    value: float | None
    over: bool
    """It has ended or is being stopped, so there is nothing more to judge."""
    diverged: bool = False
    """It has no value because its training or its metric is not finite, and not because it crashed."""


@dataclass(frozen=True)
class Briefing:
    """The first to a driver has every trial. A later one has those that may have changed."""

    search: Search
    width: int
    """How many trials may be open at once."""
    trials: list[TrialRecord]


@dataclass
class Advice:
    """What a driver has said so far, by the number of the trial."""

    proposals: dict[int, Settings] = field(default_factory=dict)
    stops: dict[int, Result] = field(default_factory=dict)
    passed: dict[int, int] = field(default_factory=dict)
    """The periods of the last result that was let pass."""


class Driver(Protocol):
    """No call blocks or fails."""

    def brief(self, briefing: Briefing) -> None: ...

    def advice(self) -> Advice | None:
        """None once it has died."""

    def close(self) -> None: ...
