"""A job's output files in storage, the paths that they came from, and whose folder they mirror."""

import hashlib
import io
from contextlib import AbstractContextManager
from typing import BinaryIO

from pydantic import BaseModel

from shoal.storage.stores import FileVersion, Storage, output_prefix


class LeaderClaim(BaseModel):
    """Names the leader whose folder storage mirrors. Each new leader overwrites it."""

    format: int = 1
    attempt: int
    token: str
    first_led_ns: int = 0
    """When the job's first leader began."""


class KeptPath(BaseModel):
    """A path of the working folder that has stored files. One record for each spares workers a lock."""

    format: int = 1
    path: str


class StoredFiles:
    def __init__(self, storage_url: str, job_id: str) -> None:
        self._storage = Storage(storage_url)
        self._prefix = output_prefix(job_id)
        self._claim_key = f"{self._prefix}-leader.json"
        self._kept_prefix = f"{self._prefix}-paths"

    def listing(self) -> dict[str, FileVersion]:
        return self._storage.listing(self._prefix)

    def read(self, name: str) -> AbstractContextManager[BinaryIO]:
        """Opens a stored file. A name that leads out of the folder is refused."""
        return self._storage.read(f"{self._prefix}/{name}")

    def put(self, name: str, source: BinaryIO) -> None:
        self._storage.put(f"{self._prefix}/{name}", source)

    def delete(self, name: str) -> None:
        self._storage.delete_file(f"{self._prefix}/{name}")

    def kept_paths(self) -> list[str]:
        paths = []
        for key in self._storage.listing(self._kept_prefix):
            with self._storage.read(f"{self._kept_prefix}/{key}") as file:
                paths.append(KeptPath.model_validate_json(file.read()).path)
        return paths

    def record_kept_path(self, path: str) -> None:
        key = f"{self._kept_prefix}/{hashlib.sha256(path.encode()).hexdigest()}.json"
        if self._storage.version(key) is None:
            self._storage.put(key, io.BytesIO(KeptPath(path=path).model_dump_json().encode()))

    def read_claim(self) -> LeaderClaim | None:
        """The latest claim, or None if no `Loop` has ever led the job."""
        try:
            with self._storage.read(self._claim_key) as file:
                return LeaderClaim.model_validate_json(file.read())
        except FileNotFoundError:
            return None

    def write_claim(self, claim: LeaderClaim) -> None:
        self._storage.put(self._claim_key, io.BytesIO(claim.model_dump_json().encode()))
