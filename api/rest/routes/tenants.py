"""Tenants, their terms, members and secrets."""

from typing import Annotated

from fastapi import APIRouter, Query

from shoal.access_wire import Applied, Grant, Member, Secret, SecretValue, TenantsFile
from shoal.api.rest.bodies import Body
from shoal.api.rest.inputs import Caller, Paging, TheService
from shoal.service.identity import members
from shoal.service.tenants import tenant_secrets, tenants
from shoal.wire import NewTenant, Page, Tenant, TenantPatch

router = APIRouter(prefix="/tenants", tags=["tenants"])


@router.post("", status_code=201)
def create_tenant(service: TheService, caller: Caller, body: Body[NewTenant]) -> Tenant:
    """Adds a tenant."""
    return tenants.create(service, caller, body)


@router.get("")
def list_tenants(service: TheService, caller: Caller, page: Paging) -> Page[Tenant]:
    """The tenants that the caller may see."""
    return tenants.list_tenants(service, caller, **page)


@router.patch("")
def apply_tenants(
    service: TheService,
    caller: Caller,
    body: Body[TenantsFile],
    dry_run: Annotated[bool, Query(description="Only tell what would change.")] = False,
) -> Applied:
    """Makes the listed tenants what the body says, with their terms and members. Safe to repeat."""
    return tenants.apply(service, caller, body, dry_run=dry_run)


@router.get("/{name}")
def get_tenant(service: TheService, caller: Caller, name: str) -> Tenant:
    """A tenant's terms, and what it holds."""
    return tenants.get(service, caller, name)


@router.patch("/{name}")
def patch_tenant(service: TheService, caller: Caller, name: str, body: Body[TenantPatch]) -> Tenant:
    """Changes a tenant's terms. Running jobs follow at once."""
    return tenants.patch(service, caller, name, body)


@router.get("/{name}/members")
def list_members(service: TheService, caller: Caller, name: str, page: Paging) -> Page[Member]:
    """The users who have a role in the tenant."""
    return members.list_members(service, caller, name, **page)


@router.put("/{name}/members/{user}")
def set_member(service: TheService, caller: Caller, name: str, user: str, body: Body[Grant]) -> Member:
    """Gives a user a role, in place of any that they had."""
    return members.grant(service, caller, name, user, body.role)


@router.delete("/{name}/members/{user}", status_code=204)
def remove_member(service: TheService, caller: Caller, name: str, user: str) -> None:
    """Takes a user out of the tenant."""
    members.remove(service, caller, name, user)


@router.get("/{name}/secrets")
def list_secrets(service: TheService, caller: Caller, name: str, page: Paging) -> Page[Secret]:
    """The names of the tenant's secrets. No route gives a value."""
    return tenant_secrets.list_secrets(service, caller, name, **page)


@router.put("/{name}/secrets/{secret}")
def set_secret(
    service: TheService, caller: Caller, name: str, secret: str, body: Body[SecretValue]
) -> Secret:
    """Sets a secret, for the tenant's specs to name."""
    return tenant_secrets.put(service, caller, name, secret, body.value)


@router.delete("/{name}/secrets/{secret}", status_code=204)
def remove_secret(service: TheService, caller: Caller, name: str, secret: str) -> None:
    """Removes a secret. A job that names it fails when it next starts a worker."""
    tenant_secrets.remove(service, caller, name, secret)
