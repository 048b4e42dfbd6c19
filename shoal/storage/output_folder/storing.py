"""Brings storage up to date with what a script has changed in its folder."""

import itertools
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import BinaryIO, Literal

from shoal.storage.output_folder import growing_logs
from shoal.storage.output_folder.index import FolderIndex
from shoal.storage.output_folder.layout import Layout, version_of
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
    layout: Layout
    scratch: Path
    index: FolderIndex
    script: ScriptState
    still_wanted: Callable[[], bool]

    def run(self) -> None:
        index, local = self.index, self.layout.files()
        changed = [name for name, (_, version) in local.items() if version != index.synced.get(name)]
        deleted = index.synced.keys() - local.keys()
        if not changed and not deleted:
            return
        listing = self.files.listing()
        protected = self._protected(listing)
        complete = True
        for path in self.layout.kept:  # Whoever fetches the files must know where they belong.
            if any(PurePosixPath(name).is_relative_to(path) for name in changed):
                self.files.record_kept_path(path)
        for name in _in_the_way(deleted - protected, changed):
            self._delete(name)
            deleted.remove(name)
        # Oldest first, so that a script which is started again can still find its newest file by date.
        for name in sorted(set(changed) - protected, key=lambda name: local[name][1].modified_ns):
            if not (self.still_wanted() and self._store(name, *local[name], listing)):
                complete &= name in listing
        # A script deletes an old checkpoint once it has a new one, so storage must have the new one first.
        for name in deleted - protected:
            if complete and self.still_wanted():
                self._delete(name)
        if any(not stored.modified_ns for stored in index.put.values()):
            index.put |= {name: new for name, new in self.files.listing().items() if index.has_put(name, new)}

    def _delete(self, name: str) -> None:
        self.files.delete(name)
        del self.index.synced[name]
        self.index.put.pop(name, None)
        self.index.fetched.pop(name, None)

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
        growing = self.script == "running" and not _is_settled(version)
        if growing:
            opened = growing_logs.open_so_far(name, path, self.scratch, self.index)
        else:
            opened = self._open_if_whole(path, version)
        with opened as source:
            if source is None:
                return False
            if growing:  # With no time, it still counts as changed.
                version = FileVersion(os.fstat(source.fileno()).st_size)
                shorter = name in listing and version.size < listing[name].size
            displaces = name in listing and name in self.index.displacing
            # The size of a saved state varies a little from one save to the next.
            begun_again = shorter and not (self.index.resumable and 2 * version.size > listing[name].size)
            if (begun_again or displaces) and name in self.index.fetched:
                self._keep_beside(name, listing)
            self.files.put(name, source)
        self.index.synced[name], self.index.put[name] = version, FileVersion(version.size)
        self.index.fetched.pop(name, None)
        return True

    @contextmanager
    def _open_if_whole(self, path: Path, version: FileVersion) -> Iterator[BinaryIO | None]:
        with ExitStack() as stack:
            whole: BinaryIO | None = None
            with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
                if self.script != "running":
                    whole = stack.enter_context(path.open("rb"))
                else:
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


def _in_the_way(deleted: set[str], changed: list[str]) -> set[str]:
    """The deleted files that have become folders, or whose folders have become files."""
    if not deleted:
        return set()
    files = set(map(PurePosixPath, changed))
    folders = {parent for path in files for parent in path.parents}
    paths = {name: PurePosixPath(name) for name in deleted}
    return {name for name, path in paths.items() if path in folders or not files.isdisjoint(path.parents)}


def _is_settled(version: FileVersion) -> bool:
    return time.time() - version.modified_ns / 1e9 >= SETTLED_S
