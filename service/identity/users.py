"""Users. Only a cluster admin adds or removes one, since a user may belong to several tenants."""

from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from shoal.access_wire import Identity, NewUser, Role, User, UserPatch, highest_roles
from shoal.errors import Conflict, NotFound
from shoal.service.context import Context
from shoal.service.db import tables
from shoal.service.db.paging import paginate
from shoal.service.db.replies import from_row
from shoal.service.identity import audit
from shoal.service.identity.auth import FIRST_ADMIN, Caller
from shoal.wire import Page


def identify(caller: Caller) -> Identity:
    rights = {"cluster_admin": caller.is_cluster_admin, "roles": caller.roles or {}}
    return from_row(Identity, caller, **rights, tenant=caller.home_tenant, token=caller.token_id)


def create(context: Context, caller: Caller, new: NewUser) -> User:
    caller.require_admin()
    try:
        with context.database.write() as session:
            add(session, caller, new)
    except IntegrityError:
        raise Conflict(f"There is a user {new.name!r} already.") from None
    return User(**dict(new), roles={})


def list_users(
    context: Context, caller: Caller, *, cursor: str | None = None, limit: int = 100
) -> Page[User]:
    """Users, by name."""
    caller.require_admin()
    with context.database.read() as session:
        page = paginate(session, select(tables.User), tables.User.name, cursor, limit)
        return Page[User](items=describe(session, page.items), next=page.next)


def patch(context: Context, caller: Caller, name: str, change: UserPatch) -> User:
    """Makes a user a cluster admin, or ends that. Their tokens follow at once."""
    caller.require_admin()
    with context.database.write() as session:
        user = find(session, name)
        if user.cluster_admin != change.cluster_admin:
            _refuse_for_first_admin(user)
            if change.cluster_admin:
                caller.refuse_to_outlast_groups(name, None)
            user.cluster_admin = change.cluster_admin
            audit.record(session, caller, "user.update", None, name, change.model_dump_json())
        elif not change.cluster_admin and describe(session, [user])[0].cluster_admin:
            raise Conflict(f"A group makes {name} a cluster admin. Change that at the identity provider.")
        return describe(session, [user])[0]


def remove(context: Context, caller: Caller, name: str) -> None:
    """Removes a user with their roles, tokens and sign-ins. Their jobs are their tenants', and go on."""
    caller.require_admin()
    caller.refuse_to_outlast_groups(name, None)
    with context.database.write() as session:
        user = find(session, name)
        _refuse_for_first_admin(user)
        for tenant in describe(session, [user])[0].roles:
            audit.record(session, caller, "member.remove", tenant, name)
        for token in session.scalars(select(tables.Token).filter_by(sponsor=name)).all():
            session.delete(token)
            audit.record(session, caller, "token.revoke", token.tenant, token.id, f"sponsored by {name}")
        session.flush()
        session.delete(user)
        audit.record(session, caller, "user.remove", None, name)


def add(session: Session, caller: Caller, new: NewUser) -> None:
    session.add(tables.User(**dict(new)))
    session.flush()
    audit.record(session, caller, "user.create", None, new.name, "cluster admin" if new.cluster_admin else "")


def find(session: Session, name: str) -> tables.User:
    """A user, locked so that they are not removed while they are given a role or a token."""
    if user := session.get(tables.User, name, with_for_update=True):
        return user
    raise NotFound(f"There is no user {name!r}. A cluster admin adds users.")


def describe(session: Session, rows: Sequence[tables.User]) -> list[User]:
    """Users with what they may do, whether it was given by hand or by their groups."""
    roles: dict[str, list[tuple[str, Role]]] = {row.name: [] for row in rows}
    for table in (tables.Member, tables.GroupRole):
        held = select(table.user, table.tenant, table.role).where(table.user.in_(roles))
        for user, tenant, role in session.execute(held):
            roles[user].append((tenant, role))
    linked = session.scalars(select(tables.Account).where(tables.Account.user.in_(roles))).all()
    subjects = {account.user: account.subject for account in linked}
    admins_by_groups = {account.user for account in linked if account.cluster_admin}
    return [
        User(
            name=row.name,
            cluster_admin=row.cluster_admin or row.name in admins_by_groups,
            roles=highest_roles(sorted(roles[row.name])),
            subject=subjects.get(row.name),
        )
        for row in rows
    ]


def _refuse_for_first_admin(user: tables.User) -> None:
    if user.name == FIRST_ADMIN:
        raise Conflict(f"The user {FIRST_ADMIN} stays a cluster admin, so that there is always one.")
