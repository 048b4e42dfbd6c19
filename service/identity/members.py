"""Who has which role in a tenant. A change holds the lock on the tenant's row."""

from collections.abc import Mapping

from sqlalchemy import select
from sqlalchemy.orm import Session

from shoal.access_wire import Member, NewUser, Role
from shoal.errors import NotFound
from shoal.service.context import Context
from shoal.service.db import tables
from shoal.service.db.paging import paginate
from shoal.service.db.replies import from_row
from shoal.service.identity import audit, users
from shoal.service.identity.auth import Caller, find_tenant
from shoal.wire import Page


def list_members(
    context: Context, caller: Caller, tenant: str, *, cursor: str | None = None, limit: int = 100
) -> Page[Member]:
    """A tenant's users, by name."""
    query = select(tables.Member).filter_by(tenant=tenant)
    with context.database.read() as session:
        find_tenant(session, caller, tenant)
        page = paginate(session, query, tables.Member.user, cursor, limit)
    return from_row(Page[Member], page)


def grant(context: Context, caller: Caller, tenant: str, user: str, role: Role) -> Member:
    """Gives a user a role, in place of any that they had."""
    with context.database.write() as session:
        find_tenant(session, caller, tenant, Role.ADMIN, lock=True)
        _grant(session, caller, tenant, user, role)
    return Member(user=user, role=role)


def remove(context: Context, caller: Caller, tenant: str, user: str) -> None:
    """Takes a user out of a tenant."""
    with context.database.write() as session:
        find_tenant(session, caller, tenant, Role.ADMIN, lock=True)
        member = session.get(tables.Member, {"user": user, "tenant": tenant})
        if member is None:
            raise NotFound(f"Tenant {tenant} has no member {user!r}.")
        _remove(session, caller, member)


def replace_all(session: Session, caller: Caller, tenant: str, roles: Mapping[str, Role]) -> None:
    """Gives a locked tenant exactly these members, and adds those who are not users yet."""
    present = {row.user: row for row in session.scalars(select(tables.Member).filter_by(tenant=tenant))}
    for user in sorted(present.keys() - roles.keys()):
        _remove(session, caller, present[user])
    for user, role in sorted(roles.items()):
        if user not in present and session.get(tables.User, user) is None:
            users.add(session, caller, NewUser(name=user))
        if user not in present or present[user].role != role:
            _grant(session, caller, tenant, user, role)


def _grant(session: Session, caller: Caller, tenant: str, user: str, role: Role) -> None:
    users.find(session, user)
    member = session.get(tables.Member, {"user": user, "tenant": tenant})
    if member is None or member.role != role:
        session.merge(tables.Member(user=user, tenant=tenant, role=role))
        audit.record(session, caller, "member.set", tenant, user, role)


def _remove(session: Session, caller: Caller, member: tables.Member) -> None:
    session.delete(member)
    audit.record(session, caller, "member.remove", member.tenant, member.user)
