"""What a node remembers of an output folder. The supervisor and the job's process share it, under a lock."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from shoal.storage.stores import Stored


class Mark(NamedTuple):
    """Tells whether a local file has changed."""

    size: int
    modified_ns: int


class Record(BaseModel):
    """Files are named as in storage, by their path in the folder."""

    marks: dict[str, Mark] = {}
    """Each local file as it was when it was unpacked, fetched or stored."""
    put: dict[str, Stored] = {}
    """The versions in storage that came from this folder."""
    fetched: dict[str, Stored] = {}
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
    """They wait here until storing has succeeded."""

    def has_put(self, name: str, stored: Stored) -> bool:
        """Whether this version came from this folder. A new version's time is unknown until it is listed."""
        return self.put.get(name) in (stored, Stored(stored.size, None))


def read_record(scratch: Path) -> Record:
    try:
        return Record.model_validate_json((scratch / "stored.json").read_bytes())
    except FileNotFoundError:
        return Record()


@contextmanager
def locked_record(scratch: Path) -> Iterator[Record]:
    """Saves the caller's changes even if it fails, since the files that it moved until then stay moved."""
    with (scratch / "stored.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        record = read_record(scratch)
        before = record.model_dump_json()
        try:
            yield record
        finally:
            try:
                if (after := record.model_dump_json()) != before:
                    # The job's process may be killed at any moment, and its supervisor needs the record.
                    (scratch / "stored.draft").write_text(after, encoding="utf-8")
                    (scratch / "stored.draft").replace(scratch / "stored.json")
            finally:
                # Closing would not unlock it if the script has forked meanwhile.
                fcntl.flock(lock, fcntl.LOCK_UN)


def local_files(folder: Path) -> dict[str, tuple[Path, Mark]]:
    """By the name that each has in storage, which is always valid text."""
    files = {}
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with suppress(FileNotFoundError):
                if path.is_file():
                    name = os.fsencode(path.relative_to(folder)).decode(errors="replace")
                    files[name] = path, mark_of(path)
    return files


def mark_of(path: Path) -> Mark:
    status = path.stat()
    return Mark(status.st_size, status.st_mtime_ns)
