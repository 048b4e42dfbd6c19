"""Keeps Gloo's threads from aborting a worker that has finished.

Such a thread frees a collective's tensors after it has woken the script, and needs the GIL for that. If
Python has begun to shut down by then, it ends the thread inside a C++ destructor, which aborts the process.
"""

import time
from pathlib import Path

_PATIENCE_S = 10


def wait_for_gloo_threads() -> None:
    """Frees the GIL until none of them has work. torch offers no way to ask, so this asks Linux."""
    deadline_s = time.monotonic() + _PATIENCE_S
    while time.monotonic() < deadline_s:
        time.sleep(0.01)
        if not any(map(_is_busy_for_gloo, Path("/proc/self/task").glob("*"))):
            return


def _is_busy_for_gloo(thread: Path) -> bool:
    try:
        status = (thread / "stat").read_bytes()
    except OSError:  # It has ended.
        return False
    return b"(pt_gloo_runloop) " in status and b"(pt_gloo_runloop) S" not in status
