"""A model's files, one by one or as an archive: a checkpoint's weights, or a copy of a job's outputs."""

import tarfile
from collections.abc import Iterator

from shoal import wire
from shoal.errors import NotFound
from shoal.service.artifacts import files, output_copies, registry
from shoal.service.context import Context
from shoal.service.db import tables
from shoal.service.identity.auth import Caller
from shoal.storage.checkpoints import WEIGHTS


def list_files(
    context: Context,
    caller: Caller,
    tenant: str | None,
    model: str,
    *,
    cursor: str | None = None,
    limit: int = 1000,
) -> wire.Page[wire.Output]:
    """A model's files, by path."""
    return files.page_of(_sizes(context, _find(context, caller, tenant, model)), cursor, limit)


def file(context: Context, caller: Caller, tenant: str | None, model: str, path: str) -> files.Download:
    """One of a model's files."""
    row = _find(context, caller, tenant, model)
    if row.copy_id is None and path == WEIGHTS:
        return _weights(context, row)
    if row.copy_id and (download := files.find_file(context, output_copies.folder_of(row), path)):
        return download
    advice = " It holds a job's output files, which a client after release 0.1.0 downloads."
    raise NotFound(f"Model {row.reference} has no file {path!r}.{advice if path == WEIGHTS else ''}")


def archive(context: Context, caller: Caller, tenant: str | None, model: str) -> tuple[files.Download, str]:
    """All of a model's files as a tar archive of the folder `NAME-VERSION`, and a name for the archive."""
    row = _find(context, caller, tenant, model)
    folder, sizes = f"{row.name}-{row.version}", _sizes(context, row)
    headers = {path: _tar_header(f"{folder}/{path}", sizes[path], row.created_at) for path in sorted(sizes)}
    paddings = {path: -size % tarfile.BLOCKSIZE for path, size in sizes.items()}
    ending = bytes(2 * tarfile.BLOCKSIZE)

    def chunks() -> Iterator[bytes]:
        for path, header in headers.items():
            yield header
            yield from _chunks(context, row, path)
            yield bytes(paddings[path])
        yield ending

    size = sum(len(headers[path]) + sizes[path] + paddings[path] for path in sizes) + len(ending)
    return files.Download(size, chunks()), f"{folder}.tar"


def _find(context: Context, caller: Caller, tenant: str | None, model: str) -> tables.Model:
    with context.database.read() as session:
        return registry.find(session, caller, tenant, model)


def _sizes(context: Context, row: tables.Model) -> dict[str, int]:
    if row.copy_id is None:
        return {WEIGHTS: _weights(context, row).size_bytes}
    with files.outage_reported():
        sizes = context.storage.sizes(output_copies.folder_of(row))
    if (len(sizes), sum(sizes.values())) != (row.file_count, row.size_bytes):
        raise NotFound(
            f"Model {row.reference} is damaged: storage has {len(sizes):,} files of {sum(sizes.values()):,} "
            f"bytes, and not {row.file_count:,} of {row.size_bytes:,}."
        )
    return sizes


def _weights(context: Context, row: tables.Model) -> files.Download:
    return files.of_checkpoint(context, row.job_id, row.checkpoint, WEIGHTS)


def _chunks(context: Context, row: tables.Model, path: str) -> Iterator[bytes]:
    if row.copy_id is None:
        return _weights(context, row).chunks
    return files.chunks_of(context, f"{output_copies.folder_of(row)}/{path}")


def _tar_header(name: str, size: int, modified_at: float) -> bytes:
    entry = tarfile.TarInfo(name)
    entry.size, entry.mtime = size, int(modified_at)
    return entry.tobuf(tarfile.PAX_FORMAT, "utf-8")
