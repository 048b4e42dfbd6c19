"""Users, tokens and the audit trail. A tenant's members are among the tenants' routes."""

from typing import Annotated

from fastapi import APIRouter, Query

from shoal.access_wire import (
    AuditEntry,
    Identity,
    IssuedToken,
    NewToken,
    NewUser,
    Token,
    User,
    UserLink,
    UserPatch,
)
from shoal.api.rest.bodies import Body
from shoal.api.rest.inputs import Caller, Paging, TheService
from shoal.service.identity import audit, tokens, users
from shoal.service.identity.sso import accounts
from shoal.wire import Page

router = APIRouter(tags=["access"])


@router.get("/me")
async def get_identity(caller: Caller) -> Identity:
    """Who holds this token, and their roles."""
    return users.identify(caller)


@router.post("/users", status_code=201)
def create_user(service: TheService, caller: Caller, body: Body[NewUser]) -> User:
    """Adds a user."""
    return users.create(service, caller, body)


@router.get("/users")
def list_users(service: TheService, caller: Caller, page: Paging) -> Page[User]:
    """Users by name, with their roles."""
    return users.list_users(service, caller, **page)


@router.patch("/users/{user}")
def patch_user(service: TheService, caller: Caller, user: str, body: Body[UserPatch]) -> User:
    """Makes a user a cluster admin, or takes that away."""
    return users.patch(service, caller, user, body)


@router.delete("/users/{user}", status_code=204)
def remove_user(service: TheService, caller: Caller, user: str) -> None:
    """Removes a user with their roles, tokens and sign-ins."""
    users.remove(service, caller, user)


@router.put("/users/{user}/link")
def link_user(service: TheService, caller: Caller, user: str, body: Body[UserLink]) -> User:
    """Lets a person at the identity provider sign in as this user."""
    return accounts.link(service, caller, service.provider, user, body.subject)


@router.delete("/users/{user}/link", status_code=204)
def unlink_user(service: TheService, caller: Caller, user: str) -> None:
    """Ends that, with the roles that the user's groups gave."""
    accounts.unlink(service, caller, user)


@router.post("/tokens", status_code=201)
def create_token(service: TheService, caller: Caller, body: Body[NewToken]) -> IssuedToken:
    """Issues a token. Only this reply holds its secret."""
    return tokens.issue(service, caller, body)


@router.get("/tokens")
def list_tokens(service: TheService, caller: Caller, page: Paging) -> Page[Token]:
    """The tokens that the caller may revoke."""
    return tokens.list_tokens(service, caller, **page)


@router.delete("/tokens/{token_id}", status_code=204)
def revoke_token(service: TheService, caller: Caller, token_id: str) -> None:
    """Ends a token and its sign-ins."""
    tokens.revoke(service, caller, token_id)


@router.get("/audit")
def list_audit(
    service: TheService,
    caller: Caller,
    page: Paging,
    tenant: str | None = None,
    actor: str | None = None,
    action: str | None = None,
    target: Annotated[str | None, Query(description="An id or a name.")] = None,
) -> Page[AuditEntry]:
    """Who changed what, newest first."""
    return audit.list_entries(
        service, caller, tenant=tenant, actor=actor, action=action, target=target, **page
    )
