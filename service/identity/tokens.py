"""Issuing, listing and revoking tokens. Only a secret's hash is stored."""

import secrets
import time

from sqlalchemy import ColumnElement, delete, func, select
from sqlalchemy.orm import Session

from shoal.access_wire import DAY_S, IssuedToken, NewToken, Role, Token
from shoal.errors import Conflict, Forbidden, Invalid, NotFound
from shoal.service.context import Context
from shoal.service.db import tables
from shoal.service.db.paging import paginate
from shoal.service.db.replies import from_row
from shoal.service.identity import audit, users
from shoal.service.identity.auth import FIRST_ADMIN, Caller, find_tenant, new_secret, sha256
from shoal.wire import Page

MAX_TOKENS = 100
"""The most for one user, or for one tenant's services. More tokens would get round each one's rate limit."""
MAX_SSO_TOKENS = 20
"""The most that a user has from single sign-on, besides those. A further sign-in ends the oldest."""
SSO_TOKEN_S = 90 * DAY_S
"""The longest life of a token that comes from single sign-on, or is issued with one that does."""


def issue(context: Context, caller: Caller, new: NewToken, key: str | None = None) -> IssuedToken:
    """Makes a token. This is the one time that its secret is known. A repeat with the same key is refused."""
    secret, now = new_secret(), time.time()
    token = tables.Token(
        id=_new_id(key and f"{caller.name} {key} {new.model_dump_json()}"),
        sha256=sha256(secret),
        name=new.name,
        user=None if new.tenant else new.user or caller.name,
        tenant=new.tenant,
        role=new.role,
        created_by=caller.name,
        created_at=now,
        expires_at=None if new.expires_in_s is None else now + new.expires_in_s,
    )
    with context.database.write() as session:
        _lock_holder(session, caller, token)
        # The audit trail also knows of a token that has been revoked since.
        if key and audit.has_entry(session, "token.create", token.id):
            raise Conflict(f"The token {new.name} was made already, and its secret is not shown again.")
        if latest := latest_expiry(caller, now):
            token.expires_at = min(token.expires_at or latest, latest)
        token.sponsor = _sponsor(caller, token)
        _make_room(session, token, now)
        session.add(token)
        audit.record(session, caller, "token.create", token.tenant, token.id, _purpose(token))
    return from_row(IssuedToken, token, secret=secret)


def latest_expiry(caller: Caller, now: float) -> float | None:
    """The limit on a token that the caller issues. Without one, a stolen token could be renewed for ever."""
    if caller.is_cluster_admin:
        return None
    return now + SSO_TOKEN_S if caller.is_sso else caller.expires_at


def add_for_sso(session: Session, user: str, name: str, lifetime_s: float) -> tuple[tables.Token, str]:
    """A token and its secret, for a locked user who has just signed in through the identity provider."""
    table, secret, now = tables.Token, new_secret(), time.time()
    earlier = (table.user == user) & table.is_sso
    kept = select(table.id).where(earlier, table.expires_at > now).order_by(table.created_at.desc())
    session.execute(delete(table).where(earlier, table.id.not_in(kept.limit(MAX_SSO_TOKENS - 1))))
    token = table(
        id=_new_id(),
        sha256=sha256(secret),
        name=name,
        user=user,
        created_by=user,
        created_at=now,
        expires_at=now + lifetime_s,
        is_sso=True,
    )
    session.add(token)
    session.flush()
    holder = Caller(user, {}, token_id=token.id)
    audit.record(session, holder, "token.sign_in", None, token.id, f"{name}, by single sign-on")
    return token, secret


def list_tokens(
    context: Context, caller: Caller, *, own: bool | None = None, cursor: str | None = None, limit: int = 100
) -> Page[Token]:
    """The tokens that the caller may revoke, by id. `own` chooses the caller's own, or all the others."""
    query = select(tables.Token).where(_managed_by(caller))
    if own is not None:
        query = query.where(_held_by(caller) if own else ~_held_by(caller))
    with context.database.read() as session:
        page = paginate(session, query, tables.Token.id, cursor, limit)
    return from_row(Page[Token], page)


def revoke(context: Context, caller: Caller, token_id: str) -> None:
    """Ends a token and its sign-ins, from the next request on."""
    query = select(tables.Token).filter_by(id=token_id).where(_managed_by(caller))
    with context.database.write() as session:
        token = session.scalar(query.with_for_update())
        if token is None:
            raise NotFound(f"There is no token {token_id!r}.")
        if token.id == FIRST_ADMIN:
            raise Conflict("The service starts with this token. Start it with another SHOAL_ADMIN_TOKEN.")
        session.delete(token)
        audit.record(session, caller, "token.revoke", token.tenant, token.id, _purpose(token))


def _new_id(seed: str | None = None) -> str:
    return f"t{sha256(seed)[:10] if seed else secrets.token_hex(5)}"


def _lock_holder(session: Session, caller: Caller, token: tables.Token) -> None:
    """Refuses a token that is not the caller's to give."""
    if token.tenant is not None:
        find_tenant(session, caller, token.tenant, Role.ADMIN, lock=True)
    if caller.is_service:
        raise Forbidden("A service token cannot issue tokens.")
    if token.user is not None:
        if token.user != caller.name:
            caller.require_admin()
        users.find(session, token.user)


def _sponsor(caller: Caller, token: tables.Token) -> str | None:
    """A user's own token follows their roles. Any other would keep what a removed group takes away."""
    if token.user == caller.name:
        return caller.sponsor
    sponsors = caller.sponsors_in(token.tenant)
    if len(sponsors) > 1:
        raise Forbidden(f"Your token depends on {caller.sponsor}. Use single sign-on to issue this one.")
    return next(iter(sponsors), None)


def _make_room(session: Session, token: tables.Token, now: float) -> None:
    table = tables.Token
    same_holder = (table.user == token.user) & (table.tenant == token.tenant) & ~table.is_sso
    session.execute(delete(table).where(same_holder, table.expires_at <= now))
    if session.scalars(select(func.count()).where(same_holder)).one() >= MAX_TOKENS:
        raise Invalid(f"{token.user or token.tenant} has {MAX_TOKENS} tokens, which is the most. Revoke one.")


def _held_by(caller: Caller) -> ColumnElement[bool]:
    table = tables.Token
    return table.id == caller.token_id if caller.is_service else table.user.is_not_distinct_from(caller.name)


def _managed_by(caller: Caller) -> ColumnElement[bool]:
    return _held_by(caller) | caller.sees(tables.Token.tenant, Role.ADMIN)


def _purpose(token: tables.Token) -> str:
    return f"{token.name}, for {token.user}" if token.user else f"{token.name}, as {token.role}"
