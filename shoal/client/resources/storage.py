"""The client's methods for what tenants keep in storage, and for deleting jobs and searches."""

from collections.abc import Iterator

from shoal.client.connection import Connection
from shoal.client.rest import route
from shoal.storage_wire import JobStorage, TenantStorage


class Storage(Connection):
    def delete(self, job_id: str) -> None:
        """Deletes a job that is over, with its history and files. Its usage and its models stay."""
        self._api.request("DELETE", route("jobs", job_id))

    def delete_search(self, search_id: str) -> None:
        """Deletes a search that is over, with all its trials."""
        self._api.request("DELETE", route("searches", search_id))

    def storage(self) -> Iterator[TenantStorage]:
        """What each tenant that this token may see keeps in storage."""
        return self._api.items(TenantStorage, route("storage"))

    def tenant_storage(self, tenant: str) -> TenantStorage:
        """What one tenant keeps in storage."""
        return self._api.get(TenantStorage, route("tenants", tenant, "storage", limit=1))

    def storage_by_job(self, tenant: str) -> Iterator[JobStorage]:
        """A tenant's jobs that keep anything, the largest first."""
        return self._api.items(JobStorage, route("tenants", tenant, "storage", limit=1000))
