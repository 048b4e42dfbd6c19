"""Carries a resumed script's curves on, where it reports without steps."""

from collections.abc import Mapping
from dataclasses import replace

from shoal.reporting import MOST_NAMES
from shoal.service.coordinator.supervision import ScriptReport


class ContinuedCounts:
    """A supervisor numbers such values from 1 at each start, and they would replace the earlier ones."""

    def __init__(self, last_steps: Mapping[str, int]) -> None:
        self._last_steps = dict(last_steps)
        self._offsets: dict[str, int] = {}

    def begin_run(self) -> None:
        self._offsets = dict(self._last_steps)

    def shifted(self, report: ScriptReport) -> ScriptReport:
        """A counted report has at most one value."""
        for name in report.values:
            if report.origin == "step":  # The supervisor counts on from this step.
                self._offsets.pop(name, None)
            elif report.origin == "count":
                report = replace(report, step=report.step + self._offsets.get(name, 0))
                if name in self._last_steps or len(self._last_steps) < MOST_NAMES:
                    self._last_steps[name] = max(report.step, self._last_steps.get(name, 0))
        return report
