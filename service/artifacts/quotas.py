"""Refuses what would take a tenant past its storage quota. With no lock, requests together may pass it.

Adding up what a tenant keeps reads all its jobs, in a transaction that on SQLite holds up every other writer.
So the leader does that now and then for a tenant with many jobs, and requests go by its last count.
"""

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from shoal.errors import Conflict
from shoal.service.artifacts import storage_use
from shoal.service.context import Context
from shoal.service.db import tables
from shoal.text import format_bytes

_MANY_JOBS = 2000


def require_room(session: Session, tenant_name: str, more_bytes: int = 0) -> None:
    if message := refusal(session, tenant_name, more_bytes):
        raise Conflict(message)


def refusal(session: Session, tenant_name: str, more_bytes: int = 0) -> str | None:
    """Why the tenant has no room, if it has none."""
    tenant = session.get_one(tables.Tenant, tenant_name)
    if (quota := tenant.quota_bytes) is None:
        return None
    used = (
        storage_use.total(session, tenant).total_bytes
        if tenant.counted_bytes is None
        else tenant.counted_bytes
    )
    if used + more_bytes <= quota:
        return None
    needed = f", and this needs {format_bytes(more_bytes)} more" if more_bytes else ""
    return (
        f"Tenant {tenant.name} has a storage quota of {format_bytes(quota)}. It keeps "
        f"{format_bytes(used)}{needed}. See `shoal storage {tenant.name}`, and delete jobs or remove "
        "models, or ask a cluster admin for more."
    )


def count_large_tenants(context: Context) -> None:
    """Renews each tenant's `counted_bytes`."""
    with context.database.read() as session:
        counts = [
            (tenant, _count(session, tenant)) for tenant in session.scalars(select(tables.Tenant)).all()
        ]
    for tenant, counted in counts:
        if counted != tenant.counted_bytes:
            with context.lease.write() as session:
                session.execute(
                    update(tables.Tenant).filter_by(name=tenant.name).values(counted_bytes=counted)
                )


def _count(session: Session, tenant: tables.Tenant) -> int | None:
    one_too_many = select(tables.Job.number).filter_by(tenant=tenant.name).offset(_MANY_JOBS).limit(1)
    if tenant.quota_bytes is None or session.scalar(one_too_many) is None:
        return None
    return storage_use.total(session, tenant).total_bytes
