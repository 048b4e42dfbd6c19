"""The viewer's own tokens, and those of others that they may revoke."""

from collections.abc import Mapping

from fastapi import APIRouter, Request, Response

from shoal import specfile
from shoal.access_wire import DAY_S, IssuedToken, NewToken, Role
from shoal.api.rest.inputs import TheService
from shoal.api.web import forms
from shoal.api.web.guards import Form, Viewer
from shoal.api.web.rendering import redirect, render
from shoal.errors import Invalid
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
def show(request: Request, service: TheService, viewer: Viewer) -> Response:
    return _page(request, service, viewer)


@router.post("")
def issue(request: Request, service: TheService, viewer: Viewer, form: Form) -> Response:
    # The field for a role is hidden, not emptied, while no tenant is chosen.
    texts = ("name", "tenant", "role") if "tenant" in form else ("name",)
    try:
        new = specfile.validate(NewToken, forms.document(form, texts=texts, scalars=["expires_in_s"]))
        return _page(request, service, viewer, issued=tokens.issue(service, viewer, new))
    except Invalid as error:
        return _page(request, service, viewer, typed=form, faults=forms.faults_by_field(error, _FIELDS))


@router.post("/{token_id}/revoke")
def revoke(service: TheService, viewer: Viewer, token_id: str) -> Response:
    tokens.revoke(service, viewer, token_id)
    return redirect("/tokens")


def _page(
    request: Request,
    context: Context,
    viewer: Caller,
    *,
    issued: IssuedToken | None = None,
    typed: Mapping[str, str] | None = None,
    faults: Mapping[str, list[str]] | None = None,
) -> Response:
    found = tokens.list_tokens(context, viewer, limit=MAX_PAGE).items
    found.sort(key=lambda token: token.created_at, reverse=True)
    own = {token.id for token in found if token.user == viewer.name or token.id == viewer.token_id}
    visible = tenants.list_tenants(context, viewer, limit=MAX_PAGE).items
    return render(
        request,
        "tokens.html",
        status=422 if faults else 200,
        own=[token for token in found if token.id in own],
        others=[token for token in found if token.id not in own],
        first_token=FIRST_ADMIN,
        lifetimes=_LIFETIMES,
        services=[
            (one.name, f"A service of {one.name}") for one in visible if viewer.has(Role.ADMIN, one.name)
        ],
        issued=issued,
        typed=typed or {"expires_in_s": str(NewToken.model_fields["expires_in_s"].default), "role": "member"},
        faults=faults or {},
    )
