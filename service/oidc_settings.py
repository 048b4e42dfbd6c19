"""The settings of single sign-on."""

from typing import Self

from pydantic import Field, SecretStr, model_validator
from pydantic_settings import BaseSettings

from shoal.access_wire import DAY_S, Role
from shoal.spec_fields import Section
from shoal.wire import Name


class GroupRule(Section):
    """What the members of one of the provider's groups get: a role in a tenant, or the whole cluster."""

    group: str = Field(min_length=1)
    tenant: Name | None = None
    role: Role | None = None
    cluster_admin: bool = False

    @model_validator(mode="after")
    def _gives_one_thing(self) -> Self:
        if not (self.tenant is None) == (self.role is None) == self.cluster_admin:
            raise ValueError("give the group either a tenant and a role, or cluster_admin")
        return self


class OidcSettings(BaseSettings):
    """Single sign-on is off unless there is an issuer."""

    oidc_issuer: str | None = Field(None, description="The provider's URL, as its ID tokens give it.")
    oidc_client_id: str | None = None
    oidc_client_secret: SecretStr | None = Field(None, description="A public client has none.")
    oidc_scopes: str = "openid profile email offline_access"
    oidc_ask_consent: bool = Field(True, description="OIDC makes this a condition of `offline_access`.")
    oidc_user_claim: str = Field("email", description="Names a new user.")
    oidc_groups_claim: str = "groups"
    oidc_groups: list[GroupRule] = Field([], description="What each group gives. JSON.")
    oidc_recheck_s: float = Field(300, ge=1, le=DAY_S, description="How often groups are read again.")
    oidc_max_age_s: float = Field(
        12 * 3600, ge=1, le=90 * DAY_S, description="How long groups count after they were last read."
    )
