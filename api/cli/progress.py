"""A job's progress as it happens: a live bar on a terminal, and a line now and then anywhere else."""

import time
from collections import Counter
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskProgressColumn, TextColumn
from rich.table import Column

from shoal.api.cli.output import format_metrics, note, printable
from shoal.api.cli.views import format_speed
from shoal.api.formats import time_left_s
from shoal.text import format_duration
from shoal.wire import Job, JobState

_PLAIN_EVERY_S = 10


class ProgressView:
    """Draws on stderr. While it is open, `note` prints above the bar."""

    def __init__(self) -> None:
        console = Console(stderr=True)
        self._bar = Progress(
            SpinnerColumn(),
            BarColumn(bar_width=16),
            TaskProgressColumn(),
            TextColumn("{task.description}", markup=False, table_column=Column(overflow="fold")),
            console=console,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
            disable=not console.is_interactive,
        )
        self._task = self._bar.add_task("", total=None)
        self._last_line, self._next_line_s = "", time.monotonic() + _PLAIN_EVERY_S

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def show(self, job: Job) -> None:
        status = " ".join(printable(describe(job)).split())
        self._bar.update(self._task, total=job.total_samples, completed=job.samples, description=status)
        line = f"{job.samples / job.total_samples:4.0%}  {status}" if job.total_samples else f"      {status}"
        if self._bar.disable and line != self._last_line and time.monotonic() >= self._next_line_s:
            self._last_line, self._next_line_s = line, time.monotonic() + _PLAIN_EVERY_S
            note(line)


def describe(job: Job) -> str:
    """A job's loss, speed and time left, or else why it is not training."""
    if job.state != JobState.RUNNING or not job.samples:
        return f"{job.state}: {job.reason}"
    blocks = Counter(worker.block for worker in job.workers)
    usual = ["loss", "accuracy", *([job.spec.stop.metric] if job.spec.stop else [])]
    names = [name for name in usual if name in job.metrics] or list(job.metrics)[:2]
    parts = [
        f"step {job.samples:,}" if job.unit == "steps" else "",
        format_metrics({name: job.metrics[name] for name in names}),
        format_speed(job),
        f"workers {'+'.join(map(str, blocks.values())) or 0}",
        "" if (left_s := time_left_s(job)) is None else f"{format_duration(left_s)} left",
    ]
    return ", ".join(filter(None, parts))
