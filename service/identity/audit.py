"""The audit trail. An entry is written in the transaction of its change, so neither exists alone."""

import time

from sqlalchemy import select
from sqlalchemy.orm import Session

from shoal.access_wire import AuditEntry, Change, Role
from shoal.errors import Forbidden
from shoal.service.context import Context
from shoal.service.db import tables
from shoal.service.db.database import insert_many
from shoal.service.db.paging import filter_by_given, paginate
from shoal.service.db.replies import from_row
from shoal.service.identity.auth import Caller, find_tenant
from shoal.wire import Page


def record(
    session: Session, caller: Caller, action: str, tenant: str | None, target: str, detail: str = ""
) -> None:
    """Adds an entry. A request that changes nothing should add none."""
    entry = tables.AuditEntry(**_row(action, caller, tenant, target, detail))
    session.add(entry)
    session.info.setdefault(__name__, []).append(entry)


def record_many(session: Session, action: str, made: list[tuple[Caller, str, str, str]]) -> None:
    """Adds an entry for each caller, tenant, target and detail, in one statement. `changes` omits them."""
    insert_many(session, tables.AuditEntry, [_row(action, *one) for one in made])


def changes(session: Session) -> list[Change]:
    """What this transaction has recorded so far."""
    return [from_row(Change, entry) for entry in session.info.get(__name__, [])]


def has_entry(session: Session, action: str, target: str) -> bool:
    query = select(tables.AuditEntry.id).filter_by(target=target, action=action).limit(1)
    return session.scalar(query) is not None


def list_entries(
    context: Context,
    caller: Caller,
    *,
    tenant: str | None = None,
    actor: str | None = None,
    action: str | None = None,
    target: str | None = None,
    cursor: str | None = None,
    limit: int = 100,
) -> Page[AuditEntry]:
    """The entries, newest first. A tenant's admin reads that tenant's entries, and a cluster admin all."""
    table = tables.AuditEntry
    query = filter_by_given(select(table), tenant=tenant, actor=actor, action=action, target=target)
    query = query.where(caller.sees(table.tenant, Role.ADMIN))
    with context.database.read() as session:
        if tenant is not None:
            find_tenant(session, caller, tenant, Role.ADMIN)
        elif not caller.has_anywhere(Role.ADMIN):
            raise Forbidden("Only admins may read the audit trail.")
        page = paginate(session, query, table.id, cursor, limit, descending=True)
    return from_row(Page[AuditEntry], page)


def _row(action: str, caller: Caller, tenant: str | None, target: str, detail: str) -> dict[str, object]:
    who = {"actor": caller.name, "token": caller.token_id}
    return {"at": time.time(), **who, "action": action, "tenant": tenant, "target": target, "detail": detail}
