"""Who is calling, and what they may do. Another tenant's things are answered as if they did not exist."""

import hashlib
import os
import re
import secrets
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from sqlalchemy import ColumnElement, Row, bindparam, delete, select, true
from sqlalchemy.orm import InstrumentedAttribute, Session

from shoal.access_wire import Role
from shoal.errors import Forbidden, Invalid, NotFound, Unauthorized
from shoal.service.context import Context
from shoal.service.db import tables
from shoal.text import decode

Submitted = TypeVar("Submitted", bound=tables.Submitted)

FIRST_ADMIN = "admin"
"""The user that every installation has, and the id of the token that it starts with."""

_token, _member = tables.Token.__table__, tables.Member.__table__
HOLDERS = select(
    *_token.c["id", "name", "user", "tenant", "role", "expires_at"],
    tables.User.__table__.c.cluster_admin,
    _member.c.tenant.label("member_of"),
    _member.c.role.label("member_role"),
).select_from(_token.outerjoin(tables.User.__table__).outerjoin(_member, _member.c.user == _token.c.user))
"""All that `caller_from` needs, a row for each role. Every request runs this, and nothing is cached."""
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

    @property
    def is_cluster_admin(self) -> bool:
        return self.roles is None

    @property
    def home_tenant(self) -> str:
        """The tenant for work that names none."""
        choices = self._tenants(Role.MEMBER) or self._tenants(Role.VIEWER)
        return choices[0] if len(choices) == 1 else "default"

    def has(self, role: Role, tenant: str) -> bool:
        return self.is_cluster_admin or tenant in self._tenants(role)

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

    def _tenants(self, role: Role) -> list[str]:
        return [tenant for tenant, held in (self.roles or {}).items() if held.covers(role)]


def authenticate(context: Context, token: str) -> Caller:
    """The caller who holds a token."""
    return begin_authenticate(context, token).result()


def begin_authenticate(context: Context, token: str) -> Future[Caller]:
    """`authenticate`, for a caller that cannot block. The lookup begins after this call."""
    return context.tokens_to_check.add(sha256(token), partial(_holders, context))


def _holders(context: Context, hashes: list[str]) -> list[Caller | Exception]:
    with context.database.read() as session:
        rows = session.execute(_BY_HASH, {"hashes": list(set(hashes))}).all()
    holders: list[Caller | Exception] = []
    for wanted in hashes:
        try:
            holders.append(caller_from([row for row in rows if row.sha256 == wanted]))
        except Unauthorized as refusal:
            holders.append(refusal)
    return holders


def caller_from(rows: Sequence[Row[*tuple[Any, ...]]]) -> Caller:
    """The caller, from the rows that `HOLDERS` gives for one token."""
    if not rows:
        raise Unauthorized("The token is not valid.")
    token = rows[0]
    if token.expires_at is not None and token.expires_at <= time.time():
        raise Unauthorized("The token has expired.")
    if token.user is None:
        name, roles = f"{token.tenant}/{token.name}", {token.tenant: token.role}
    else:
        name, roles = token.user, {row.member_of: row.member_role for row in rows if row.member_of}
    return Caller(
        name, None if token.cluster_admin else roles, token.user is None, token.id, token.expires_at
    )


def find_submitted(
    session: Session, caller: Caller, table: type[Submitted], row_id: str, *, to_change: bool = False
) -> Submitted:
    """A job or search that the caller sees. `to_change` locks it, and needs the caller to be a member."""
    query = select(table).where(table.id == row_id, caller.sees(table.tenant), table.deleted_at.is_(None))
    row = session.scalar(query.with_for_update() if to_change else query)
    if row is None:
        raise NotFound(f"There is no {table.kind()} {row_id!r}.{_hint_at_kind(table, row_id)}")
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
