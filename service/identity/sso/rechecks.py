"""Reads each user's groups again with their refresh token, so that roles follow without a new sign-in."""

import time

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from shoal.errors import ShoalError, Unavailable
from shoal.service.context import Context
from shoal.service.db import tables
from shoal.service.identity import audit
from shoal.service.identity.sso import accounts
from shoal.service.identity.sso.provider import Provider, Refusal

_BATCH = 20
_RETRY_S = 60
_CLAIM_S = 120
"""Longer than a recheck can take. A provider may revoke a refresh token that two replicas both use."""


def run(context: Context, provider: Provider | None) -> None:
    """Does a batch of the work that is due. If an account's check fails, the others are still made."""
    _withdraw_lapsed(context)
    if provider is None:
        return
    table = tables.Account
    # A refresh token of an earlier issuer must not be sent to this one.
    due = select(table.user).filter_by(issuer=provider.issuer).where(table.sealed_refresh_token.is_not(None))
    due = due.where(table.recheck_at <= time.time()).order_by(table.recheck_at).limit(_BATCH)
    with context.database.read() as session:
        names = session.scalars(due).all()
    failure = None
    for name in names:
        try:
            _recheck(context, provider, name)
        except ShoalError as error:
            failure = error
    if failure:
        raise Unavailable(f"Users' groups cannot be checked. {failure}")


def _withdraw_lapsed(context: Context) -> None:
    """Makes the lists and the audit trail show a lapse. Requests check the time for themselves."""
    table, now = tables.Account, time.time()
    lapsed = select(table.user).where(table.valid_until > 0, table.valid_until <= now).limit(_BATCH)
    with context.database.read() as session:
        names = session.scalars(lapsed).all()
    for name in names:
        with context.database.write() as session:
            if (account := accounts.lock(session, name)) and account.valid_until <= now:
                accounts.withdraw(session, account, "as the provider has not confirmed the groups in time")


def _recheck(context: Context, provider: Provider, name: str) -> None:
    with context.database.write() as session:
        account = accounts.lock(session, name)
        if not (account and account.sealed_refresh_token and account.recheck_at <= time.time()):
            return
        refresh_token = context.vault.open(account.sealed_refresh_token)
        if refresh_token is None:  # SHOAL_SECRETS_KEY has changed. The next sign-in brings another.
            account.sealed_refresh_token = None
            return
        subject, claim = account.subject, time.time() + _CLAIM_S
        account.recheck_at = claim

    try:
        granted = provider.refresh(refresh_token)
        if granted.refresh_token:  # The one that was used may now be void, so this is kept whatever follows.
            with context.database.write() as session:
                if account := _still_claimed(session, name, claim):
                    account.sealed_refresh_token = context.vault.seal(granted.refresh_token)
        person = provider.identify(granted, subject=subject)
    except ShoalError as error:
        # Any other refusal, such as that of a wrong client secret, says nothing about this person.
        is_ended = isinstance(error, Refusal) and error.code == "invalid_grant"
        with context.database.write() as session:
            if account := _still_claimed(session, name, claim):
                account.recheck_at = time.time() + min(_RETRY_S, provider.settings.oidc_recheck_s)
                if is_ended:
                    _sign_out(session, account)
        if is_ended:
            return
        raise

    with context.database.write() as session:
        if account := _still_claimed(session, name, claim):
            accounts.confirm(session, provider.settings, account, person)


def _still_claimed(session: Session, name: str, claim: float) -> tables.Account | None:
    """The locked account, unless a sign-in or an admin has changed it meanwhile, which is newer news."""
    account = accounts.lock(session, name)
    return account if account and account.recheck_at == claim else None


def _sign_out(session: Session, account: tables.Account) -> None:
    """Follows the provider, which has ended a person's session or disabled them. It does not say which."""
    cause, token, now = "as the provider has ended the session", tables.Token, time.time()
    account.sealed_refresh_token = None
    accounts.withdraw(session, account, cause)
    open_ones = update(token).filter_by(user=account.user, is_sso=True).where(token.expires_at > now)
    session.execute(open_ones.values(expires_at=now))
    audit.record(session, accounts.PROVIDER, "user.sign_out", None, account.user, cause)
