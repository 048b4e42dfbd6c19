"""Work that recurs on a thread of its own, and goes on whatever fails."""

import logging
import threading
import time
from collections.abc import Callable

from shoal.errors import ShoalError
from shoal.service.db.leader import Deposed
from shoal.service.telemetry import prometheus

_SHORTEST_REST_S = 0.02
_LONGEST_REST_S = 5.0
_GLANCE_S = 0.1
_log = logging.getLogger(__name__)


class PeriodicTask:
    """Runs `every_s`, and sooner when `wake` is set."""

    def __init__(
        self, name: str, work: Callable[[], None], every_s: float, wake: threading.Event | None = None
    ) -> None:
        self.error: str | None = None
        """Why it failed the last time, if it did."""
        self._name = name
        self._work = work
        self._every_s = every_s
        self._wake = wake or threading.Event()
        self._failures = prometheus.failures.labels(name)
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._repeat, name=name, daemon=True)

    def run_once(self) -> None:
        """An error is logged unless it is the last one again."""
        self._wake.clear()
        message = None
        try:
            self._work()
        except Deposed:
            pass
        except Exception as error:
            self._failures.inc()
            is_known = isinstance(error, ShoalError)
            message = str(error) if is_known else f"The {self._name} failed: {type(error).__name__}."
            if message != self.error:
                _log.error("%s", message, exc_info=not is_known)
        self.error = message

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._wake.set()

    def join(self, deadline: float) -> None:
        if self._thread.is_alive():
            self._thread.join(deadline - time.monotonic())

    def _repeat(self) -> None:
        while not self._stopping.is_set():
            self._wake.wait(self._every_s)
            if self._stopping.is_set():
                return
            cpu_before_s = time.thread_time()
            self.run_once()
            ended, cpu_s = time.monotonic(), time.thread_time() - cpu_before_s
            # However many requests wake it, they get as much of the interpreter, and of SQLite, as it does.
            self._stopping.wait(min(max(cpu_s, _SHORTEST_REST_S), self._every_s))
            self._give_way(until=ended + min(7 * cpu_s, _LONGEST_REST_S))

    def _give_way(self, until: float) -> None:
        """Waits while other threads keep the interpreter busy. A long turn would all but stop them."""
        while time.monotonic() + _GLANCE_S < until:
            before = time.process_time()
            if self._stopping.wait(_GLANCE_S) or time.process_time() - before < _GLANCE_S / 2:
                return
