"""Reads the lines that a command appends with `shoal.report`. Nothing in them is trusted."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from shoal import reporting
from shoal.service.coordinator.supervision import ScriptReport

MOST_UNREAD_BYTES = 16 << 20
_MOST_STEPS_KEPT = 100_000

_Short = Annotated[str, Field(max_length=100)]


class _Line(BaseModel):
    format: int = Field(le=reporting.FORMAT)
    rank: _Short
    writer: _Short
    step: int | None = Field(ge=0, le=reporting.LAST_STEP)
    total: int | None = Field(ge=1, le=reporting.LAST_STEP)
    values: dict[str, float] = Field(max_length=reporting.MOST_NAMES)


class ReportFile:
    """Makes the file and holds it open, so that it reads this one whatever the command puts in its place."""

    def __init__(self, folder: Path) -> None:
        self._descriptor, name = tempfile.mkstemp(prefix="reports-", dir=folder)
        self.path = Path(name)
        self._offset = 0
        self._last_steps: dict[tuple[str, str], int] = {}
        """The step of the last value that each of the command's ranks has given each name."""

    def read(self, warn: Callable[[str], None]) -> Iterator[ScriptReport]:
        """The reports in the whole lines that have been added since the last call."""
        size = os.fstat(self._descriptor).st_size
        start = max(min(self._offset, size), size - MOST_UNREAD_BYTES)
        if start > self._offset:
            warn("The script reported faster than its reports could be read, so some were left out.")
        lines, end, _ = os.pread(self._descriptor, size - start, start).rpartition(b"\n")
        self._offset = start + len(lines) + len(end)
        for line in filter(None, lines.split(b"\n")):
            try:
                yield from self._reports_in(_Line.model_validate_json(line))
            except ValidationError:
                warn("A report was left out: it was cut short, or written by a later release of Shoal.")

    def close(self) -> None:
        os.close(self._descriptor)
        with suppress(OSError):
            self.path.unlink()

    def _reports_in(self, line: _Line) -> Iterator[ScriptReport]:
        if line.step is not None:
            yield ScriptReport(line.writer, "step", line.step, line.values, line.total)
        elif line.total and not line.values:
            yield ScriptReport(line.writer, "count", 0, {}, line.total)
        for name, value in line.values.items():
            key, steps = (line.rank, name), self._last_steps
            if reporting.is_metric_name(name) and (key in steps or len(steps) < _MOST_STEPS_KEPT):
                steps[key] = steps.get(key, 0) + 1 if line.step is None else line.step
                if line.step is None:
                    yield ScriptReport(line.writer, "count", steps[key], {name: value}, line.total)
