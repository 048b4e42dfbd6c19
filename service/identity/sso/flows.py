"""Signs people in: a browser by the code flow, and the command line by the device flow.

Anyone can begin a flow, so nothing is stored until the provider vouches for someone. The caller keeps the
flow's secrets, sealed under the key that all replicas share, and any replica can finish it.
"""

import secrets
import time
from collections.abc import Callable
from typing import Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError
from sqlalchemy.orm import Session

from shoal.access_wire import DeviceLogin, DeviceLoginStatus
from shoal.errors import Forbidden, Unauthorized
from shoal.service.context import Context
from shoal.service.db.database import retry_if_raced
from shoal.service.identity import auth, sign_ins, tokens
from shoal.service.identity.sso import accounts
from shoal.service.identity.sso.provider import Person, Provider, Refusal

BROWSER_FLOW_S = 900

_TOO_LATE = "This sign-in has expired. Start it again."
_NOT_OURS = "This sign-in was not started here, or is over. Start it again."


class _Flow(BaseModel):
    version: Literal[1] = 1
    expires_at: float


class BrowserFlow(_Flow):
    """What a browser keeps while it is at the provider."""

    state: str
    nonce: str = Field(repr=False)
    verifier: str = Field(repr=False)
    then: str
    """The page that was wanted."""


class _DeviceFlow(_Flow):
    device_code: str = Field(repr=False)


Flow = TypeVar("Flow", bound=_Flow)


def begin_in_browser(context: Context, provider: Provider, state: str, then: str) -> tuple[str, str]:
    """The provider's address to send a browser to, and the sealed flow that the browser must keep."""
    nonce, verifier = secrets.token_urlsafe(32), secrets.token_urlsafe(48)
    flow = BrowserFlow(
        state=state, nonce=nonce, verifier=verifier, then=then, expires_at=time.time() + BROWSER_FLOW_S
    )
    return provider.authorization_url(state, nonce, verifier), context.vault.seal(flow.model_dump_json())


def resume_in_browser(context: Context, sealed: str, state: str) -> BrowserFlow:
    """The flow that a browser kept, if the provider's answer with this state belongs to it."""
    flow = _open(context, BrowserFlow, sealed)
    if not secrets.compare_digest(flow.state.encode(), state.encode()):
        raise Unauthorized(_NOT_OURS)
    return flow


def finish_in_browser(context: Context, provider: Provider, flow: BrowserFlow, code: str) -> str:
    """A secret like that of `sign_ins.sign_in`."""
    person = provider.identify(provider.redeem_code(code, flow.verifier), nonce=flow.nonce)

    def issue(session: Session, user: str) -> str:
        token, _ = tokens.add_for_sso(session, user, sign_ins.BROWSER_TOKEN, sign_ins.SIGN_IN_S)
        return sign_ins.add(session, token.id, is_ticket=False)

    return _admit(context, provider, person, issue)


def begin_on_device(context: Context, provider: Provider) -> DeviceLogin:
    """A code for the user to confirm at the provider, and a handle with which to ask whether they have."""
    begun = provider.authorize_device()
    flow = _DeviceFlow(device_code=begun.device_code, expires_at=time.time() + begun.expires_in)
    return DeviceLogin(
        url=begun.verification_uri_complete or begun.verification_uri,
        code=begun.user_code,
        handle=context.vault.seal(flow.model_dump_json()),
        interval_s=max(begun.interval, 1),
        expires_in_s=begun.expires_in,
    )


def poll_on_device(context: Context, provider: Provider, handle: str) -> DeviceLoginStatus:
    """Asks the provider once whether the user has confirmed, and issues a token if they have."""
    flow = _open(context, _DeviceFlow, handle)
    try:
        granted = provider.redeem_device_code(flow.device_code)
    except Refusal as refusal:
        if refusal.code in ("authorization_pending", "slow_down"):
            return DeviceLoginStatus(secret=None, slow_down=refusal.code == "slow_down")
        if refusal.code == "expired_token":
            raise Unauthorized(_TOO_LATE) from None
        raise

    def issue(session: Session, user: str) -> str:
        return tokens.add_for_sso(session, user, "command-line", tokens.SSO_TOKEN_S)[1]

    return DeviceLoginStatus(secret=_admit(context, provider, provider.identify(granted), issue))


def _open(context: Context, kind: type[Flow], sealed: str) -> Flow:
    try:
        flow = kind.model_validate_json((sealed.isascii() and context.vault.open(sealed)) or "")
    except ValidationError:
        raise Unauthorized(_NOT_OURS) from None
    if flow.expires_at <= time.time():
        raise Unauthorized(_TOO_LATE)
    return flow


def _admit(context: Context, provider: Provider, person: Person, issue: Callable[[Session, str], str]) -> str:
    """Brings a person's user up to date, and returns the secret that `issue` makes for that user."""

    def transaction() -> str | None:
        with context.database.write() as session:
            account = accounts.find_or_create(session, provider.settings, person)
            accounts.confirm(session, provider.settings, account, person)
            if person.refresh_token:
                account.sealed_refresh_token = context.vault.seal(person.refresh_token)
            return issue(session, account.user) if auth.user_now(session, account.user).has_a_role else None

    # The refusal comes after the commit, so that the loss of the last role counts for the user's tokens too.
    if secret := retry_if_raced(transaction):
        return secret
    raise Forbidden(accounts.no_role(provider.settings, person))
