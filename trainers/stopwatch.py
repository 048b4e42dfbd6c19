"""Measures where a worker's time goes."""

import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from shoal.protocol.messages import Activity

# torch's type stubs leave out the signatures of streams and events.
cuda: Any = torch.cuda


class Stopwatch:
    """Charges each moment of the training thread to one activity.

    A GPU runs behind that thread, which then waits for it in whatever comes next. So there the moments are
    events among the GPU's work, and each stretch is charged once the GPU has been through it.
    """

    def __init__(self, device: torch.device | None = None) -> None:
        self._gpu = device if device and device.type == "cuda" else None
        self._activity: Activity | None = None
        self._since = self._now()
        self._stretches: deque[tuple[Activity, Any, Any]] = deque()
        self._seconds: defaultdict[Activity, float] = defaultdict(float)

    def switch(self, activity: Activity | None) -> None:
        now = self._now()
        if self._activity and self._gpu:
            self._stretches.append((self._activity, self._since, now))
        elif self._activity:
            self._seconds[self._activity] += now - self._since
        self._activity, self._since = activity, now

    def lap(self) -> None:
        """Ends a stretch, so that a wait for the device that is about to come lets `take` count it."""
        self.switch(self._activity)

    def rename(self, activity: Activity) -> None:
        """Charges the time since the last switch to this activity instead."""
        self._activity = activity

    @contextmanager
    def during(self, activity: Activity) -> Iterator[None]:
        interrupted = self._activity
        self.switch(activity)
        try:
            yield
        finally:
            self.switch(interrupted)

    def take(self) -> dict[Activity, float]:
        """Returns the seconds spent on each activity since the last call. It never waits for the device."""
        self.lap()
        while self._stretches and all(event.query() for event in self._stretches[0][1:]):
            activity, start, end = self._stretches.popleft()
            # A script that changes streams can have them in the wrong order.
            self._seconds[activity] += max(0.0, start.elapsed_time(end) / 1000)
        seconds, self._seconds = self._seconds, defaultdict(float)
        return dict(seconds)

    def _now(self) -> Any:
        if self._gpu is None:
            return time.monotonic()
        return cuda.current_stream(self._gpu).record_event(cuda.Event(enable_timing=True))
