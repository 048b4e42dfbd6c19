"""How the command line and the web pages both write a search's trials."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from shoal.api.formats import format_among
from shoal.search_space import Space, canonical
from shoal.search_wire import Search, Trial
from shoal.wire import JobState


class Leaderboard:
    """Writes each column so that values which differ also look different."""

    def __init__(self, search: Search) -> None:
        self._metric = search.spec.search.metric
        self.trials = search.leaderboard
        self.space = Space(search.spec.search)
        self.cells = {trial.number: self.space.cells(trial.settings) for trial in self.trials}
        """Each trial's settings, by its number and then by column."""
        self.format_value = format_among(one.value for one in self.trials if one.value is not None)
        self.format_mean = format_among(one.mean for one in self.trials if one.mean is not None)
        self._setting_formats = {
            column: format_settings_among(own[column] for own in self.cells.values() if column in own)
            for column in self.space.columns
        }

    def setting(self, trial: Trial, column: str) -> str | None:
        """None if the trial lacks that setting."""
        own = self.cells[trial.number]
        return self._setting_formats[column](own[column]) if column in own else None

    def not_finite(self, trial: Trial) -> float | None:
        """The trial's latest value of the search's metric, if that is NaN or infinite."""
        latest = trial.metrics.get(self._metric or "", 0)
        return None if math.isfinite(latest) else latest

    def status(self, trial: Trial) -> str:
        """The trial's state, except that `succeeded` is kept for one that ran to its end with a result."""
        if trial.state != JobState.SUCCEEDED:
            return trial.state
        if self.not_finite(trial) is not None:
            return "diverged"
        if trial.stopped_early:
            return "stopped early"
        return "no value" if self._metric and self._metric not in trial.metrics else trial.state

    def count(self, status: str) -> int:
        return sum(self.status(trial) == status for trial in self.trials)


def format_settings_among(values: Iterable[Any]) -> Callable[[Any], str]:
    """Writes each of these values briefly, or as JSON where it would look like another: "1", 1 and 1.0."""
    different = {canonical(value): value for value in values}.values()
    format_float = format_among(value for value in different if isinstance(value, float))

    def briefly(value: Any) -> str:
        if isinstance(value, float):
            return format_float(value)
        # Tables drop extra spaces, and have a dash for a setting that is absent.
        is_plain = isinstance(value, str) and value == " ".join(value.split()) and value not in ("", "-", "–")
        return value if is_plain else _as_json(value)

    uses = Counter(map(briefly, different))
    return lambda value: _as_json(value) if uses[briefly(value)] > 1 else briefly(value)


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
