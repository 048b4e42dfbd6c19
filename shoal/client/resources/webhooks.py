"""The client's methods for a tenant's webhooks."""

import time
from collections.abc import Iterator

from shoal.client.connection import Connection
from shoal.client.rest import route
from shoal.webhook_wire import AddedWebhook, Delivery, NewWebhook, Webhook

_POLL_S = 0.25


class Webhooks(Connection):
    def webhooks(self, tenant: str) -> Iterator[Webhook]:
        """A tenant's webhooks by name, without their URLs and secrets."""
        return self._api.items(Webhook, route("tenants", tenant, "webhooks"))

    def add_webhook(self, tenant: str, webhook: NewWebhook) -> AddedWebhook:
        """Adds a webhook. Only this reply has the secret that its notifications are signed with."""
        return self._api.send(AddedWebhook, "POST", route("tenants", tenant, "webhooks"), webhook)

    def remove_webhook(self, tenant: str, name: str) -> None:
        """Removes a webhook, with whatever has yet to be sent to it."""
        self._api.request("DELETE", route("tenants", tenant, "webhooks", name))

    def test_webhook(self, tenant: str, name: str, *, timeout_s: float = 60) -> Delivery:
        """Has a test sent, and waits for its one try. It is still `pending` if the time runs out first."""
        test = self._api.send(Delivery, "POST", route("tenants", tenant, "webhooks", name, "test"))
        deadline = time.monotonic() + timeout_s
        while test.status == "pending" and time.monotonic() < deadline:
            time.sleep(_POLL_S)
            test = next((one for one in self.deliveries(tenant, webhook=name) if one.id == test.id), test)
        return test

    def deliveries(self, tenant: str, *, webhook: str | None = None) -> Iterator[Delivery]:
        """The recent notifications for a tenant's webhooks, newest first, each with its last error."""
        return self._api.items(Delivery, route("tenants", tenant, "deliveries", webhook=webhook))
