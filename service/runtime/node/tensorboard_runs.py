"""Finds the TensorBoard runs among a command's outputs, and names their scalars."""

import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

from shoal import reporting
from shoal.service.coordinator.supervision import ScriptReport
from shoal.service.runtime.node.event_file import Damaged, EventFile

MOST_FILES = 1000
_SPLIT = re.compile(r"train(ing)?|val(id|idation)?|eval(uation)?|test(ing)?|dev", re.IGNORECASE)
_MOST_CURVES = 10 * reporting.MOST_NAMES
_PLACEHOLDER = {"hp_metric": -1}
"""Lightning writes this before it trains, only so that TensorBoard shows the hyperparameters."""
_HEAD_START_S = 60.0
"""More than the command can have run before its files are first looked for."""


class TensorBoardRuns:
    """`outputs` lists the files that the command has written, by their names among the job's outputs."""

    def __init__(self, outputs: Callable[[], Mapping[str, Path]]) -> None:
        self._outputs = outputs
        self._since = time.time() - _HEAD_START_S
        self._files: dict[PurePosixPath, EventFile] = {}
        self._runs: set[PurePosixPath] = set()
        """The folders that hold event files."""
        self._names: dict[tuple[PurePosixPath, str], str] = {}
        """Each curve's name, by its run and tag."""
        self._taken: set[str] = set()

    def read(self, warn: Callable[[str], None], seconds: float) -> Iterator[ScriptReport]:
        """The scalars that are new. Those that would take longer than `seconds` wait for the next call."""
        with suppress(OSError):  # The script is rearranging its folders.
            self._find_files(warn)
        deadline_s = time.monotonic() + seconds
        for path, file in sorted(self._files.items()):
            try:
                for step, scalars in file.read():
                    # A negative step is read as a huge one.
                    if scalars and scalars != _PLACEHOLDER and step <= reporting.LAST_STEP:
                        values = {self._name(path.parent, tag): value for tag, value in scalars.items()}
                        yield ScriptReport(str(path)[-100:], "tensorboard", step, values)
                    if time.monotonic() > deadline_s:
                        warn("The script wrote to TensorBoard faster than its files could be read.")
                        break
            except Damaged:
                warn(f"The TensorBoard file {str(path)!r:.300} is damaged, so its curves end early.")
            except OSError:
                continue  # The script has moved or deleted it.

    def _find_files(self, warn: Callable[[str], None]) -> None:
        for name, local in self._outputs().items():
            if "tfevents" in local.name and (path := PurePosixPath(name)) not in self._files:
                if len(self._files) == MOST_FILES:
                    warn(f"Only the first {MOST_FILES:,} TensorBoard files become curves.")
                    return
                self._files[path] = EventFile(local, self._since)
                self._runs.add(path.parent)

    def _name(self, run: PurePosixPath, tag: str) -> str:
        """The tag alone where it can be, since a run's folder is often named after the time or the trial."""
        if (run, tag) not in self._names and len(self._names) < _MOST_CURVES:
            name = self._usual_name(run, tag)
            self._names[run, tag] = name = f"{run}/{tag}" if name in self._taken else name
            self._taken.add(name)
        return self._names.get((run, tag), "")

    def _usual_name(self, run: PurePosixPath, tag: str) -> str:
        outer = next((folder for folder in run.parents if folder in self._runs), None)
        # `add_scalars("loss", {"val": ...})` writes the tag `loss` to an inner run, `loss_val` or `loss/val`.
        if outer and (inner := str(run.relative_to(outer))).replace("/", "_").startswith(
            f"{tag}_".replace("/", "_")
        ):
            return f"{tag}/{inner[len(tag) + 1 :]}"
        if _SPLIT.fullmatch(run.name) and not tag.startswith(f"{run.name}/"):
            return f"{run.name}/{tag}"
        return tag
