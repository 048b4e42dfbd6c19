"""A tenant's webhooks, and what has been sent to them."""

from typing import Annotated

from fastapi import APIRouter, Query

from shoal.api.rest.bodies import Body
from shoal.api.rest.inputs import Caller, Paging, TheService
from shoal.service.notifications import webhooks
from shoal.webhook_wire import AddedWebhook, Delivery, NewWebhook, Webhook
from shoal.wire import Page

router = APIRouter(prefix="/tenants/{name}", tags=["webhooks"])


@router.post("/webhooks", status_code=201)
def add_webhook(service: TheService, caller: Caller, name: str, body: Body[NewWebhook]) -> AddedWebhook:
    """Adds a webhook, whose host must be among the cluster's `webhook_hosts`."""
    return webhooks.add(service, caller, name, body)


@router.get("/webhooks")
def list_webhooks(service: TheService, caller: Caller, name: str, page: Paging) -> Page[Webhook]:
    """The tenant's webhooks. No route gives a URL or a secret back."""
    return webhooks.list_webhooks(service, caller, name, **page)


@router.delete("/webhooks/{webhook}", status_code=204)
def remove_webhook(service: TheService, caller: Caller, name: str, webhook: str) -> None:
    """Removes a webhook, with whatever has yet to be sent to it."""
    webhooks.remove(service, caller, name, webhook)


@router.post("/webhooks/{webhook}/test", status_code=201)
def test_webhook(service: TheService, caller: Caller, name: str, webhook: str) -> Delivery:
    """Queues a notification of the kind `test`, which is tried once. The deliveries show how it went."""
    return webhooks.send_test(service, caller, name, webhook)


@router.get("/deliveries")
def list_deliveries(
    service: TheService,
    caller: Caller,
    name: str,
    page: Paging,
    webhook: Annotated[str | None, Query(description="Only this webhook's.")] = None,
) -> Page[Delivery]:
    """The recent notifications for the tenant's webhooks, newest first."""
    return webhooks.list_deliveries(service, caller, name, webhook=webhook, **page)
