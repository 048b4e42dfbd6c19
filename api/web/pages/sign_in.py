"""Signing in, with a token or by a link, and out."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from shoal.api.rest.inputs import TheService, admitted
from shoal.api.web.guards import Form, cookie_name
from shoal.api.web.rendering import ROOT, redirect, render, url
from shoal.errors import Unauthorized
from shoal.service.context import Context
from shoal.service.identity import auth, sign_ins

router = APIRouter()

Next = Annotated[str, Query(alias="next", pattern=r"^/([a-z][^\\]*)?$", max_length=8000)]
"""Where to go afterwards. It is put behind the pages' root, so it cannot name another site."""


def link(context: Context, token: str, path: str) -> str:
    """An address that signs a browser in, once, and opens a page."""
    ticket = sign_ins.issue_ticket(context, auth.authenticate(context, token))
    return url("/sign-in", ticket=ticket, next=path)


@router.get("/sign-in")
def show(request: Request, service: TheService, then: Next = "/jobs", ticket: str = "") -> Response:
    if not ticket:
        return render(request, "sign_in.html", then=then, error=None)
    try:
        return _signed_in(request, sign_ins.redeem(service, ticket), then)
    except Unauthorized as error:
        if cookie_name(request) in request.cookies:  # Most likely the link was clicked a second time.
            return redirect(then)
        return render(request, "sign_in.html", status=401, then=then, error=str(error))


@router.post("/sign-in")
def sign_in(request: Request, service: TheService, form: Form, then: Next = "/jobs") -> Response:
    try:
        caller = admitted(request, auth.authenticate(service, form.get("token", "").strip()))
        return _signed_in(request, sign_ins.sign_in(service, caller), then)
    except Unauthorized as error:
        return render(request, "sign_in.html", status=401, then=then, error=str(error))


@router.post("/sign-out")
def sign_out(request: Request, service: TheService) -> Response:
    sign_ins.sign_out(service, request.cookies.get(cookie_name(request), ""))
    response = redirect("/sign-in")
    response.delete_cookie(cookie_name(request), ROOT)
    return response


def _signed_in(request: Request, secret: str, then: str) -> Response:
    response = redirect(then)
    # Behind a proxy that ends TLS, the request itself is plain.
    is_secure = "https" in (request.url.scheme, request.headers.get("x-forwarded-proto"))
    response.set_cookie(
        cookie_name(request),
        secret,
        sign_ins.SIGN_IN_S,
        path=ROOT,
        secure=is_secure,
        httponly=True,
        samesite="lax",
    )
    return response
