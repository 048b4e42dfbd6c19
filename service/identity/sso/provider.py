"""Talks to the OpenID Connect provider, and verifies what it says."""

import ssl
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, TypeVar
from urllib.parse import urlencode, urlsplit

import httpx
from authlib.oauth2.auth import ClientAuth
from authlib.oauth2.rfc6749.parameters import prepare_grant_uri
from authlib.oauth2.rfc7636 import create_s256_code_challenge
from authlib.oidc.core import CodeIDToken
from joserfc import jws, jwt
from joserfc.errors import BadSignatureError, InvalidKeyIdError, JoseError
from joserfc.jwk import KeySet
from pydantic import AfterValidator, BaseModel, Field, ValidationError

from shoal.errors import Invalid, Unauthorized, Unavailable
from shoal.service.settings import Settings

CALLBACK_PATH = "/ui/sign-in/callback"

_TIMEOUT_S = 10
_CACHE_S = 300
"""How long the provider's endpoints and keys are kept, and so how long a withdrawn key is still trusted."""
_CLOCK_SKEW_S = 60
# `none` and HMAC are left out: only the holder of one of the provider's private keys may sign an ID token.
_ALGORITHMS = [f"{kind}{bits}" for kind in ("RS", "PS", "ES") for bits in (256, 384, 512)]
_SIGNATURES = jws.JWSRegistry(algorithms=_ALGORITHMS, strict_check_header=False)

Answer = TypeVar("Answer", bound=BaseModel)


class Refusal(Unauthorized):
    """An error reply of OAuth, such as `invalid_grant`."""

    def __init__(self, code: str, description: str = "") -> None:
        cause = f"{code}: {description.rstrip('.')}" if description else code
        super().__init__(f"The identity provider refused ({cause[:300]}).")
        self.code = code


def _protected(url: str) -> str:
    parts = urlsplit(url)
    is_loopback = parts.scheme == "http" and parts.hostname in ("localhost", "127.0.0.1", "::1")
    if not (is_loopback or (parts.scheme == "https" and parts.hostname)):
        raise ValueError(f"{url!r} is not an https:// URL")
    return url


Endpoint = Annotated[str, AfterValidator(_protected)]


class Metadata(BaseModel):
    """What Shoal uses of the provider's discovery document."""

    issuer: str
    authorization_endpoint: Endpoint
    token_endpoint: Endpoint
    jwks_uri: Endpoint
    userinfo_endpoint: Endpoint | None = None
    device_authorization_endpoint: Endpoint | None = None
    token_endpoint_auth_methods_supported: list[str] = ["client_secret_basic"]


class Tokens(BaseModel):
    """The token endpoint's answer. After a refresh, it need not hold an ID token."""

    access_token: str = Field(repr=False)
    id_token: str | None = Field(None, repr=False)
    refresh_token: str | None = Field(None, repr=False)


class DeviceAuthorization(BaseModel):
    """The start of a device flow, from section 3.2 of RFC 8628."""

    device_code: str = Field(repr=False)
    user_code: str
    verification_uri: str
    verification_uri_complete: str | None = None
    expires_in: int
    interval: int = 5


@dataclass(frozen=True)
class Person:
    """Someone as the provider describes them now."""

    issuer: str
    subject: str
    groups: frozenset[str]
    name: str | None
    """None if the provider gives no name, or an e-mail address that it says it has not verified."""
    refresh_token: str | None = field(repr=False)


class Provider:
    """The provider that the settings name. It is first contacted when it is needed, so it may be down.

    A method raises `Unauthorized` if the provider refuses or is not to be believed, and `Unavailable` if it
    gives no usable answer.
    """

    def __init__(self, settings: Settings) -> None:
        if not (settings.oidc_issuer and settings.oidc_client_id and settings.public_url):
            raise Invalid(
                "Single sign-on needs SHOAL_OIDC_ISSUER, SHOAL_OIDC_CLIENT_ID and SHOAL_PUBLIC_URL."
            )
        try:
            self.issuer = _protected(settings.oidc_issuer)
        except ValueError as error:
            raise Invalid(f"SHOAL_OIDC_ISSUER: {error}.") from None
        if "openid" not in settings.oidc_scopes.split():
            raise Invalid("SHOAL_OIDC_SCOPES must include openid.")
        if settings.oidc_max_age_s <= settings.oidc_recheck_s:
            raise Invalid("SHOAL_OIDC_MAX_AGE_S must be longer than SHOAL_OIDC_RECHECK_S.")
        self.settings = settings
        self.public_url = settings.public_url.rstrip("/")
        self.redirect_uri = self.public_url + CALLBACK_PATH
        self._client_id = settings.oidc_client_id
        self._documents: dict[str, tuple[float, dict[str, Any]]] = {}

    def metadata(self) -> Metadata:
        found = _read(Metadata, self._cached(f"{self.issuer.rstrip('/')}/.well-known/openid-configuration"))
        if found.issuer != self.issuer:
            raise Unavailable(f"SHOAL_OIDC_ISSUER is {self.issuer}, but the provider says {found.issuer}.")
        return found

    def keys(self) -> KeySet:
        document: Any = self._cached(self.metadata().jwks_uri)
        try:
            return KeySet.import_key_set(document)
        except (JoseError, ValueError, LookupError, TypeError) as error:
            raise Unavailable(f"The identity provider's keys cannot be read: {error}") from error

    def check(self) -> str:
        """Tries what can be tried without a user, and says what was found."""
        self.keys()
        try:
            self.refresh("not-a-refresh-token")
        except Refusal as refusal:
            # A provider checks the client first, so any other refusal shows that it knows the secret.
            if refusal.code == "invalid_client":
                raise Invalid(f"{refusal} Check SHOAL_OIDC_CLIENT_ID and SHOAL_OIDC_CLIENT_SECRET.") from None
        lack = "" if self.metadata().device_authorization_endpoint else " It has no device flow."
        return f"{self.issuer} answers. It must allow the redirect URI {self.redirect_uri}.{lack}"

    def authorization_url(self, state: str, nonce: str, verifier: str) -> str:
        """Where a browser begins the code flow."""
        scopes = self.settings.oidc_scopes.split()
        return prepare_grant_uri(
            self.metadata().authorization_endpoint,
            self._client_id,
            "code",
            self.redirect_uri,
            scopes,
            state,
            nonce=nonce,
            code_challenge=create_s256_code_challenge(verifier),
            code_challenge_method="S256",
            prompt="consent" if "offline_access" in scopes and self.settings.oidc_ask_consent else None,
        )

    def redeem_code(self, code: str, verifier: str) -> Tokens:
        return self._grant(
            "authorization_code", code=code, code_verifier=verifier, redirect_uri=self.redirect_uri
        )

    def authorize_device(self) -> DeviceAuthorization:
        endpoint = self.metadata().device_authorization_endpoint
        if endpoint is None:
            raise Invalid("The identity provider has no device flow. Sign in to the pages, and make a token.")
        return _read(DeviceAuthorization, self._post(endpoint, scope=self.settings.oidc_scopes))

    def redeem_device_code(self, device_code: str) -> Tokens:
        return self._grant("urn:ietf:params:oauth:grant-type:device_code", device_code=device_code)

    def refresh(self, refresh_token: str) -> Tokens:
        return self._grant("refresh_token", refresh_token=refresh_token)

    def identify(self, tokens: Tokens, *, nonce: str | None = None, subject: str | None = None) -> Person:
        """Whom the tokens are for. After a refresh, `subject` is whom they must be for."""
        claims = self._verified(tokens.id_token, tokens.access_token, nonce) if tokens.id_token else {}
        subject = subject or claims.get("sub")
        if not subject:
            raise Unauthorized("The identity provider sent no ID token.")
        _require_subject(claims.get("sub", subject), subject)

        user_claim, groups_claim = self.settings.oidc_user_claim, self.settings.oidc_groups_claim
        endpoint = self.metadata().userinfo_endpoint
        # Many providers keep the ID token small, and give other claims only here.
        if endpoint and None in (_claim(claims, user_claim), _claim(claims, groups_claim)):
            more = self._request("GET", endpoint, {"Authorization": f"Bearer {tokens.access_token}"})
            _require_subject(more.get("sub"), subject)
            claims = more | claims

        name, groups = _claim(claims, user_claim), _claim(claims, groups_claim) or []
        is_unverified = user_claim == "email" and claims.get("email_verified") in (False, "false")
        return Person(
            issuer=self.issuer,
            subject=subject,
            groups=frozenset(map(str, groups if isinstance(groups, list) else [groups])),
            name=name if isinstance(name, str) and not is_unverified else None,
            refresh_token=tokens.refresh_token,
        )

    def _verified(self, id_token: str, access_token: str, nonce: str | None) -> dict[str, Any]:
        try:
            try:
                token = jwt.decode(id_token, self.keys(), registry=_SIGNATURES)
            except (InvalidKeyIdError, BadSignatureError):
                self._documents.clear()  # The provider may have a new key.
                token = jwt.decode(id_token, self.keys(), registry=_SIGNATURES)
            expected = {"client_id": self._client_id, "nonce": nonce, "access_token": access_token}
            claims = CodeIDToken(token.claims, token.header, {"iss": {"value": self.issuer}}, expected)
            claims.validate(leeway=_CLOCK_SKEW_S)
        except (JoseError, ValueError) as error:
            cause = getattr(error, "description", None) or str(error)
            raise Unauthorized(f"The identity provider's ID token is not valid: {cause}.") from error
        return token.claims

    def _grant(self, grant_type: str, **form: str) -> Tokens:
        return _read(Tokens, self._post(self.metadata().token_endpoint, grant_type=grant_type, **form))

    def _post(self, url: str, **form: str) -> dict[str, Any]:
        """Sends a form in the name of Shoal's client."""
        given = self.settings.oidc_client_secret
        secret = given.get_secret_value().strip() if given else None
        takes_basic = "client_secret_basic" in self.metadata().token_endpoint_auth_methods_supported
        method = "none" if not secret else "client_secret_basic" if takes_basic else "client_secret_post"
        url, headers, body = ClientAuth(self._client_id, secret, method).prepare(
            "POST", url, {"Content-Type": "application/x-www-form-urlencoded"}, urlencode(form)
        )
        return self._request("POST", url, headers, body)

    def _cached(self, url: str) -> dict[str, Any]:
        fresh_until, document = self._documents.get(url, (0.0, {}))
        if time.monotonic() >= fresh_until:
            document = self._request("GET", url, {})
            self._documents[url] = time.monotonic() + _CACHE_S, document
        return document

    def _request(self, method: str, url: str, headers: Mapping[str, str], body: str = "") -> dict[str, Any]:
        headers = {"Accept": "application/json", **headers}
        try:
            reply = httpx.request(
                method, url, headers=headers, content=body, timeout=_TIMEOUT_S, verify=self._tls
            )
        except httpx.HTTPError as error:
            raise Unavailable(f"The identity provider does not answer at {url}: {error}") from error
        try:
            document = reply.json()
        except ValueError:
            document = None
        if isinstance(document, dict):
            if reply.status_code in (400, 401, 403) and "error" in document:
                raise Refusal(str(document["error"]), str(document.get("error_description") or ""))
            if reply.is_success:
                return document
        raise Unavailable(f"The identity provider gave no usable answer at {url} (HTTP {reply.status_code}).")

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        """Trusts the system's certificates, among which a company's own authority usually is."""
        return ssl.create_default_context()


def _read(kind: type[Answer], document: dict[str, Any]) -> Answer:
    try:
        return kind.model_validate(document)
    except ValidationError as error:
        fault = error.errors()[0]
        # The error itself quotes the document, which may hold tokens.
        raise Unavailable(f"The identity provider gave a bad {fault['loc'][0]}: {fault['msg']}.") from None


def _require_subject(found: object, subject: object) -> None:
    if not isinstance(found, str) or found != subject:
        raise Unauthorized("The identity provider answered about another person.")


def _claim(claims: Mapping[str, Any], name: str) -> Any:
    """A claim by its name, which may be a URL with dots, or else by a path such as `realm_access.roles`."""
    if name in claims:
        return claims[name]
    first, _, rest = name.partition(".")
    return _claim(claims[first], rest) if isinstance(claims.get(first), dict) else None
