"""Decides when an output folder's files are fetched and stored."""

import os
import time
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from shoal.protocol.worker_settings import WorkerSettings, read_worker_settings
from shoal.storage.output_folder import open_files
from shoal.storage.output_folder.discarded import discard_warning
from shoal.storage.output_folder.fetching import fetch_files
from shoal.storage.output_folder.index import (
    FolderIndex,
    locked_index,
    read_index,
    read_uploaded,
    write_uploaded,
)
from shoal.storage.output_folder.layout import Layout, files_under
from shoal.storage.output_folder.stored_files import LeaderClaim, StoredFiles
from shoal.storage.output_folder.storing import ScriptState, StoringPass

MOST_KEPT = 1000


def keep_output(path: str | os.PathLike[str]) -> bool:
    """Keeps a folder or a file with the job, as `outputs` in its spec would, and returns whether it can.

    Outside Shoal it does nothing. The job is warned of a path that lies outside its working folder.
    """
    settings = read_worker_settings()
    return OutputFolder.of_worker(settings).keep(os.fspath(path)) if settings else False


@dataclass(frozen=True)
class OutputFolder:
    """A folder that a job writes its results to, and that is mirrored in storage with the other kept paths.

    An elastic job has a folder for each worker, and storage mirrors the leader's. A sharded block
    has a folder on each node, and storage mirrors all of the leading block's. So it does for the one block
    of a job that is not elastic.
    Methods raise `OSError` while storage is away, and may be called again.
    """

    path: Path
    scratch: Path
    """The folder that holds the index of what has been fetched and stored."""
    storage_url: str
    job_id: str
    elastic: bool
    work: Path
    """The working folder, in which the other kept paths lie."""

    # For the job's own process.

    @classmethod
    def of_worker(cls, settings: WorkerSettings) -> Self:
        scratch = settings.output_scratch or settings.output_dir.parent
        scratch.mkdir(parents=True, exist_ok=True)
        work = settings.work_dir or settings.output_dir.parent
        return cls(settings.output_dir, scratch, settings.storage, settings.job_id, settings.elastic, work)

    def keep(self, path: str) -> bool:
        place, work = Path(os.path.realpath(os.path.expanduser(path))), self.work.resolve()
        if place.is_relative_to(self.path.resolve()):
            return True
        with locked_index(self.scratch) as index:
            if "://" in path or not place.is_relative_to(work):
                reason = "it is outside the job's working folder. Use a relative path to have it kept"
            elif not (name := str(place.relative_to(work))).isprintable():
                reason = "its name is not printable text"
            elif len(index.kept) >= MOST_KEPT and not self._layout(index).is_kept(name):
                reason = f"a job can keep at most {MOST_KEPT:,} paths"
            else:
                self._add(index, [name])
                return True
            warning = f"What the job writes to {path!r:.300} is not kept with its outputs, because {reason}."
            if warning not in index.warnings:
                index.warnings.append(warning)
            return False

    def follow(self) -> None:
        """Records that the command has a `Loop`, and does not lead."""
        if self.elastic:
            with locked_index(self.scratch) as index:
                index.has_loop, index.claim = True, None
                index.joined_ns = index.joined_ns or time.time_ns()

    def fetch(self) -> None:
        """Downloads the stored files into the folder."""
        if self.elastic:
            with locked_index(self.scratch) as index:
                self._fetch(self._stored(), index)

    def lead(self, block: str | None = None) -> None:
        """Downloads the stored files, and makes storage mirror this folder from now on.

        Each worker of a sharded block calls it, with the block's name, so that their folders lead together.
        """
        if self.elastic:
            stored = self._stored()
            with locked_index(self.scratch) as index:
                token = f"{index.attempt} {block}" if block else uuid.uuid4().hex
                if index.claim == token:
                    return
                last = stored.read_claim()
                first_led_ns = last.first_led_ns if last else time.time_ns()
                self._fetch(stored, index, first_led_ns)
                stored.write_claim(LeaderClaim(attempt=index.attempt, token=token, first_led_ns=first_led_ns))
                index.has_loop, index.claim = True, token

    def store_now(self) -> list[str]:
        """Stores what has changed while the script waits, and returns warnings for the job's events."""
        if not self.elastic:
            return []  # The node's other workers share the folder, and may be writing to it.
        open_files.flush(*self.roots())
        return self.store("idle")

    # For the supervisor.

    def lay_out(
        self, attempt: int, *, may_lead: bool, kept: Iterable[str] = (), resumable: bool = False
    ) -> None:
        """Prepares the folder before the command starts. It may hold files that came with the upload.

        The other kept paths are not made, since a script may insist on making its folder itself.
        """
        self.path.mkdir(exist_ok=True)
        stored = self._stored()
        claim = stored.read_claim()
        with locked_index(self.scratch) as index:
            uploaded = files_under(self.work, self.work)
            write_uploaded(self.scratch, {name: version for name, (_, version) in uploaded.items()})
            fresh = FolderIndex(kept=Layout(self.path, self.work, kept).kept)
            fresh.synced = {name: version for name, (_, version) in self._layout(fresh).files().items()}
            # A worker that joins a leader should not wait for files. It gets them if it takes over.
            if claim is None or (may_lead and claim.attempt != attempt):
                self._fetch(stored, fresh)
            index.kept, index.attempt, index.resumable = fresh.kept, attempt, resumable
            index.synced, index.fetched = fresh.synced, fresh.fetched

    def roots(self) -> list[Path]:
        """The output folder and the other kept paths, which may be files or may not exist yet."""
        return self._layout(read_index(self.scratch)).roots

    def own_files(self) -> dict[str, Path]:
        """The kept files that the command has made or changed, by their names in storage."""
        index = read_index(self.scratch)
        return {
            name: path
            for name, (path, version) in self._layout(index).files().items()
            if name in index.put or version != index.synced.get(name)
        }

    def has_loop(self) -> bool:
        """Whether an elastic job's command has made a `Loop`."""
        return read_index(self.scratch).has_loop

    def store(self, script: ScriptState, still_wanted: Callable[[], bool] = lambda: True) -> list[str]:
        """Brings storage up to date with the folder, and returns warnings for the job's events."""
        with locked_index(self.scratch) as index:
            StoringPass(self._stored(), self._layout(index), self.scratch, index, script, still_wanted).run()
            warnings, index.warnings = index.warnings, []
            return warnings

    def discard_warning(self, outputs: list[str]) -> str | None:
        """Names the large files that the command wrote and that are not kept. `outputs` is the spec's."""
        index = read_index(self.scratch)
        if index.has_loop and not index.claim:
            return None  # The leader's files are the job's, and each follower would repeat its warning.
        uploaded = set(read_uploaded(self.scratch).values())
        return discard_warning(self.work, self._layout(index), uploaded, outputs)

    def missing_warning(self, outputs: list[str]) -> str | None:
        """Names the paths of the spec's `outputs` that the command has not made, as after a typo."""
        index = read_index(self.scratch)
        missing = [repr(path) for path in outputs if not (self.work / path).exists()]
        if not missing or (index.has_loop and not index.claim):
            return None
        return (
            f"`outputs` names {', '.join(missing):.1000}, but the script left no such file or folder "
            "in its working folder, so nothing is kept from there."
        )

    def _fetch(self, stored: StoredFiles, index: FolderIndex, first_led_ns: int = 0) -> None:
        listing = stored.listing()  # First, since a path is recorded before its files are stored.
        self._add(index, stored.kept_paths())
        fetch_files(stored, listing, self._layout(index), self.scratch, index, first_led_ns)

    def _add(self, index: FolderIndex, paths: list[str]) -> None:
        before, after = self._layout(index), Layout(self.path, self.work, [*index.kept, *paths])
        if after.kept != before.kept:
            index.kept, uploaded = after.kept, read_uploaded(self.scratch)
            unchanged = {name: now for name, (_, now) in after.files().items() if now == uploaded.get(name)}
            index.synced = unchanged | index.synced

    def _layout(self, index: FolderIndex) -> Layout:
        return Layout(self.path, self.work, index.kept)

    def _stored(self) -> StoredFiles:
        return StoredFiles(self.storage_url, self.job_id)
