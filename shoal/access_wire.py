"""What the REST API takes and returns for users, roles, tokens, secrets and the audit trail."""

from collections import Counter
from collections.abc import Iterable
from datetime import datetime
from enum import StrEnum
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from shoal.spec_fields import Section
from shoal.wire import Name, NewTenant, Reply

DAY_S = 86400
MIN_SECRET_CHARS = 6
"""A shorter secret would also match ordinary text in a log, and masking that would give it away."""

UserName = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9_.@+-]*$", max_length=200)]


class Role(StrEnum):
    """What someone may do in a tenant. Each role may do all that those before it may."""

    VIEWER = "viewer"
    MEMBER = "member"
    ADMIN = "admin"

    def covers(self, other: "Role") -> bool:
        return list(Role).index(self) >= list(Role).index(other)


def highest_roles(roles: Iterable[tuple[str | None, Role | None]]) -> dict[str, Role]:
    """The highest of the roles that go with each name. Pairs that lack either are skipped."""
    highest: dict[str, Role] = {}
    for name, role in roles:
        if name and role and role.covers(highest.get(name, role)):
            highest[name] = role
    return highest


class NewUser(Section):
    """A person. They need a role to see anything, and a token to sign in."""

    name: UserName
    cluster_admin: bool = False


class UserPatch(Section):
    """A cluster admin may do everything, in every tenant."""

    cluster_admin: bool


class User(Reply):
    """A person, and what they may do."""

    name: str
    cluster_admin: bool
    roles: dict[str, Role] = Field(description="The user's role in each tenant.")
    subject: str | None = Field(
        None, description="Who they are at the identity provider, if they are linked."
    )


class UserLink(Section):
    """The person at the identity provider who may sign in as a user."""

    subject: str = Field(pattern=r"^[ -~]+$", max_length=255, description="The `sub` of their ID tokens.")


class Identity(User):
    """Who holds the token of this request. A service's name is `TENANT/TOKEN-NAME`."""

    tenant: str = Field(description="Where work that names no tenant goes.")
    token: str = Field(description="The token's id.")
    expires_at: datetime | None


class Grant(Section):
    """A user's role in a tenant."""

    role: Role


class Member(Reply):
    """A user who has a role in a tenant."""

    user: str
    role: Role = Field(description="The higher of the next two.")
    by_hand: Role | None = Field(None, description="The role that an admin gave.")
    by_groups: Role | None = Field(None, description="The role that groups at the identity provider give.")


class NewToken(Section):
    """A token for a user, by default the caller. With a tenant and a role, one for a service."""

    name: Name = Field(description="What it is for.")
    user: UserName | None = None
    tenant: Name | None = None
    role: Role | None = None
    expires_in_s: int | None = Field(90 * DAY_S, ge=1, le=3650 * DAY_S, description="Null for no expiry.")

    @model_validator(mode="after")
    def _has_one_holder(self) -> Self:
        if (self.tenant is None) != (self.role is None):
            raise ValueError("a service token needs both a tenant and a role")
        if self.tenant is not None and self.user is not None:
            raise ValueError("give either a user, or a tenant and a role, not both")
        return self


class Token(Reply):
    """A token, without its secret. It has either a user, or a tenant and a role."""

    id: str
    name: str
    user: str | None
    tenant: str | None
    role: Role | None
    created_by: str
    created_at: datetime
    expires_at: datetime | None
    sponsor: str | None = Field(
        None,
        description="Whose groups allowed it to be issued. It works only while they could issue it again.",
    )


class IssuedToken(Token):
    """A new token."""

    secret: str = Field(description="What follows `Bearer`. It is never shown again.", repr=False)


class DeviceLogin(Reply):
    """A login that waits for its user to confirm it at the identity provider."""

    url: str = Field(description="The provider's page for the user to open.")
    code: str = Field(description="What the user enters or confirms there.")
    handle: str = Field(description="What to poll with. Whoever holds it gets the token.", repr=False)
    interval_s: int = Field(description="How long to wait between polls.")
    expires_in_s: int


class DeviceLoginPoll(Section):
    """Asks whether a login has been confirmed."""

    handle: str = Field(max_length=16_000, repr=False)


class DeviceLoginStatus(Reply):
    """Whether a login has been confirmed. One that was refused or has expired gets a 401 instead."""

    secret: str | None = Field(description="The new token's secret. Null while the login waits.", repr=False)
    slow_down: bool = Field(False, description="Whether to add 5 s to the wait between polls from now on.")


class TenantEntry(NewTenant):
    """A tenant as it should be. A term that is left out takes its default."""

    members: dict[UserName, Role] | None = Field(
        None, description="All its members; new users are created. If left out, members stay as they are."
    )


class TenantsFile(Section):
    """Tenants as they should be. Those that are not listed are left alone."""

    version: Literal[1] = 1
    tenants: list[TenantEntry]

    @field_validator("tenants")
    @classmethod
    def _listed_once(cls, tenants: list[TenantEntry]) -> list[TenantEntry]:
        for name, count in Counter(tenant.name for tenant in tenants).items():
            if count > 1:
                raise ValueError(f"{name!r} is listed {count} times")
        return tenants


class Change(Reply):
    """One thing that a request changed."""

    action: str = Field(description="Such as `job.cancel` or `member.set`.")
    tenant: str | None = Field(description="Null for what belongs to no one tenant.")
    target: str = Field(description="The id or name of what was changed.")
    detail: str


class Applied(Reply):
    """What it took to make the tenants match a file."""

    changes: list[Change]


class AuditEntry(Change):
    """A change, and who made it."""

    id: int
    at: datetime
    actor: str
    token: str = Field(description="The id of the token that the actor used.")


class SecretValue(Section):
    """A secret's value. It can be replaced, but never read back."""

    value: str = Field(repr=False)


class Secret(Reply):
    """A value that a tenant's jobs can ask for by name."""

    name: str
    set_by: str
    set_at: datetime
