"""Signing in, with a token, by a link or through the identity provider, and out."""

import json
import secrets
from typing import Annotated
from urllib.parse import urlsplit

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import RedirectResponse

from shoal.api.rest.inputs import TheService, admitted
from shoal.api.rest.problems import headers_for
from shoal.api.rest.strangers import provider_for_stranger
from shoal.api.web.guards import Form, cookie_name
from shoal.api.web.rendering import ROOT, redirect, render, url
from shoal.errors import ShoalError, Unauthorized
from shoal.service.context import Context
from shoal.service.identity import auth, sign_ins
from shoal.service.identity.sso import flows
from shoal.service.identity.sso.provider import CALLBACK_PATH, Refusal

router = APIRouter()

Next = Annotated[str, Query(alias="next", pattern=r"^/([a-z][^\\]*)?$", max_length=8000)]
"""Where to go afterwards. It is put behind the pages' root, so it cannot name another site."""

_LONGEST_KEPT_NEXT = 2000
"""The most of that address, as JSON, that a flow's cookie holds. Browsers drop a cookie of over 4 kB."""


def link(context: Context, token: str, path: str) -> str:
    """An address that signs a browser in, once, and opens a page."""
    ticket = sign_ins.issue_ticket(context, auth.authenticate(context, token))
    return url("/sign-in", ticket=ticket, next=path)


@router.get("/sign-in")
def show(request: Request, service: TheService, then: Next = "/jobs", ticket: str = "") -> Response:
    if not ticket:
        return _form(request, then)
    try:
        return _signed_in(request, sign_ins.redeem(service, ticket), then)
    except Unauthorized as error:
        if cookie_name(request) in request.cookies:  # Most likely the link was clicked a second time.
            return redirect(then)
        return _form(request, then, status=401, error=str(error))


@router.post("/sign-in")
def sign_in(request: Request, service: TheService, form: Form, then: Next = "/jobs") -> Response:
    try:
        caller = admitted(request, auth.authenticate(service, form.get("token", "").strip()))
        return _signed_in(request, sign_ins.sign_in(service, caller), then)
    except Unauthorized as error:
        return _form(request, then, status=401, error=str(error))


@router.get("/sign-in/sso")
def begin_sso(request: Request, service: TheService, then: Next = "/jobs") -> Response:
    """A link leads here, since the policy's `form-action` forbids a form's redirect to the provider."""
    state = secrets.token_urlsafe(32)
    kept = then if len(json.dumps(then)) <= _LONGEST_KEPT_NEXT else "/jobs"
    try:
        with provider_for_stranger(request, "begin a sign-in") as provider:
            address, sealed = flows.begin_in_browser(service, provider, state, kept)
    except ShoalError as error:
        return _sso_failed(request, then, error)
    response = RedirectResponse(address, 303, {"Cache-Control": "no-store"})
    _set_cookie(request, response, _flow_cookie(state), sealed, flows.BROWSER_FLOW_S, CALLBACK_PATH)
    return response


@router.get(CALLBACK_PATH.removeprefix(ROOT))
def finish_sso(
    request: Request,
    service: TheService,
    state: str = "",
    code: str = "",
    error: str = "",
    error_description: str = "",
) -> Response:
    """The provider sends the browser back here. Nothing in the address is used unless its state is right."""
    cookie, then = _flow_cookie(state), "/jobs"
    try:
        flow = flows.resume_in_browser(service, request.cookies.get(cookie, ""), state)
        then = flow.then
        if error:
            raise Refusal(error, error_description)
        with provider_for_stranger(request, "finish a sign-in") as provider:
            response = _signed_in(request, flows.finish_in_browser(service, provider, flow, code), then)
    except ShoalError as failure:
        response = _sso_failed(request, then, failure)
    response.delete_cookie(cookie, CALLBACK_PATH)
    return response


@router.post("/sign-out")
def sign_out(request: Request, service: TheService) -> Response:
    sign_ins.sign_out(service, request.cookies.get(cookie_name(request), ""))
    response = redirect("/sign-in")
    response.delete_cookie(cookie_name(request), ROOT)
    return response


def _form(request: Request, then: str, status: int = 200, error: str = "", sso_error: str = "") -> Response:
    provider = request.app.state.service.provider
    # The flow's cookie must be set at the address that the provider sends the browser back to.
    sso_at = provider and provider.public_url
    is_elsewhere = sso_at and urlsplit(sso_at).netloc.lower() != request.url.netloc.lower()
    errors = {"error": error, "sso_error": sso_error}
    return render(
        request, "sign_in.html", status=status, then=then, sso_at=sso_at, is_elsewhere=is_elsewhere, **errors
    )


def _sso_failed(request: Request, then: str, error: ShoalError) -> Response:
    response = _form(request, then, status=error.status, sso_error=str(error))
    response.headers.update(headers_for(error))
    return response


def _flow_cookie(state: str) -> str:
    """Each flow has a cookie of its own, so that several tabs can sign in at once."""
    return f"shoal_sso_{auth.sha256(state)[:12]}"


def _signed_in(request: Request, secret: str, then: str) -> Response:
    response = redirect(then)
    _set_cookie(request, response, cookie_name(request), secret, sign_ins.SIGN_IN_S, ROOT)
    return response


def _set_cookie(request: Request, response: Response, name: str, value: str, life_s: int, path: str) -> None:
    # Behind a proxy that ends TLS, the request itself is plain.
    is_secure = "https" in (request.url.scheme, request.headers.get("x-forwarded-proto"))
    response.set_cookie(name, value, life_s, path=path, secure=is_secure, httponly=True, samesite="lax")
