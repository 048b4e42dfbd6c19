"""Secrets that stand in for a token, so that the token itself is never in a cookie or a link.

Each ends when it expires or when its token does. Only hashes are stored.
"""

import secrets
import time

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from shoal.errors import Unauthorized
from shoal.service.context import Context
from shoal.service.db import tables
from shoal.service.identity import audit, auth
from shoal.service.identity.auth import Caller, sha256

SIGN_IN_S = 14 * 86400
TICKET_S = 3600
BROWSER_TOKEN = "browser"
"""The name of the token behind a browser's sign-in through the identity provider."""


def sign_in(context: Context, caller: Caller) -> str:
    """A secret for a browser to keep."""
    with context.database.write() as session:
        return _sign_in(session, caller)


def issue_ticket(context: Context, caller: Caller) -> str:
    """A secret for a link, which is good for one sign-in and for nothing else."""
    with context.database.write() as session:
        return add(session, caller.token_id, is_ticket=True)


def redeem(context: Context, ticket: str) -> str:
    """Trades a ticket for a secret like that of `sign_in`."""
    with context.database.write() as session:
        rows = _holders(session, ticket, is_ticket=True)
        spent = delete(tables.SignIn).filter_by(sha256=sha256(ticket)).returning(tables.SignIn.sha256)
        if not (rows and session.scalar(spent)):
            raise Unauthorized("This link has been used already, or has expired.")
        return _sign_in(session, auth.caller_from(session, rows))


def authenticate(context: Context, secret: str) -> Caller:
    """The caller who signed in."""
    with context.database.read() as session:
        return auth.caller_from(session, _holders(session, secret, is_ticket=False))


def sign_out(context: Context, secret: str) -> None:
    """Ends a sign-in, whoever holds a copy of its secret."""
    with context.database.write() as session:
        ended = delete(tables.SignIn).filter_by(sha256=sha256(secret)).returning(tables.SignIn.token_id)
        if token_id := session.scalar(ended):
            # Single sign-on made such a token for this sign-in alone.
            session.execute(delete(tables.Token).filter_by(id=token_id, is_sso=True, name=BROWSER_TOKEN))


def add(session: Session, token_id: str, *, is_ticket: bool) -> str:
    """A new secret that stands in for a token."""
    secret, now = secrets.token_urlsafe(32), time.time()
    session.execute(delete(tables.SignIn).where(tables.SignIn.expires_at <= now))
    expires_at = now + (TICKET_S if is_ticket else SIGN_IN_S)
    session.add(
        tables.SignIn(sha256=sha256(secret), token_id=token_id, is_ticket=is_ticket, expires_at=expires_at)
    )
    return secret


def _sign_in(session: Session, caller: Caller) -> str:
    audit.record(session, caller, "token.sign_in", None, caller.token_id)
    return add(session, caller.token_id, is_ticket=False)


def _holders(session: Session, secret: str, *, is_ticket: bool) -> auth.Rows:
    table = tables.SignIn
    token_id = select(table.token_id).filter_by(sha256=sha256(secret), is_ticket=is_ticket)
    token_id = token_id.where(table.expires_at > time.time())
    return session.execute(auth.HOLDERS.where(tables.Token.id == token_id.scalar_subquery())).all()
