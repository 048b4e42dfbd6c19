"""Finds the output files that SIGTERM would leave half written, such as a model that is being saved."""

import time
from collections.abc import Iterable
from pathlib import Path

_RECENT_S = 2.0
_APPENDED_RECORDS = ("tfevents", ".wandb")
"""Marks in the names of binary files that are open all the time, and are readable wherever they end."""


def unfinished(open_for_writing: Iterable[Path], roots: list[Path]) -> list[Path]:
    """Those of the open files that are among the outputs, have changed of late, and are not logs."""
    kept = [root.resolve() for root in roots]
    return [path for path in open_for_writing if any(map(path.is_relative_to, kept)) and _is_unfinished(path)]


def _is_unfinished(path: Path) -> bool:
    if any(mark in path.name for mark in _APPENDED_RECORDS):
        return False
    try:
        if time.time() - path.stat().st_mtime > _RECENT_S:
            return False
        with path.open("rb") as file:
            beginning = file.read(1 << 16)
    except OSError:
        return False
    return b"\0" in beginning or b"\n" not in beginning
