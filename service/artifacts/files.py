"""What a job keeps in storage: its checkpoints and outputs."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from shoal import wire
from shoal.errors import NotFound, Unavailable
from shoal.service.artifacts import retention
from shoal.service.context import Context
from shoal.service.db import tables
from shoal.service.db.paging import paginate_names
from shoal.service.db.replies import from_row
from shoal.service.identity import audit
from shoal.service.identity.auth import Caller, find_job
from shoal.storage import shards
from shoal.storage.checkpoints import (
    WEIGHTS,
    WEIGHTS_INDEX,
    WEIGHTS_PART,
    CheckpointStore,
    DamagedCheckpoint,
    NewerFormat,
)
from shoal.storage.stores import output_prefix

_CHUNK_BYTES = 1 << 20
_NAME_BYTES, _PATH_BYTES = 255, 3000
"""A file system takes a longer name, or a much longer path, for an error and not for a missing file."""


@dataclass(frozen=True)
class Download:
    """A stored file, which is read as it is sent."""

    size_bytes: int
    chunks: Iterator[bytes]


def checkpoints(
    context: Context, caller: Caller, job_id: str, *, cursor: str | None = None, limit: int = 100
) -> wire.Page[wire.Checkpoint]:
    """A job's checkpoints, newest first."""
    with context.database.read() as session:
        job = find_job(session, caller, job_id)
        kept = retention.list_kept(session, job_id)
    by_name, best = {row.name: row for row in kept}, retention.best(kept, job.spec.checkpoints.best)
    page = paginate_names(by_name, cursor, limit, descending=True)
    return wire.Page[wire.Checkpoint](
        items=[_describe(by_name[name], best) for name in page.items], next=page.next
    )


def pin(context: Context, caller: Caller, job_id: str, name: str, pinned: bool) -> wire.Checkpoint:
    """Exempts a checkpoint from clean-up, or ends that."""
    with context.database.write() as session:
        job = find_job(session, caller, job_id, to_change=True)
        kept = retention.list_kept(session, job_id)
        row = retention.find(job, kept, name)
        if row.pinned != pinned:
            row.pinned, job.clean_up_at = pinned, time.time()
            action = "checkpoint.pin" if pinned else "checkpoint.unpin"
            audit.record(session, caller, action, job.tenant, job.id, row.name)
        return _describe(row, retention.best(kept, job.spec.checkpoints.best))


def checkpoint_file(context: Context, caller: Caller, job_id: str, name: str, file: str) -> Download:
    """One of a checkpoint's files. The name may also be `latest` or `best`."""
    with context.database.read() as session:
        row = retention.find(find_job(session, caller, job_id), retention.list_kept(session, job_id), name)
    return of_checkpoint(context, job_id, row.name, file)


def of_checkpoint(context: Context, job_id: str, name: str, file: str) -> Download:
    """A checkpoint's file, for a caller whose right to it has been checked already."""
    store = CheckpointStore(context.storage, job_id)
    folder = store.key(name, "").rstrip("/")
    with outage_reported():
        if file == WEIGHTS and store.sizes(name).keys() & {WEIGHTS_PART, WEIGHTS_INDEX}:
            return _whole_weights(store, name)
    return _download(context, folder, file, f"Checkpoint {name}")


def outputs(
    context: Context, caller: Caller, job_id: str, *, cursor: str | None = None, limit: int = 1000
) -> wire.Page[wire.Output]:
    """The files that a job has left, by path."""
    with context.database.read() as session:
        find_job(session, caller, job_id)
    with outage_reported():
        sizes = context.storage.sizes(output_prefix(job_id))
    return page_of(sizes, cursor, limit)


def page_of(sizes: dict[str, int], cursor: str | None, limit: int) -> wire.Page[wire.Output]:
    page = paginate_names(sizes, cursor, limit)
    items = [wire.Output(path=path, size_bytes=sizes[path]) for path in page.items]
    return wire.Page[wire.Output](items=items, next=page.next)


def output_file(context: Context, caller: Caller, job_id: str, path: str) -> Download:
    """One of the files that a job has left."""
    with context.database.read() as session:
        find_job(session, caller, job_id)
    return _download(context, output_prefix(job_id), path, f"Job {job_id}")


def _describe(row: tables.Checkpoint, best: tables.Checkpoint | None) -> wire.Checkpoint:
    return from_row(wire.Checkpoint, row, best=row is best, held=row.holds > 0)


def _whole_weights(store: CheckpointStore, name: str) -> Download:
    """Weights that are in shards, or whose frozen tensors are stored apart, as one file."""
    try:
        manifest = store.manifest(name)
        if manifest.sharded:
            return Download(*shards.whole_weights(store, manifest))
        return Download(store.whole_size(manifest), store.chunks(manifest, WEIGHTS))
    except NewerFormat as error:
        raise Unavailable(f"The weights cannot be read: {error}.") from error
    except DamagedCheckpoint as error:
        raise NotFound(f"Checkpoint {name} has no whole {WEIGHTS}: {error}.") from error


def _download(context: Context, folder: str, path: str, owner: str) -> Download:
    if (download := find_file(context, folder, path)) is None:
        raise NotFound(f"{owner} has no file {path!r}.")
    return download


def find_file(context: Context, folder: str, path: str) -> Download | None:
    """A file in a stored folder. Storage refuses a path that would lead out of it."""
    raw, key = path.encode(errors="replace"), f"{folder}/{path}"
    if len(raw) > _PATH_BYTES or max(map(len, raw.split(b"/"))) > _NAME_BYTES:
        return None
    with outage_reported(), suppress(FileNotFoundError):
        if version := context.storage.version(key):
            return Download(version.size, chunks_of(context, key))
    return None


def chunks_of(context: Context, key: str) -> Iterator[bytes]:
    with context.storage.read(key) as file:
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk


@contextmanager
def outage_reported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Unavailable(f"Storage cannot be used: {error}") from error
