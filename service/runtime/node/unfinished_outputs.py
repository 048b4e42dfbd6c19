"""What SIGTERM can cost a script: a model that is half written, or one that it never came to save."""

import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

_RECENT_S = 2.0
_FILE_CLOCK_LAG_S = 0.02
_APPENDED_RECORDS = ("tfevents", ".wandb")
"""Marks in the names of binary files that are open all the time, and are readable wherever they end."""


def unfinished(open_for_writing: Iterable[Path], roots: list[Path]) -> list[Path]:
    """Those of the open files that are among the outputs, have changed of late, and are not logs."""
    kept = [root.resolve() for root in roots]
    return [path for path in open_for_writing if any(map(path.is_relative_to, kept)) and _is_unfinished(path)]


def warn_if_nothing_saved(outputs: Callable[[], Iterable[str]], warn: Callable[[str], None]) -> None:
    with suppress(OSError):
        if all(map(_is_appended, outputs())):
            warn(
                "The script was stopped before it had saved anything that is kept. Have it save its model "
                "whenever it reports or gets SIGTERM, in ./output or under the spec's `outputs`."
            )


def unsaved_warning(outputs: Callable[[], Mapping[str, Path]], asked_at: float) -> str | None:
    """Says so if no output has been written since the script was asked to save."""
    with suppress(OSError):
        written_at = (path.stat().st_mtime for name, path in outputs().items() if not _is_appended(name))
        if max(written_at, default=0) < asked_at - _FILE_CLOCK_LAG_S:
            return (
                "The script saved nothing when it was stopped, so its work since any earlier save is lost. "
                "Have it save when it gets SIGTERM, in ./output or under the spec's `outputs`."
            )
    return None


def _is_appended(name: str) -> bool:
    return any(mark in name for mark in _APPENDED_RECORDS)


def _is_unfinished(path: Path) -> bool:
    if _is_appended(path.name):
        return False
    try:
        if time.time() - path.stat().st_mtime > _RECENT_S:
            return False
        with path.open("rb") as file:
            beginning = file.read(1 << 16)
    except OSError:
        return False
    return b"\0" in beginning or b"\n" not in beginning
