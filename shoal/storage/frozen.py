"""Frozen tensors, which a tenant stores once, however many of its checkpoints hold them.

Each tensor is a file that is named by its SHA-256. Each checkpoint has a *reference*, which lists the tensors
that it needs, and a tensor that no reference lists is deleted.

Storage has no locks, so a writer and the clean-up each announce themselves before they look for the other.
A writer stores its reference, and then looks for notices of deletion. The clean-up stores its notice, and
then reads the references. However the two interleave, at least one of them sees the other.
"""

import hashlib
import io
import time
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager
from typing import BinaryIO, cast
from urllib.parse import quote

from shoal.storage.stores import CHUNK_BYTES, FileVersion, Storage

_DELETION_PATIENCE_S = 10.0
_POLL_S = 0.1


class FrozenStore:
    """The frozen tensors of one tenant."""

    def __init__(self, storage: Storage, tenant: str) -> None:
        self._storage = storage
        prefix = f"tenants/{quote(tenant, safe='')}/frozen"
        self._tensors = f"{prefix}/tensors"
        self._references = f"{prefix}/references"
        self._notices = f"{prefix}/deleting"

    def listing(self) -> dict[str, FileVersion]:
        """The stored tensors, by checksum."""
        return self._storage.listing(self._tensors)

    def read(self, checksum: str, buffer_bytes: int = CHUNK_BYTES) -> AbstractContextManager[BinaryIO]:
        return self._storage.read(f"{self._tensors}/{checksum}", buffer_bytes)

    def is_intact(self, checksum: str) -> bool:
        try:
            with self.read(checksum) as file:
                return hashlib.file_digest(cast(io.BufferedReader, file), "sha256").hexdigest() == checksum
        except FileNotFoundError:
            return False

    def put(self, checksum: str, source: BinaryIO) -> None:
        """Stores a tensor. A reference must list it already, or it may be deleted at once."""
        self._storage.put(f"{self._tensors}/{checksum}", source)

    def refer(self, job_id: str, checkpoint: str, checksums: Collection[str]) -> None:
        """Once this returns, none of these tensors is deleted until the checkpoint is released."""
        self._put_list(f"{self._references}/{job_id}/{checkpoint}", checksums)
        deadline = time.monotonic() + _DELETION_PATIENCE_S
        while not self._being_deleted().isdisjoint(checksums):
            if time.monotonic() > deadline:
                raise TimeoutError("the server has not finished deleting frozen weights that it needs again")
            time.sleep(_POLL_S)

    def referred_to(self, job_id: str, checkpoint: str) -> set[str]:
        return self._read_list(f"{self._references}/{job_id}/{checkpoint}")

    def checkpoints(self, job_id: str) -> set[str]:
        """The job's checkpoints that have a reference, including those that were never finished."""
        return set(self._storage.sizes(f"{self._references}/{job_id}"))

    def release(self, job_id: str, checkpoints: Collection[str]) -> None:
        """Deletes the references of checkpoints that are gone, and the tensors that nothing else needs.

        The references go last, so that a call that failed halfway can be repeated.
        """
        if not checkpoints:
            return
        freed = set().union(*(self.referred_to(job_id, name) for name in checkpoints))
        notice = f"{self._notices}/{job_id}"
        if self._unused(freed, job_id, checkpoints):
            # Looking at every tensor also finds those that a lost worker stored after its reference had gone.
            candidates = self._unused(self.listing(), job_id, checkpoints)
            self._put_list(notice, candidates)
            for checksum in self._unused(candidates, job_id, checkpoints):
                self._storage.delete_file(f"{self._tensors}/{checksum}")
        self._storage.delete_file(notice)
        for name in checkpoints:
            self._storage.delete_file(f"{self._references}/{job_id}/{name}")

    def release_all(self, job_id: str, *, but: Collection[str]) -> None:
        """Releases the checkpoints of a deleted job, apart from those that outlive it."""
        self.release(job_id, self.checkpoints(job_id).difference(but))
        if not but:
            self._storage.delete(f"{self._references}/{job_id}")

    def _unused(self, checksums: Iterable[str], job_id: str, released: Collection[str]) -> set[str]:
        unused = set(checksums)
        others = self._storage.sizes(self._references).keys() - {f"{job_id}/{name}" for name in released}
        # The job's own come first, because its next checkpoint nearly always needs the same tensors.
        for key in sorted(others, key=lambda key: not key.startswith(f"{job_id}/")):
            if not unused:
                break
            unused -= self._read_list(f"{self._references}/{key}")
        return unused

    def _being_deleted(self) -> set[str]:
        notices = self._storage.sizes(self._notices)
        return set().union(*(self._read_list(f"{self._notices}/{name}") for name in notices))

    def _put_list(self, key: str, checksums: Iterable[str]) -> None:
        self._storage.put(key, io.BytesIO("\n".join(sorted(checksums)).encode()))

    def _read_list(self, key: str) -> set[str]:
        try:
            with self._storage.read(key) as file:
                return set(file.read().decode(errors="replace").split())
        except FileNotFoundError:
            return set()
