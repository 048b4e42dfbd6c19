"""The client's methods for the cluster, and for its tenants' terms, usage and secrets."""

from collections.abc import Iterator
from datetime import datetime

from shoal import access_wire, wire
from shoal.client.connection import Connection
from shoal.client.rest import route


class Tenants(Connection):
    def tenants(self) -> Iterator[wire.Tenant]:
        """The tenants that this token may see."""
        return self._api.items(wire.Tenant, route("tenants"))

    def create_tenant(self, tenant: wire.NewTenant) -> wire.Tenant:
        """Adds a tenant."""
        return self._api.send(wire.Tenant, "POST", route("tenants"), tenant)

    def update_tenant(self, name: str, patch: wire.TenantPatch) -> wire.Tenant:
        """Changes a tenant's terms."""
        return self._api.send(wire.Tenant, "PATCH", route("tenants", name), patch)

    def apply_tenants(self, file: access_wire.TenantsFile, *, dry_run: bool = False) -> access_wire.Applied:
        """Makes the listed tenants what the file says. With `dry_run`, only tells what that would change."""
        url = route("tenants", dry_run="true" if dry_run else None)
        return self._patiently(lambda: self._api.send(access_wire.Applied, "PATCH", url, file))

    def usage(
        self,
        tenant: str,
        *,
        owner: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> wire.Usage:
        """A tenant's worker-hours and cost in a period, with all its jobs in `items`."""
        url = route("tenants", tenant, "usage", owner=owner, since=since, until=until)
        pages = list(self._api.pages(wire.Usage, url))
        return pages[-1].model_copy(update={"items": [item for page in pages for item in page.items]})

    def export_usage(
        self,
        tenant: str | None = None,
        *,
        owner: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> bytes:
        """What each job used in a period, as a CSV file: of one tenant, or of all that this token sees."""
        return self._api.request(
            "GET", route("usage.csv", tenant=tenant, owner=owner, since=since, until=until)
        )

    def secrets(self, tenant: str) -> Iterator[access_wire.Secret]:
        """A tenant's secrets by name, without their values."""
        return self._api.items(access_wire.Secret, route("tenants", tenant, "secrets"))

    def set_secret(self, tenant: str, name: str, value: str) -> access_wire.Secret:
        """Stores a secret, which the tenant's specs can then name."""
        url = route("tenants", tenant, "secrets", name)
        return self._api.send(access_wire.Secret, "PUT", url, access_wire.SecretValue(value=value))

    def remove_secret(self, tenant: str, name: str) -> None:
        """Removes a secret. A job that names it fails when it next starts a worker."""
        self._api.request("DELETE", route("tenants", tenant, "secrets", name))

    def cluster(self) -> wire.Cluster:
        """The nodes, and who holds them."""
        return self._api.get(wire.Cluster, route("cluster"))

    def update_cluster(self, patch: wire.ClusterPatch) -> wire.Cluster:
        """Changes the policy, the autoscaler's pools and cap, prices or webhooks' hosts, or reopens nodes."""
        return self._api.send(wire.Cluster, "PATCH", route("cluster"), patch)
