"""The viewer's own tokens, and those of others that they may revoke."""

import secrets
import time
from collections.abc import Mapping
from datetime import UTC, datetime

from fastapi import APIRouter, Request, Response

from shoal import specfile
from shoal.access_wire import DAY_S, IssuedToken, NewToken, Role
from shoal.api.rest.inputs import TheService
from shoal.api.web import forms
from shoal.api.web.guards import Form, Viewer
from shoal.api.web.paging import PAGE_SIZE, TheTrail, Trail
from shoal.api.web.rendering import redirect, render
from shoal.errors import Conflict, Invalid
from shoal.service.context import Context
from shoal.service.identity import tokens
from shoal.service.identity.auth import FIRST_ADMIN, Caller
from shoal.service.tenants import tenants
from shoal.text import counted
from shoal.wire import MAX_PAGE

router = APIRouter(prefix="/tokens")

_FIELDS = ("name", "expires_in_s", "tenant", "role")
_LIFETIMES = [*((str(days * DAY_S), counted(days, "day")) for days in (1, 30, 90, 365)), ("null", "No end")]


@router.get("")
def show(request: Request, service: TheService, viewer: Viewer, trail: TheTrail) -> Response:
    return _page(request, service, viewer, trail)


@router.post("")
def issue(request: Request, service: TheService, viewer: Viewer, trail: TheTrail, form: Form) -> Response:
    # The field for a role is hidden, not emptied, while no tenant is chosen.
    texts = ("name", "tenant", "role") if "tenant" in form else ("name",)
    try:
        new = specfile.validate(NewToken, forms.document(form, texts=texts, scalars=["expires_in_s"]))
        issued = tokens.issue(service, viewer, new, form.get("key"))
    except Conflict as repeat:  # A reload of the page with the secret sends the form again.
        return _page(request, service, viewer, trail, repeat=str(repeat))
    except Invalid as error:
        faults = forms.faults_by_field(error, _FIELDS)
        return _page(request, service, viewer, trail, typed=form, faults=faults)
    return _page(request, service, viewer, trail, issued=issued)


@router.post("/{token_id}/revoke")
def revoke(service: TheService, viewer: Viewer, token_id: str) -> Response:
    tokens.revoke(service, viewer, token_id)
    return redirect("/tokens")


def _page(
    request: Request,
    context: Context,
    viewer: Caller,
    trail: Trail,
    *,
    issued: IssuedToken | None = None,
    repeat: str = "",
    typed: Mapping[str, str] | None = None,
    faults: Mapping[str, list[str]] | None = None,
) -> Response:
    own = tokens.list_tokens(context, viewer, own=True, limit=MAX_PAGE).items
    # Each sign-in through the identity provider is a token, so a cluster admin may have thousands here.
    others = tokens.list_tokens(context, viewer, own=False, cursor=trail.cursor, limit=PAGE_SIZE)
    latest = tokens.latest_expiry(viewer, time.time())
    visible = tenants.list_tenants(context, viewer, limit=MAX_PAGE).items
    return render(
        request,
        "tokens.html",
        status=422 if faults else 200,
        own=sorted(own, key=lambda token: token.created_at, reverse=True),
        others=others.items,
        trail=trail,
        next=others.next,
        latest_end=latest and datetime.fromtimestamp(latest, UTC),
        first_token=FIRST_ADMIN,
        lifetimes=_LIFETIMES,
        services=[
            (one.name, f"A service of {one.name}") for one in visible if viewer.has(Role.ADMIN, one.name)
        ],
        issued=issued,
        repeat=repeat,
        key=secrets.token_urlsafe(),
        typed=typed or {"expires_in_s": str(NewToken.model_fields["expires_in_s"].default), "role": "member"},
        faults=faults or {},
    )
