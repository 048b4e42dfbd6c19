"""Who has which role in a tenant. A change holds the lock on the tenant's row.

Only roles that are given by hand change here. Those that groups give are listed beside them.
"""

from collections.abc import Mapping, Sequence

from sqlalchemy import select, union
from sqlalchemy.orm import Session

from shoal.access_wire import Member, NewUser, Role, highest_roles
from shoal.errors import Conflict, NotFound
from shoal.service.context import Context
from shoal.service.db import tables
from shoal.service.db.paging import paginate
from shoal.service.identity import audit, users
from shoal.service.identity.auth import Caller, find_tenant
from shoal.wire import Page


def list_members(
    context: Context, caller: Caller, tenant: str, *, cursor: str | None = None, limit: int = 100
) -> Page[Member]:
    """A tenant's users, by name."""
    names = union(
        *(select(table.user).filter_by(tenant=tenant) for table in (tables.Member, tables.GroupRole))
    )
    query = select(tables.User).where(tables.User.name.in_(names))
    with context.database.read() as session:
        find_tenant(session, caller, tenant)
        page = paginate(session, query, tables.User.name, cursor, limit)
        return Page[Member](
            items=_describe(session, tenant, [user.name for user in page.items]), next=page.next
        )


def grant(context: Context, caller: Caller, tenant: str, user: str, role: Role) -> Member:
    """Gives a user a role, in place of any that they were given by hand."""
    with context.database.write() as session:
        find_tenant(session, caller, tenant, Role.ADMIN, lock=True)
        _grant(session, caller, tenant, user, role)
        return _describe(session, tenant, [user])[0]


def remove(context: Context, caller: Caller, tenant: str, user: str) -> None:
    """Takes a user out of a tenant."""
    with context.database.write() as session:
        find_tenant(session, caller, tenant, Role.ADMIN, lock=True)
        member = session.get(tables.Member, {"user": user, "tenant": tenant})
        if member is None and _describe(session, tenant, [user]):
            raise Conflict(f"The role of {user} comes from a group. Change that at the identity provider.")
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
        caller.refuse_to_outlast_groups(user, tenant)
        session.merge(tables.Member(user=user, tenant=tenant, role=role))
        audit.record(session, caller, "member.set", tenant, user, role)


def _describe(session: Session, tenant: str, names: Sequence[str]) -> list[Member]:
    def roles_in(table: type[tables.Member | tables.GroupRole]) -> dict[str, Role]:
        query = select(table.user, table.role).filter_by(tenant=tenant).where(table.user.in_(names))
        return {row.user: row.role for row in session.execute(query)}

    by_hand, by_groups = roles_in(tables.Member), roles_in(tables.GroupRole)
    roles = highest_roles([*by_hand.items(), *by_groups.items()])
    return [
        Member(user=name, role=roles[name], by_hand=by_hand.get(name), by_groups=by_groups.get(name))
        for name in names
        if name in roles  # Another request may have removed them since they were listed.
    ]


def _remove(session: Session, caller: Caller, member: tables.Member) -> None:
    session.delete(member)
    audit.record(session, caller, "member.remove", member.tenant, member.user)
