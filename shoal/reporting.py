"""`shoal.report`, for any script. It is imported with `shoal`, and so uses only the standard library.

A report is one line of JSON, appended to a file that the worker's supervisor follows. An append is atomic,
takes no lock and waits for no reader, so it is safe in any thread, child process or signal handler.
"""

import json
import math
import os
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import SupportsFloat, SupportsInt

VARIABLE = "SHOAL_REPORTS"
"""Names the file. Outside Shoal it is not set."""
FORMAT = 1
LONGEST_NAME = 200
MOST_NAMES = 1000
LAST_STEP = 2**53

_Thread = tuple[int, int]
_sessions: dict[_Thread, Callable[[dict[str, float]], None]] = {}


def report(
    *, step: SupportsInt | None = None, total_steps: SupportsInt | None = None, **values: SupportsFloat
) -> None:
    """Records numbers for the job's curves, stop rule and search. Outside Shoal it only checks them.

    `step` is whatever the script counts, such as epochs or batches. Without it, a value comes one step after
    its name's last, or at step 1. With `total_steps` the job shows its progress and time left. What several
    ranks report at one step is averaged. With a `Loop`, values are recorded at the job's position instead.
    """
    numbers = checked_values(values)
    place = {"step": _checked_count("step", step, 0), "total": _checked_count("total_steps", total_steps, 1)}
    thread = _this_thread()
    if session := _sessions.get(thread):
        session(numbers)
    elif path := os.environ.get(VARIABLE):
        writer = {"rank": os.environ.get("RANK", ""), "writer": "{}/{}".format(*thread)}
        line = json.dumps({"format": FORMAT, **writer, **place, "values": numbers})
        # A full disk must not end training. The first line end parts this from a line that one cut short.
        with suppress(OSError), open(path, "ab", buffering=0) as file:
            file.write(f"\n{line}\n".encode())


def send_to_session(session: Callable[[dict[str, float]], None]) -> None:
    """From now on this thread's reports go to its session, which knows the job's exact position."""
    _sessions[_this_thread()] = session


def is_metric_name(name: str) -> bool:
    return name.isprintable() and 0 < len(name) <= LONGEST_NAME


def checked_values(values: Mapping[str, SupportsFloat]) -> dict[str, float]:
    """The values as floats. NaN and the infinities are values like any other."""
    if len(values) > MOST_NAMES:
        raise ValueError(f"A report has at most {MOST_NAMES} metrics, not {len(values)}")
    numbers = {}
    for name, value in values.items():
        if not is_metric_name(name):
            raise ValueError(f"A metric's name has 1 to {LONGEST_NAME} printable characters: {name!r}")
        if (number := _as_float(value)) is None:
            raise TypeError(f"The metric {name!r} must be one number, not {value!r:.80}")
        numbers[name] = number
    return numbers


def _checked_count(name: str, count: object, least: int) -> int | None:
    if count is None:
        return None
    number = _as_float(count)
    if number is None or not least <= number <= LAST_STEP or number != math.floor(number):
        raise ValueError(f"{name} must be a whole number from {least} to 2**53, not {count!r:.80}")
    return int(number)


def _as_float(value: object) -> float | None:
    """`item` takes the one number out of a NumPy, torch or JAX array of any shape, with a gradient or not."""
    try:
        return float(value.item() if hasattr(value, "item") else value)  # type: ignore[arg-type]
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None


def _this_thread() -> _Thread:
    return os.getpid(), threading.get_native_id()
