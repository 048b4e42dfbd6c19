"""The index of an output folder: which versions of its files were last fetched and stored.

The supervisor and the job's process share it, under a lock.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import BaseModel

from shoal.storage.stores import FileVersion


class FolderIndex(BaseModel):
    """Its keys are the files' paths in the folder, which are also their names in storage."""

    synced: dict[str, FileVersion] = {}
    """Each local file as it was when it was unpacked, fetched or stored."""
    put: dict[str, FileVersion] = {}
    """The versions in storage that came from this folder."""
    fetched: dict[str, FileVersion] = {}
    """The versions that this folder took from storage, and has not replaced there since."""
    displacing: list[str] = []
    """Local files that do not continue their stored versions, which are therefore to be kept beside them."""
    attempt: int = 0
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


def local_files(folder: Path) -> dict[str, tuple[Path, FileVersion]]:
    """Each file's path and version, by its name in storage, which is always valid text."""
    files = {}
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with suppress(FileNotFoundError):
                if path.is_file():
                    name = os.fsencode(path.relative_to(folder)).decode(errors="replace")
                    files[name] = path, version_of(path)
    return files


def version_of(path: Path) -> FileVersion:
    status = path.stat()
    return FileVersion(status.st_size, status.st_mtime_ns)
