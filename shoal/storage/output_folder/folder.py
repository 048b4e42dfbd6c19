"""Decides when an output folder's files are fetched and stored."""

import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from shoal.protocol.worker_settings import WorkerSettings
from shoal.storage.output_folder import open_files
from shoal.storage.output_folder.fetching import fetch_files
from shoal.storage.output_folder.index import FolderIndex, local_files, locked_index, read_index
from shoal.storage.output_folder.stored_files import LeaderClaim, StoredFiles
from shoal.storage.output_folder.storing import ScriptState, StoringPass


@dataclass(frozen=True)
class OutputFolder:
    """A folder that a job writes its results to, and that is mirrored in storage.

    An elastic job has a folder for each worker, and storage mirrors the leader's. A job that is not
    elastic has a folder for each node, and storage mirrors them all.
    Methods raise `OSError` while storage is away, and may be called again.
    """

    path: Path
    scratch: Path
    """The folder that holds the index of what has been fetched and stored."""
    storage_url: str
    job_id: str
    elastic: bool

    # For the job's own process.

    @classmethod
    def of_worker(cls, settings: WorkerSettings) -> Self:
        scratch = settings.output_scratch or settings.output_dir.parent
        scratch.mkdir(parents=True, exist_ok=True)
        return cls(settings.output_dir, scratch, settings.storage, settings.job_id, settings.elastic)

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
                fetch_files(self._stored(), self.path, self.scratch, index)

    def lead(self) -> None:
        """Downloads the stored files, and makes storage mirror this folder from now on."""
        if self.elastic:
            stored, token = self._stored(), uuid.uuid4().hex
            with locked_index(self.scratch) as index:
                last = stored.read_claim()
                first_led_ns = last.first_led_ns if last else time.time_ns()
                fetch_files(stored, self.path, self.scratch, index, first_led_ns)
                stored.write_claim(LeaderClaim(attempt=index.attempt, token=token, first_led_ns=first_led_ns))
                index.has_loop, index.claim = True, token

    def store_now(self) -> list[str]:
        """Stores what has changed while the script waits, and returns warnings for the job's events."""
        if not self.elastic:
            return []  # The node's other workers share the folder, and may be writing to it.
        open_files.flush(self.path)
        return self.store("idle")

    # For the supervisor.

    def lay_out(self, attempt: int, *, may_lead: bool) -> None:
        """Prepares the folder before the command starts. It may hold files that came with the upload."""
        self.path.mkdir(exist_ok=True)
        stored = self._stored()
        claim = stored.read_claim()
        with locked_index(self.scratch) as index:
            uploaded = local_files(self.path)
            fresh = FolderIndex(synced={name: version for name, (_, version) in uploaded.items()})
            # A worker that joins a leader should not wait for files. It gets them if it takes over.
            if claim is None or (may_lead and claim.attempt != attempt):
                fetch_files(stored, self.path, self.scratch, fresh)
            index.synced, index.fetched, index.attempt = fresh.synced, fresh.fetched, attempt

    def has_loop(self) -> bool:
        """Whether an elastic job's command has made a `Loop`."""
        return read_index(self.scratch).has_loop

    def store(self, script: ScriptState, still_wanted: Callable[[], bool] = lambda: True) -> list[str]:
        """Brings storage up to date with the folder, and returns warnings for the job's events."""
        with locked_index(self.scratch) as index:
            StoringPass(self._stored(), self.path, self.scratch, index, script, still_wanted).run()
            warnings, index.warnings = index.warnings, []
            return warnings

    def _stored(self) -> StoredFiles:
        return StoredFiles(self.storage_url, self.job_id)
