"""Runs pip, and passes on only as much of its output as a job's log needs."""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SIGN_OF_LIFE_S = 30.0

_INSTALLED = "Successfully installed "
_ALREADY_THERE = "Requirement already satisfied"
_MAY_BREAK_THE_SCRIPT = re.compile(
    r" requires .*, (but you have|which is not installed)|does not provide the extra|is a yanked version"
)


def run_quietly(pip: list[str]) -> int:
    """Returns pip's exit status. A success is summed up, and a failure is printed in full."""
    began_s = time.monotonic()
    with tempfile.NamedTemporaryFile(prefix="pip-output-") as output:
        process = subprocess.Popen(pip, stdout=output, stderr=subprocess.STDOUT)
        while (status := _wait(process, SIGN_OF_LIFE_S)) is None:
            latest = next(reversed(_lines(output.name, finished=False)), "pip has printed nothing yet")
            _print(f"[shoal] Still installing after {time.monotonic() - began_s:.0f} s: {latest.strip()}")
        lines = _lines(output.name, finished=True)
    if status:
        _print("\n".join(lines))
        return status
    for line in filter(_MAY_BREAK_THE_SCRIPT.search, dict.fromkeys(lines)):
        _print(f"[shoal] pip warns: {line.removeprefix('WARNING: ')}")
    installed = (line for line in reversed(lines) if line.startswith(_INSTALLED))
    outcome = next(installed, "The node has all the requirements already")
    _print(f"[shoal] {outcome} ({time.monotonic() - began_s:.0f} s).")
    return 0


def _wait(process: subprocess.Popen[bytes], timeout_s: float) -> int | None:
    try:
        return process.wait(timeout_s)
    except subprocess.TimeoutExpired:
        return None


def _lines(path: str, *, finished: bool) -> list[str]:
    """What pip has printed, apart from its line for each package that the node has."""
    *lines, rest = Path(path).read_text(encoding="utf-8", errors="replace").split("\n")
    # A line that is only half written may end within a secret, which would then not be masked.
    lines += [rest] if finished else []
    return [line for line in lines if line.strip() and not line.startswith(_ALREADY_THERE)]


def _print(text: str) -> None:
    """In UTF-8 whatever the node's locale, since the log is read as that."""
    sys.stdout.buffer.write(f"{text}\n".encode())
    sys.stdout.buffer.flush()
