"""The index of an output folder: which versions of its files were last fetched and stored.

The supervisor and the job's process share it, under a lock.
"""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel, TypeAdapter

from shoal.storage.stores import FileVersion

_VERSIONS = TypeAdapter(dict[str, FileVersion])


class FolderIndex(BaseModel):
    """Its keys are the files' names in storage."""

    kept: list[str] = []
    """The paths in the working folder that are kept besides `output`."""
    synced: dict[str, FileVersion] = {}
    """Each local file as it was when it was unpacked, fetched or stored."""
    put: dict[str, FileVersion] = {}
    """The versions in storage that came from this folder."""
    fetched: dict[str, FileVersion] = {}
    """The versions that this folder took from storage, and has not replaced there since."""
    displacing: list[str] = []
    """Local files that do not continue their stored versions, which are therefore to be kept beside them."""
    logs: dict[str, tuple[int, int]] = {}
    """The size of each log that was being written at the last look, and a checksum of how it ended."""
    attempt: int = 0
    resumable: bool = False
    """The script is expected to write its saved state anew after each start."""
    has_loop: bool = False
    joined_ns: int | None = None
    """When the command made its first `Loop`."""
    claim: str | None = None
    """The token that this worker left in storage when it began to lead."""
    warnings: list[str] = []
    """Warnings for the job's events, which wait here until storing has succeeded."""

    def has_put(self, name: str, stored: FileVersion) -> bool:
        """Whether this version came from this folder. A new version's time is unknown until it is listed."""
        return self.put.get(name) in (stored, FileVersion(stored.size))


def read_index(scratch: Path) -> FolderIndex:
    try:
        return FolderIndex.model_validate_json((scratch / "stored.json").read_bytes())
    except FileNotFoundError:
        return FolderIndex()


@contextmanager
def locked_index(scratch: Path) -> Iterator[FolderIndex]:
    """Locks the index and saves its changes, even after an error: files that were moved stay moved."""
    with (scratch / "stored.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        index = read_index(scratch)
        before = index.model_dump_json()
        try:
            yield index
        finally:
            try:
                if (after := index.model_dump_json()) != before:
                    # The job's process may be killed at any moment, and its supervisor needs the index.
                    (scratch / "stored.draft").write_text(after, encoding="utf-8")
                    (scratch / "stored.draft").replace(scratch / "stored.json")
            finally:
                # Closing would not unlock it if the script has forked meanwhile.
                fcntl.flock(lock, fcntl.LOCK_UN)


def read_uploaded(scratch: Path) -> dict[str, FileVersion]:
    """The files that came with the job, by their paths in its working folder."""
    try:
        return _VERSIONS.validate_json((scratch / "uploaded.json").read_bytes())
    except FileNotFoundError:
        return {}


def write_uploaded(scratch: Path, versions: dict[str, FileVersion]) -> None:
    (scratch / "uploaded.json").write_bytes(_VERSIONS.dump_json(versions))
