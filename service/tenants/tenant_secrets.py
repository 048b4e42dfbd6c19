"""A tenant's secrets. Their values go to its jobs' commands, and nowhere else."""

import re
import time

from sqlalchemy import select
from sqlalchemy.orm import Session

from shoal.access_wire import MIN_SECRET_CHARS, Role, Secret
from shoal.errors import Invalid, NotFound
from shoal.service.context import Context
from shoal.service.db import tables
from shoal.service.db.paging import paginate
from shoal.service.db.replies import from_row
from shoal.service.db.vault import Vault
from shoal.service.identity import audit
from shoal.service.identity.auth import Caller, find_tenant
from shoal.spec import JobSpec
from shoal.wire import Page

_MAX_BYTES = 64_000
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,199}")


def put(context: Context, caller: Caller, tenant: str, name: str, value: str) -> Secret:
    """Sets a secret. Workers that start from now on get this value."""
    with context.database.write() as session:
        find_tenant(session, caller, tenant, Role.MEMBER, lock=True)
        if not _NAME.fullmatch(name):
            raise Invalid("A secret's name is that of a variable: up to 200 letters, digits and _.")
        if len(value.strip()) < MIN_SECRET_CHARS or len(value.encode()) > _MAX_BYTES:
            raise Invalid(
                f"A secret has from {MIN_SECRET_CHARS} characters, to be masked by, to {_MAX_BYTES:,} bytes."
            )
        sealed = context.vault.seal(value)
        row = session.merge(
            tables.Secret(tenant=tenant, name=name, sealed=sealed, set_by=caller.name, set_at=time.time())
        )
        audit.record(session, caller, "secret.set", tenant, name)
    return from_row(Secret, row)


def remove(context: Context, caller: Caller, tenant: str, name: str) -> None:
    """Removes a secret. A job that names it fails when it next starts a worker."""
    with context.database.write() as session:
        find_tenant(session, caller, tenant, Role.MEMBER, lock=True)
        if (row := session.get(tables.Secret, (tenant, name))) is None:
            raise NotFound(f"Tenant {tenant} has no secret {name!r}.")
        session.delete(row)
        audit.record(session, caller, "secret.remove", tenant, name)


def list_secrets(
    context: Context, caller: Caller, tenant: str, *, cursor: str | None = None, limit: int = 100
) -> Page[Secret]:
    """A tenant's secrets by name, without their values."""
    query = select(tables.Secret).filter_by(tenant=tenant)
    with context.database.read() as session:
        find_tenant(session, caller, tenant)
        page = paginate(session, query, tables.Secret.name, cursor, limit)
    return from_row(Page[Secret], page)


def require(session: Session, spec: JobSpec) -> None:
    for name in spec.secrets:
        if session.get(tables.Secret, (spec.tenant, name)) is None:
            raise NotFound(
                f"secrets: tenant {spec.tenant} has no secret {name!r}. "
                f"Set it with `shoal secrets set {name} --tenant {spec.tenant}`."
            )


def values(session: Session, vault: Vault, spec: JobSpec) -> dict[str, str]:
    """The values of those of a spec's secrets that can still be read."""
    rows = filter(None, (session.get(tables.Secret, (spec.tenant, name)) for name in spec.secrets))
    return {row.name: value for row in rows if (value := vault.open(row.sealed))}
