"""Who is calling, and what they may do. Another tenant's things are answered as if they did not exist."""

import hashlib
import os
import re
import secrets
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from sqlalchemy import ColumnElement, FromClause, Row, Select, bindparam, delete, select, true
from sqlalchemy.orm import InstrumentedAttribute, Session

from shoal.access_wire import Role, highest_roles
from shoal.errors import Forbidden, Invalid, NotFound, Unauthorized
from shoal.service.context import Context
from shoal.service.db import tables
from shoal.text import decode

Submitted = TypeVar("Submitted", bound=tables.Submitted)

FIRST_ADMIN = "admin"
"""The user that every installation has, and the id of the token that it starts with."""

Rows = Sequence[Row[*tuple[Any, ...]]]

_SIGN_IN_AGAIN = "Sign in again, on the pages or with `shoal login URL --sso`."

_token, _user, _member = tables.Token.__table__, tables.User.__table__, tables.Member.__table__
_account, _group_role = tables.Account.__table__, tables.GroupRole.__table__


def _rights(users: FromClause) -> Select[*tuple[Any, ...]]:
    """What these users may do, by hand and by groups, in a row for each pair of roles."""
    for table in (_member, _account, _group_role):
        users = users.outerjoin(table, table.c.user == _user.c.name)
    return select(
        _user.c.cluster_admin,
        _member.c.tenant.label("member_of"),
        _member.c.role.label("member_role"),
        *_account.c["subject", "valid_until"],
        _account.c.cluster_admin.label("group_cluster_admin"),
        _group_role.c.tenant.label("group_tenant"),
        _group_role.c.role.label("group_role"),
    ).select_from(users)


HOLDERS = _rights(_token.outerjoin(_user)).add_columns(
    *_token.c["id", "name", "user", "tenant", "role", "expires_at", "is_sso", "sponsor"]
)
"""The rows that `caller_from` needs. Every request runs this, and nothing is cached."""
_BY_HASH = HOLDERS.add_columns(_token.c.sha256).where(_token.c.sha256.in_(bindparam("hashes")))


@dataclass(frozen=True)
class Caller:
    """The holder of a token: a user, or a service."""

    name: str
    roles: Mapping[str, Role] | None = None
    """The caller's role in each tenant. It is None for a cluster admin, who may do everything."""
    is_service: bool = False
    token_id: str = field(default="", compare=False)
    expires_at: float | None = field(default=None, compare=False)
    is_sso: bool = field(default=False, compare=False)
    """Whether the token came from a sign-in through the identity provider."""
    sponsor: str | None = field(default=None, compare=False)
    """The user on whose groups the token depends."""
    subject: str | None = field(default=None, compare=False)
    without_groups: "Caller | None" = field(default=None, compare=False)
    """For a user who is linked to the identity provider, the same user with only what was given by hand."""

    @property
    def is_cluster_admin(self) -> bool:
        return self.roles is None

    @property
    def has_a_role(self) -> bool:
        return self.has_anywhere(Role.VIEWER)

    @property
    def home_tenant(self) -> str:
        """The tenant for work that names none."""
        choices = self._tenants(Role.MEMBER) or self._tenants(Role.VIEWER)
        return choices[0] if len(choices) == 1 else "default"

    def has(self, role: Role, tenant: str) -> bool:
        return self.is_cluster_admin or tenant in self._tenants(role)

    def manages(self, owner: str | None, tenant: str) -> bool:
        """Whether the caller may delete, or run commands in, work that has this owner."""
        return self.has(Role.MEMBER if owner == self.name else Role.ADMIN, tenant)

    def has_anywhere(self, role: Role) -> bool:
        return self.is_cluster_admin or bool(self._tenants(role))

    def sees(self, tenant: InstrumentedAttribute[Any], role: Role = Role.VIEWER) -> ColumnElement[bool]:
        """The condition on a table's tenant column for the rows where this caller has a role."""
        return true() if self.is_cluster_admin else tenant.in_(self._tenants(role))

    def require(self, role: Role, tenant: str) -> None:
        """Refuses a caller without the role. The refusal names the tenant, so the caller must see that."""
        if not self.has(role, tenant):
            raise Forbidden(f"This needs the role {role} in tenant {tenant}.")

    def require_admin(self) -> None:
        if not self.is_cluster_admin:
            raise Forbidden("Only a cluster admin may do this.")

    def administers(self, tenant: str | None) -> bool:
        """Whether the caller is an admin of a tenant, or for None of the cluster."""
        return self.is_cluster_admin if tenant is None else self.has(Role.ADMIN, tenant)

    def sponsors_in(self, tenant: str | None) -> set[str]:
        """The users on whose groups it depends that this caller is an admin there."""
        is_by_groups = self.without_groups is not None and not self.without_groups.administers(tenant)
        return {name for name in (self.sponsor, self.name if is_by_groups else None) if name}

    def refuse_to_outlast_groups(self, user: str, tenant: str | None) -> None:
        """Keeps an admin by groups from a change to their own user that could outlast those groups."""
        if user in self.sponsors_in(tenant):
            raise Forbidden(f"{user} is an admin only by groups, so another admin must make this change.")

    def _tenants(self, role: Role) -> list[str]:
        return [tenant for tenant, held in (self.roles or {}).items() if held.covers(role)]


def authenticate(context: Context, token: str) -> Caller:
    """The caller who holds a token."""
    return begin_authenticate(context, token).result()


def begin_authenticate(context: Context, token: str) -> Future[Caller]:
    """`authenticate`, for a caller that cannot block. The lookup begins after this call."""
    return context.tokens_to_check.add(sha256(token), partial(_holders, context))


def _holders(context: Context, hashes: list[str]) -> list[Caller | Exception]:
    holders: list[Caller | Exception] = []
    with context.database.read() as session:
        rows = session.execute(_BY_HASH, {"hashes": list(set(hashes))}).all()
        for wanted in hashes:
            try:
                holders.append(caller_from(session, [row for row in rows if row.sha256 == wanted]))
            except Unauthorized as refusal:
                holders.append(refusal)
    return holders


def caller_from(session: Session, rows: Rows) -> Caller:
    """The caller, from the rows that `HOLDERS` gives for one token."""
    if not rows:
        raise Unauthorized("The token is not valid.")
    token = rows[0]
    if token.expires_at is not None and token.expires_at <= time.time():
        raise Unauthorized("The token has expired." + (f" {_SIGN_IN_AGAIN}" if token.is_sso else ""))
    if token.sponsor is not None and not user_now(session, token.sponsor).administers(token.tenant):
        raise Unauthorized(
            f"The token works only while {token.sponsor}, whose groups allowed it, is an admin. If they still"
            " should be, they need to sign in again."
        )
    if token.user is None:
        caller = Caller(f"{token.tenant}/{token.name}", {token.tenant: token.role}, is_service=True)
    else:
        caller = _user_from(token.user, rows)
    # Without a role, every request would get a 404 or an empty list, which would not say why.
    is_shut_out = caller.subject is not None and not caller.has_a_role
    if (token.is_sso or is_shut_out) and not _is_confirmed(token):
        raise Unauthorized(f"The identity provider has not confirmed your groups lately. {_SIGN_IN_AGAIN}")
    if is_shut_out:
        raise Unauthorized("None of your groups at the identity provider gives a role here any more.")
    return replace(
        caller, token_id=token.id, expires_at=token.expires_at, is_sso=token.is_sso, sponsor=token.sponsor
    )


def user_now(session: Session, name: str) -> Caller:
    """A user with their present roles, and no token. One who does not exist has no role."""
    rows = session.execute(_rights(_user).where(_user.c.name == name)).all()
    return _user_from(name, rows) if rows else Caller(name, {})


def _user_from(name: str, rows: Rows) -> Caller:
    user, given = rows[0], [(row.member_of, row.member_role) for row in rows]
    by_hand = Caller(name, None if user.cluster_admin else highest_roles(given))
    if user.subject is None:
        return by_hand
    roles = by_hand.roles
    if roles is not None and _is_confirmed(user):
        by_groups = [(row.group_tenant, row.group_role) for row in rows]
        roles = None if user.group_cluster_admin else highest_roles(given + by_groups)
    return Caller(name, roles, subject=user.subject, without_groups=by_hand)


def _is_confirmed(row: Row[*tuple[Any, ...]]) -> bool:
    return row.valid_until is not None and row.valid_until > time.time()


def find_submitted(
    session: Session, caller: Caller, table: type[Submitted], row_id: str, *, to_change: bool = False
) -> Submitted:
    """A job or search that the caller sees. `to_change` locks it, and needs the caller to be a member."""
    query = select(table).where(table.id == row_id, caller.sees(table.tenant), table.deleted_at.is_(None))
    row = session.scalar(query.with_for_update() if to_change else query)
    if row is None:
        hint = _hint_at_kind(table, row_id) or _hint_at_deletion(session, caller, row_id)
        raise NotFound(f"There is no {table.kind()} {row_id!r}.{hint}")
    if to_change:
        caller.require(Role.MEMBER, row.tenant)
    return row


def _hint_at_kind(table: type[Submitted], row_id: str) -> str:
    """`shoal submit` prints either kind of id. This goes by its form, so it tells nothing of others' work."""
    if table is tables.Job and re.fullmatch("s[0-9a-f]{10}", row_id):
        return f" That is the id of a search, and `shoal searches show {row_id}` lists its trials' jobs."
    if table is tables.Search and re.fullmatch("j[0-9a-f]{10}", row_id):
        return f" That is the id of a job: see `shoal show {row_id}`."
    return ""


def _hint_at_deletion(session: Session, caller: Caller, row_id: str) -> str:
    """Other jobs, usage and notifications go on naming a deleted job."""
    entry = tables.AuditEntry
    deletion = entry.target == row_id, entry.action.in_(["job.delete", "search.delete"])
    at = session.scalar(select(entry.at).where(*deletion, caller.sees(entry.tenant)))
    return "" if at is None else f" It was deleted on {time.strftime('%Y-%m-%d', time.gmtime(at))}."


def find_job(session: Session, caller: Caller, job_id: str, *, to_change: bool = False) -> tables.Job:
    return find_submitted(session, caller, tables.Job, job_id, to_change=to_change)


def find_tenant(
    session: Session, caller: Caller, name: str, role: Role = Role.VIEWER, *, lock: bool = False
) -> tables.Tenant:
    """A tenant in which the caller has a role."""
    query = select(tables.Tenant).where(tables.Tenant.name == name, caller.sees(tables.Tenant.name))
    # The weaker lock lets jobs that refer to the tenant be inserted meanwhile.
    tenant = session.scalar(query.with_for_update(key_share=True) if lock else query)
    if tenant is None:
        own = f" Yours are: {', '.join(sorted(caller.roles))}." if caller.roles else ""
        raise NotFound(f"There is no tenant {name!r}.{own}")
    caller.require(role, name)
    return tenant


def sha256(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def new_secret() -> str:
    """A secret that is too random to be guessed, which is why a fast hash is enough to protect it."""
    return f"shoal_{secrets.token_urlsafe(32)}"


def read_or_create_secret(path: Path) -> str:
    """The secret in a file, which is made on first use and is readable by its owner alone."""
    if path.exists() and (token := decode(path.read_bytes(), str(path)).strip()):
        return token
    token = new_secret()
    with open(path, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(f"{token}\n")
    return token


def install_admin_token(session: Session, token: str) -> None:
    """Makes this the token that the first admin starts with. Any before it ends, with its sign-ins."""
    owner = session.scalar(select(tables.Token.id).filter_by(sha256=sha256(token)))
    if owner not in (None, FIRST_ADMIN):
        raise Invalid(f"SHOAL_ADMIN_TOKEN was issued as token {owner}. Choose a new random one.")
    session.merge(tables.User(name=FIRST_ADMIN, cluster_admin=True))
    session.execute(
        delete(tables.Token).filter_by(id=FIRST_ADMIN).where(tables.Token.sha256 != sha256(token))
    )
    if session.get(tables.Token, FIRST_ADMIN) is None:
        first_admin = dict.fromkeys(("id", "user", "created_by"), FIRST_ADMIN)
        session.add(tables.Token(**first_admin, sha256=sha256(token), name="first", created_at=time.time()))
