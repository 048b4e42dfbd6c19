"""Brings storage up to date with what a script has changed in its folder."""

import itertools
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal

from shoal.storage.output_folder.index import FolderIndex, local_files, version_of
from shoal.storage.output_folder.stored_files import StoredFiles
from shoal.storage.stores import FileVersion

SETTLED_S = 5.0
"""A file that has changed more lately than this may be half written, unless the script is idle."""

ScriptState = Literal["running", "idle", "succeeded", "killed"]
"""An idle script waits for its files to be stored, has failed, or has exited when it was told to."""


@dataclass(frozen=True)
class StoringPass:
    """One upload of a folder's changes. Unchanged files are skipped, lest they undo another node's work."""

    files: StoredFiles
    folder: Path
    scratch: Path
    index: FolderIndex
    script: ScriptState
    still_wanted: Callable[[], bool]

    def run(self) -> None:
        index, local = self.index, local_files(self.folder)
        changed = [name for name, (_, version) in local.items() if version != index.synced.get(name)]
        deleted = index.synced.keys() - local.keys()
        if not changed and not deleted:
            return
        listing = self.files.listing()
        protected = self._protected(listing)
        complete = True
        # Oldest first, so that a script which is started again can still find its newest file by date.
        for name in sorted(set(changed) - protected, key=lambda name: local[name][1].modified_ns):
            if not (self.still_wanted() and self._store(name, *local[name], listing)):
                complete &= name in listing
        # A script deletes an old checkpoint once it has a new one, so storage must have the new one first.
        for name in deleted - protected:
            if complete and self.still_wanted():
                self.files.delete(name)
                del index.synced[name]
                index.put.pop(name, None)
                index.fetched.pop(name, None)
        if any(not stored.modified_ns for stored in index.put.values()):
            index.put |= {name: new for name, new in self.files.listing().items() if index.has_put(name, new)}

    def _protected(self, listing: dict[str, FileVersion]) -> set[str]:
        """The stored files to leave alone. Once a job has a leader, others may change only their own."""
        claim = self.files.read_claim()
        if claim.token == self.index.claim if claim else not self.index.has_loop:
            return set()
        # A script may find its model trained, and need no `Loop`. One that was cut short does not count.
        without_a_loop = self.script == "succeeded" and not self.index.has_loop
        if without_a_loop and claim and claim.attempt < self.index.attempt:
            return set()
        return {name for name, stored in listing.items() if not self.index.has_put(name, stored)}

    def _store(self, name: str, path: Path, version: FileVersion, listing: dict[str, FileVersion]) -> bool:
        shorter = name in listing and version.size < listing[name].size
        if shorter and self.script == "killed" and not _is_settled(version):
            self.index.warnings.append(
                f"The script was killed just after it shortened the output file {name}. "
                "The file may be half written, so the stored version is kept."
            )
            return False
        with self._open_if_whole(path, version) as source:
            if source is None:
                return False
            displaces = name in listing and name in self.index.displacing
            if (shorter or displaces) and name in self.index.fetched:
                self._keep_beside(name, listing)
            self.files.put(name, source)
        self.index.synced[name], self.index.put[name] = version, FileVersion(version.size)
        self.index.fetched.pop(name, None)
        return True

    @contextmanager
    def _open_if_whole(self, path: Path, version: FileVersion) -> Iterator[BinaryIO | None]:
        with ExitStack() as stack:
            whole: BinaryIO | None = None
            with suppress(FileNotFoundError):
                if self.script != "running":
                    whole = stack.enter_context(path.open("rb"))
                elif _is_settled(version):
                    # The copy is what is stored, since the script may start on the file again at any moment.
                    copy = stack.enter_context(tempfile.TemporaryFile(dir=self.scratch))
                    shutil.copyfileobj(stack.enter_context(path.open("rb")), copy)
                    copy.seek(0)
                    whole = copy if version_of(path) == version else None
            yield whole

    def _keep_beside(self, name: str, listing: dict[str, FileVersion]) -> None:
        # The ending changes, so that a script which looks for `*.pt` does not take it for its own.
        candidates = (f"{name}.earlier-{number}" for number in itertools.count(1))
        kept = next(candidate for candidate in candidates if candidate not in listing)
        with self.files.read(name) as source:
            self.files.put(kept, source)
        del self.index.fetched[name]
        self.index.warnings.append(
            f"After a restart or a change of leader the output file {name} was begun again, so the earlier "
            f"version is kept as {kept}. To continue a file, append to it, or restore the values that it is "
            "written from."
        )


def _is_settled(version: FileVersion) -> bool:
    return time.time() - version.modified_ns / 1e9 >= SETTLED_S
