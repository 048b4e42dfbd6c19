"""The messages between the reconciler and a search's driver.

The database holds all that matters. A driver that dies is replaced by one that is sent the stored trials.
"""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from shoal.search_spec import Search, Settings


class Result(NamedTuple):
    """The value of a trial's metric after a whole number of grace periods."""

    order: int
    """Sorts the results of all trials by the time at which they were stored."""
    periods: int
    samples: int
    value: float
    """The value may be NaN or infinite."""


@dataclass(frozen=True)
class TrialRecord:
    """A stored trial, as the driver needs to know it. With repeats, it stands for all those of a setting."""

    number: int
    settings: Settings
    results: list[Result]
    value: float | None
    """The value that ranks the trial, which is also what the searcher learns from."""
    over: bool
    """Whether the trial has ended or is being stopped, so that it will have no more results to judge."""
    diverged: bool = False
    """Whether the trial has no value because its training or its metric is not finite, unlike a crash."""


@dataclass(frozen=True)
class SearchUpdate:
    """A search's present state. A driver's first update has every trial, and later ones the open trials."""

    search: Search
    max_open_trials: int
    trials: list[TrialRecord]


@dataclass
class Decisions:
    """What a driver has decided. Each mapping's keys are the numbers of trials."""

    proposals: dict[int, Settings] = field(default_factory=dict)
    stops: dict[int, Result] = field(default_factory=dict)
    """The result for which each trial is to be stopped."""
    passed: dict[int, int] = field(default_factory=dict)
    """The `periods` of the latest result that each trial has passed."""


class SearchDriver(Protocol):
    """The reconciler's handle on a driver. No call blocks or fails."""

    def update(self, update: SearchUpdate) -> None: ...

    def decisions(self) -> Decisions | None:
        """All of the driver's decisions so far, or None once it has died."""

    def close(self) -> None: ...
