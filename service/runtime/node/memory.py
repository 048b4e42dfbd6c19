"""Finds out whether a command's SIGKILL came from the kernel's out-of-memory killer.

Linux counts such kills for each control group, and names the victim only in a log that needs privileges. So a
kill is put down to a command if its own group's count rose, and the command was dying when that was seen.
"""

import math
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

_DYING_S = 30.0
"""A large process takes a while to die."""


class MemoryKills:
    def __init__(self, root: Path = Path("/")) -> None:
        self._counter = next((file for file in _counters(root) if _count(file) is not None), None)
        self._count = _count(self._counter) or 0
        self._killed_at_s = -math.inf
        self._lock = threading.Lock()

    def poll(self, is_dying: Callable[[], bool]) -> None:
        """Reads the kernel's count. Call it often: a kill that the command outlives hit another process."""
        with self._lock:
            if (count := _count(self._counter) or 0) > self._count:
                self._count = count
                if is_dying():
                    self._killed_at_s = time.monotonic()

    def caused_the_end(self) -> bool:
        """Whether the command that SIGKILL has just ended was out of memory."""
        self.poll(lambda: True)
        return time.monotonic() - self._killed_at_s < _DYING_S


def _counters(root: Path) -> Iterator[Path]:
    """From this process's own control group outwards. In a container, only the outer paths may exist."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            for folder in (Path(group.lstrip("/")), *Path(group.lstrip("/")).parents):
                if not controllers:
                    yield root / "sys/fs/cgroup" / folder / "memory.events"
                elif "memory" in controllers.split(","):  # Version 1 of control groups.
                    yield root / "sys/fs/cgroup/memory" / folder / "memory.oom_control"
    yield root / "proc/vmstat"


def _count(counter: Path | None) -> int | None:
    with suppress(OSError):
        if counter and (found := re.search(r"^oom_kill (\d+)", counter.read_text(), re.MULTILINE)):
            return int(found[1])
    return None
