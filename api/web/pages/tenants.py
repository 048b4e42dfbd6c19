"""The tenants that the viewer is in, and each one's members and secrets."""

from fastapi import APIRouter, Request, Response

from shoal import specfile
from shoal.access_wire import Grant
from shoal.api.rest.inputs import TheService
from shoal.api.web import forms
from shoal.api.web.guards import Form, Viewer
from shoal.api.web.rendering import redirect, render
from shoal.service.identity import members
from shoal.service.tenants import tenant_secrets, tenants
from shoal.text import pasted_secret
from shoal.wire import MAX_PAGE

router = APIRouter(prefix="/tenants")


@router.get("")
def show(request: Request, service: TheService, viewer: Viewer) -> Response:
    return render(
        request, "tenants.html", tenants=tenants.list_tenants(service, viewer, limit=MAX_PAGE).items
    )


@router.get("/{name}/members")
def show_members(request: Request, service: TheService, viewer: Viewer, name: str) -> Response:
    found = members.list_members(service, viewer, name, limit=MAX_PAGE).items
    return render(request, "tenant/members.html", tenant=name, members=found)


@router.post("/{name}/members")
def set_member(service: TheService, viewer: Viewer, name: str, form: Form) -> Response:
    grant = specfile.validate(Grant, forms.document(form, texts=["role"]))
    members.grant(service, viewer, name, form.get("user", "").strip(), grant.role)
    return redirect(f"/tenants/{name}/members")


@router.post("/{name}/members/{user}/remove")
def remove_member(service: TheService, viewer: Viewer, name: str, user: str) -> Response:
    members.remove(service, viewer, name, user)
    return redirect("/tenants" if user == viewer.name else f"/tenants/{name}/members")


@router.get("/{name}/secrets")
def show_secrets(request: Request, service: TheService, viewer: Viewer, name: str) -> Response:
    found = tenant_secrets.list_secrets(service, viewer, name, limit=MAX_PAGE).items
    return render(request, "tenant/secrets.html", tenant=name, secrets=found)


@router.post("/{name}/secrets")
def set_secret(service: TheService, viewer: Viewer, name: str, form: Form) -> Response:
    # A browser sends each line break as CRLF, whatever was pasted.
    value = pasted_secret(form.get("value", "").replace("\r\n", "\n"))
    tenant_secrets.put(service, viewer, name, form.get("name", "").strip(), value)
    return redirect(f"/tenants/{name}/secrets")


@router.post("/{name}/secrets/{secret}/remove")
def remove_secret(service: TheService, viewer: Viewer, name: str, secret: str) -> Response:
    tenant_secrets.remove(service, viewer, name, secret)
    return redirect(f"/tenants/{name}/secrets")
