"""The client's methods for users, roles, tokens and the audit trail."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Self

from shoal import access_wire
from shoal.client import device_login
from shoal.client.connection import Connection
from shoal.client.rest import route


class Access(Connection):
    @classmethod
    def from_sso(
        cls, url: str, show: Callable[[access_wire.DeviceLogin], None], *, proxy: str | None = None
    ) -> Self:
        """A client with a new token from single sign-on. `show` tells the user the `url` and the `code`."""
        client = cls(url, device_login.get_token(url, show, proxy), proxy=proxy)
        client._credentials = replace(client._credentials, is_sso=True)
        return client

    def login(self) -> access_wire.Identity:
        """Checks this client's token, and saves it with its URL as the default for later clients."""
        identity = self.whoami()
        self._credentials.save()
        return identity

    def whoami(self) -> access_wire.Identity:
        """Who holds this token, and their roles."""
        return self._api.get(access_wire.Identity, route("me"))

    def users(self) -> Iterator[access_wire.User]:
        """Users by name, with their roles."""
        return self._api.items(access_wire.User, route("users"))

    def create_user(self, user: access_wire.NewUser) -> access_wire.User:
        """Adds a user."""
        return self._api.send(access_wire.User, "POST", route("users"), user)

    def update_user(self, name: str, patch: access_wire.UserPatch) -> access_wire.User:
        """Makes a user a cluster admin, or takes that away."""
        return self._api.send(access_wire.User, "PATCH", route("users", name), patch)

    def remove_user(self, name: str) -> None:
        """Removes a user with their roles, tokens and sign-ins."""
        self._api.request("DELETE", route("users", name))

    def link_user(self, name: str, link: access_wire.UserLink) -> access_wire.User:
        """Lets a person at the identity provider sign in as this user."""
        return self._api.send(access_wire.User, "PUT", route("users", name, "link"), link)

    def unlink_user(self, name: str) -> None:
        """Ends that, with the roles that the user's groups gave."""
        self._api.request("DELETE", route("users", name, "link"))

    def members(self, tenant: str) -> Iterator[access_wire.Member]:
        """The users who have a role in a tenant."""
        return self._api.items(access_wire.Member, route("tenants", tenant, "members"))

    def set_member(self, tenant: str, user: str, role: access_wire.Role) -> access_wire.Member:
        """Gives a user a role in a tenant, in place of any that they had."""
        url = route("tenants", tenant, "members", user)
        return self._api.send(access_wire.Member, "PUT", url, access_wire.Grant(role=role))

    def remove_member(self, tenant: str, user: str) -> None:
        """Takes a user out of a tenant."""
        self._api.request("DELETE", route("tenants", tenant, "members", user))

    def tokens(self) -> Iterator[access_wire.Token]:
        """The tokens that this client's token may revoke."""
        return self._api.items(access_wire.Token, route("tokens"))

    def create_token(self, token: access_wire.NewToken) -> access_wire.IssuedToken:
        """Issues a token. Its secret cannot be read again."""
        return self._api.send(access_wire.IssuedToken, "POST", route("tokens"), token)

    def revoke_token(self, token_id: str) -> None:
        """Ends a token and its sign-ins."""
        self._api.request("DELETE", route("tokens", token_id))

    def audit(
        self,
        *,
        tenant: str | None = None,
        actor: str | None = None,
        action: str | None = None,
        target: str | None = None,
    ) -> Iterator[access_wire.AuditEntry]:
        """Who changed what, newest first."""
        url = route("audit", tenant=tenant, actor=actor, action=action, target=target)
        return self._api.items(access_wire.AuditEntry, url)
