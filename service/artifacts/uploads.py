"""Uploaded folders: storing them, and sweeping those that nothing uses.

Each tenant that sends a folder has a row for it, and all share one file. Storage has no locks, so a sender
and the sweep each commit their own row's state before they look at the others'. However the two interleave,
at least one of them sees the other.
"""

import hashlib
import time
from typing import BinaryIO

from sqlalchemy import Text, select, type_coerce, update
from sqlalchemy.orm import Session

from shoal import wire
from shoal.access_wire import Role
from shoal.errors import NotFound, Unavailable
from shoal.service.artifacts import quotas
from shoal.service.artifacts.files import outage_reported
from shoal.service.context import Context
from shoal.service.db import tables
from shoal.service.db.database import retry_if_raced
from shoal.service.identity import audit
from shoal.service.identity.auth import Caller, find_tenant
from shoal.storage.stores import upload_key

_CHUNK_BYTES = 1 << 20
_AT_A_TIME = 20
_BEING_SWEPT = "An unused copy of this upload is being deleted. Send it again."

_upload = tables.Upload


def tenant_for(context: Context, caller: Caller, tenant: str | None) -> str:
    """The tenant that an upload is for, if the caller may upload for it."""
    with context.database.read() as session:
        return find_tenant(session, caller, tenant or caller.home_tenant, Role.MEMBER).name


def store(context: Context, caller: Caller, archive: BinaryIO, tenant: str | None = None) -> wire.Upload:
    """Keeps an archive that has been checked, under its SHA-256."""
    tenant = tenant_for(context, caller, tenant)
    archive.seek(0)
    digest = hashlib.sha256()
    while chunk := archive.read(_CHUNK_BYTES):
        digest.update(chunk)
    upload = wire.Upload(digest=digest.hexdigest(), size_bytes=archive.tell())

    retry_if_raced(lambda: _announce(context, tenant, upload))
    with context.database.read() as session:
        if session.scalar(select(_upload.tenant).filter_by(digest=upload.digest, state="sweeping")):
            raise Unavailable(_BEING_SWEPT)
    archive.seek(0)
    with outage_reported():
        context.storage.put(upload_key(upload.digest), archive)
    with context.database.write() as session:
        row = session.get(_upload, (upload.digest, tenant), with_for_update=True)
        if row is None or row.state == "sweeping":  # Storing it has outlasted the grace period.
            raise Unavailable(_BEING_SWEPT)
        if row.state == "arriving":
            row.state = "stored"
            audit.record(session, caller, "upload.create", tenant, upload.digest)
    return upload


def require(session: Session, tenant: str, digest: str) -> None:
    """Refuses an upload that the tenant does not have. The sweep waits for the end of this transaction."""
    query = select(_upload.digest).filter_by(digest=digest, tenant=tenant, state="stored")
    if not session.scalar(query.with_for_update(read=True, key_share=True)):
        raise NotFound(
            f"Tenant {tenant} has no upload {digest!r}. An upload belongs to one tenant, and is deleted "
            "when no job uses it: send the folder again with `shoal submit SPEC --upload`."
        )


def release(session: Session, row: tables.Job | tables.Search) -> None:
    """Starts the grace period of a job's or search's upload, as its row goes."""
    if row.spec.code:
        stored = update(_upload).filter_by(digest=row.spec.code, tenant=row.tenant, state="stored")
        session.execute(stored.values(unused_since=time.time()))


def sweep(context: Context, grace_s: float) -> bool:
    """Deletes some of the uploads that nothing has used for so long. Returns whether any was due."""
    cutoff = time.time() - grace_s
    query = select(_upload).where(_upload.unused_since <= cutoff)
    with context.database.read() as session:
        due = session.scalars(query.order_by(_upload.unused_since).limit(_AT_A_TIME)).all()
    for upload in due:
        if upload.state == "sweeping" or _begin_sweeping(context, upload):
            _finish_sweeping(context, upload)
    return bool(due)


def _announce(context: Context, tenant: str, upload: wire.Upload) -> None:
    """Also gives a file that is stored by a server that then stops a row, by which it is swept."""
    now = time.time()
    with context.database.write() as session:
        if (row := session.get(_upload, (upload.digest, tenant), with_for_update=True)) is None:
            row = _upload(**upload.model_dump(), tenant=tenant, created_at=now, state="arriving")
            session.add(row)
        if row.state == "sweeping":
            raise Unavailable(_BEING_SWEPT)
        row.unused_since = now
        if row.state == "arriving":
            quotas.require_room(session, tenant, upload.size_bytes)


def _begin_sweeping(context: Context, seen: tables.Upload) -> bool:
    # Most uploads are in use, and finding that out should hold up no writer.
    with context.database.read() as session:
        is_used = _is_used(session, seen)
    with context.lease.write() as session:
        row = session.get_one(_upload, (seen.digest, seen.tenant), with_for_update=True)
        if row.unused_since != seen.unused_since:  # It has been sent again.
            return False
        if is_used or _is_used(session, row):
            row.unused_since = None
            return False
        row.state, row.unused_since = "sweeping", 0  # After a crash it is the first to be due.
    return True


def _finish_sweeping(context: Context, upload: tables.Upload) -> None:
    others = select(_upload.tenant).filter_by(digest=upload.digest).where(_upload.state != "sweeping")
    with context.database.read() as session:
        is_shared = session.scalar(others) is not None
    if not is_shared:
        context.lease.confirm()
        with outage_reported():
            context.storage.delete_file(upload_key(upload.digest))
    with context.lease.write() as session:
        session.delete(session.get_one(_upload, (upload.digest, upload.tenant)))


def _is_used(session: Session, upload: tables.Upload) -> bool:
    """Only a spec's `code` counts. The search of its text also finds a digest in a label or a setting."""
    for table in (tables.Job, tables.Search):
        mentions_it = type_coerce(table.spec, Text).contains(upload.digest)
        query = select(table.number, table.spec).filter_by(tenant=upload.tenant).where(mentions_it)
        newest = query.order_by(table.number.desc()).limit(1)
        found = session.execute(newest).first()
        while found:
            if found.spec.code == upload.digest:
                return True
            found = session.execute(newest.where(table.number < found.number)).first()
    return False
