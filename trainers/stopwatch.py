"""Measures where a worker's time goes."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from shoal.protocol.messages import Activity


class Stopwatch:
    """Charges each moment of the training thread to one activity."""

    def __init__(self) -> None:
        self._activity: Activity | None = None
        self._since = time.monotonic()
        self._seconds: defaultdict[Activity, float] = defaultdict(float)

    def switch(self, activity: Activity | None) -> None:
        now = time.monotonic()
        if self._activity:
            self._seconds[self._activity] += now - self._since
        self._activity, self._since = activity, now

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
        """Returns the seconds spent on each activity since the last call."""
        self.switch(self._activity)
        seconds, self._seconds = self._seconds, defaultdict(float)
        return dict(seconds)
