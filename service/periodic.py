"""Work that recurs on a thread of its own, and goes on whatever fails."""

import logging
import threading
import time
from collections.abc import Callable

from shoal.errors import ShoalError
from shoal.service.db.leader import NotLeader
from shoal.service.telemetry import prometheus

_SHORTEST_PAUSE_S = 0.02
_LONGEST_PAUSE_S = 5.0
_LOAD_SAMPLE_S = 0.1
_log = logging.getLogger(__name__)


class PeriodicTask:
    """Calls `work` every `every_s` seconds, and sooner when `wake` is set."""

    def __init__(
        self, name: str, work: Callable[[], None], every_s: float, wake: threading.Event | None = None
    ) -> None:
        self.error: str | None = None
        """Why the last run failed, if it did."""
        self._name = name
        self._work = work
        self._every_s = every_s
        self._wake = wake or threading.Event()
        self._failures = prometheus.failures.labels(name)
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._repeat, name=name, daemon=True)

    def run_once(self) -> None:
        """Does the work once. An error is logged unless it repeats the previous run's."""
        self._wake.clear()
        message = None
        try:
            self._work()
        except NotLeader:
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
            # However often requests wake the task, they get an equal share of the interpreter and SQLite.
            self._stopping.wait(min(max(cpu_s, _SHORTEST_PAUSE_S), self._every_s))
            self._wait_while_busy(until=ended + min(7 * cpu_s, _LONGEST_PAUSE_S))

    def _wait_while_busy(self, until: float) -> None:
        """Waits while other threads keep the interpreter busy. A long turn would all but stop them."""
        while time.monotonic() + _LOAD_SAMPLE_S < until:
            before = time.process_time()
            if self._stopping.wait(_LOAD_SAMPLE_S) or time.process_time() - before < _LOAD_SAMPLE_S / 2:
                return
