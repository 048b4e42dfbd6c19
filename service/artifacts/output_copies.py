"""The copies of jobs' output files that models own. They lie apart from the job's files, to outlive them."""

import secrets
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import PurePosixPath

from shoal.errors import Conflict, Invalid, NotFound, TooLarge
from shoal.service.db import tables
from shoal.storage.output_folder.layout import OUTPUT
from shoal.storage.stores import Storage, output_prefix

ALL = "."
MOST_FILES = 20_000
_MOST_PATH_BYTES = 700
"""S3 allows a key 1,024 bytes, with the folders before the name."""
ABANDONED_S = 86400.0
"""A copy that no model refers to after this long was left by a server that stopped midway."""
_MOST_NAMED = 8


def folder_of(model: tables.Model) -> str:
    return f"{_prefix(model.tenant, model.job_id)}/{model.copy_id}"


class OutputCopies:
    """The copies of one job's outputs. Each has an id, which begins with the time when it was begun."""

    def __init__(self, storage: Storage, tenant: str, job_id: str) -> None:
        self._storage, self._job_id = storage, job_id
        self._prefix = _prefix(tenant, job_id)

    def select(self, wanted: str) -> tuple[str, dict[str, str]]:
        """The exact path of the outputs that are `wanted`, and their names by the names in a copy."""
        outputs = self._storage.sizes(output_prefix(self._job_id))
        if not outputs:
            raise NotFound(
                f"Job {self._job_id} has no outputs. A job keeps ./output, and its spec's `outputs`."
            )
        path = PurePosixPath(wanted)
        # A script knows the file `a` as `output/a`.
        for part in (path, path.relative_to(OUTPUT)) if path.is_relative_to(OUTPUT) else (path,):
            base = part.parent if str(part) in outputs else part
            chosen = [name for name in map(PurePosixPath, outputs) if name.is_relative_to(part)]
            if chosen:
                return str(part), _within_limits({str(name.relative_to(base)): str(name) for name in chosen})
        raise NotFound(f"Job {self._job_id} has no output {wanted!r}. It has {_nearest(path, outputs)}.")

    def size_of(self, names: dict[str, str]) -> int:
        """How many bytes a copy of what `select` chose would have."""
        sizes = self._storage.sizes(output_prefix(self._job_id))
        return sum(sizes.get(source, 0) for source in names.values())

    def make(self, names: dict[str, str]) -> tuple[str, int]:
        """Copies what `select` chose, and returns the copy's id and its size in bytes."""
        copy_id, outputs = f"{int(time.time())}-{secrets.token_hex(6)}", output_prefix(self._job_id)
        before = self._storage.listing(outputs)
        try:
            for name, source in names.items():
                with self._storage.read(f"{outputs}/{source}") as file:
                    self._storage.put(f"{self._prefix}/{copy_id}/{name}", file)
            if self._storage.listing(outputs) != before:
                raise Conflict(f"The outputs of job {self._job_id} changed as they were copied. Try again.")
        except Exception:
            with suppress(OSError):  # It is then cleaned up as abandoned.
                self.delete(copy_id)
            raise
        return copy_id, sum(before[source].size for source in names.values())

    def delete(self, copy_id: str) -> None:
        self._storage.delete(f"{self._prefix}/{copy_id}")

    def delete_all(self) -> None:
        self._storage.delete(self._prefix)

    def clean_up(self, models: Collection[tables.Model]) -> float | None:
        """Deletes the copies that none of the job's models needs. Returns when to look again, if at all."""
        removed, again_at = {model.copy_id: model.removed for model in models}, []
        for copy_id in {key.partition("/")[0] for key in self._storage.listing(self._prefix)}:
            if not (begun_at := copy_id.partition("-")[0]).isdecimal():
                continue  # Shoal did not put it there.
            abandoned_at = int(begun_at) + ABANDONED_S
            if removed.get(copy_id, abandoned_at <= time.time()):
                self.delete(copy_id)
            elif copy_id not in removed:
                again_at.append(abandoned_at)
        return min(again_at, default=None)


def _prefix(tenant: str, job_id: str) -> str:
    return f"tenants/{tenant}/models/{job_id}"


def _nearest(missing: PurePosixPath, outputs: Collection[str]) -> str:
    """Names what is in the innermost folder of a missing path that exists."""
    folders = (f"{parent}/" for parent in missing.parents)
    folder = next((one for one in folders if any(name.startswith(one) for name in outputs)), "")
    inside = (name.removeprefix(folder) for name in outputs if name.startswith(folder))
    entries = sorted({folder + "".join(name.partition("/")[:2]) for name in inside})
    return ", ".join(entries[:_MOST_NAMED]) + (" and more" if len(entries) > _MOST_NAMED else "")


def _within_limits(names: dict[str, str]) -> dict[str, str]:
    if len(names) > MOST_FILES:
        raise TooLarge(f"A model has at most {MOST_FILES:,} files, not {len(names):,}. Register a subfolder.")
    if len((longest := max(names, key=lambda name: len(name.encode()))).encode()) > _MOST_PATH_BYTES:
        raise Invalid(f"A path in a model has at most {_MOST_PATH_BYTES} bytes, unlike {longest[:80]!r}...")
    return names
