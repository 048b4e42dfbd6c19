"""Adding, testing, listing and removing a tenant's webhooks, which is for its admins."""

import time

from sqlalchemy import delete, func, select
from sqlalchemy.orm import Session

from shoal.access_wire import Role
from shoal.errors import Conflict, Invalid, NotFound
from shoal.service.context import Context
from shoal.service.db import tables
from shoal.service.db.paging import paginate
from shoal.service.db.replies import from_row
from shoal.service.identity import audit
from shoal.service.identity.auth import Caller, find_tenant
from shoal.service.notifications import hosts, messages
from shoal.webhook_wire import KINDS, AddedWebhook, Delivery, NewWebhook, Webhook
from shoal.wire import Page

MOST_WEBHOOKS = 10


def add(context: Context, caller: Caller, tenant: str, new: NewWebhook) -> AddedWebhook:
    with context.database.write() as session:
        find_tenant(session, caller, tenant, Role.ADMIN, lock=True)
        url = hosts.checked_url(new.url, session.scalars(select(tables.Cluster.webhook_hosts)).one())
        names = session.scalars(select(tables.Webhook.name).filter_by(tenant=tenant)).all()
        if new.name in names:
            raise Conflict(f"Tenant {tenant} has a webhook {new.name!r} already.")
        if len(names) >= MOST_WEBHOOKS:
            raise Invalid(f"A tenant may have {MOST_WEBHOOKS} webhooks. Remove one first.")
        secret = messages.new_secret()
        row = tables.Webhook(
            tenant=tenant,
            name=new.name,
            host=hosts.host_of(url),
            sealed_url=context.vault.seal(str(url)),
            sealed_secret=context.vault.seal(secret),
            format=new.format,
            kinds=[kind for kind in KINDS if kind in new.kinds],
            long_wait_s=new.long_wait_s,
            created_by=caller.name,
            created_at=time.time(),
        )
        session.add(row)
        detail = f"{row.format} to {row.host}: {', '.join(row.kinds)}"
        audit.record(session, caller, "webhook.add", tenant, row.name, detail)
    return from_row(AddedWebhook, row, secret=secret)


def remove(context: Context, caller: Caller, tenant: str, name: str) -> None:
    """Removes a webhook with its notifications, also those that have not been sent."""
    with context.database.write() as session:
        find_tenant(session, caller, tenant, Role.ADMIN, lock=True)
        row = _find(session, tenant, name)
        session.execute(delete(tables.Webhook).filter_by(id=row.id))
        session.execute(delete(tables.Notification).filter_by(webhook_id=row.id))
        audit.record(session, caller, "webhook.remove", tenant, name)


def send_test(context: Context, caller: Caller, tenant: str, name: str) -> Delivery:
    """Queues a notification that is tried only once."""
    with context.database.write() as session:
        find_tenant(session, caller, tenant, Role.ADMIN)
        row = tables.Notification(
            webhook_id=_find(session, tenant, name).id,
            at=time.time(),
            kind=messages.TEST,
            name=name,
            owner=caller.name,
            reason=f"{caller.name} asked for this test.",
        )
        session.add(row)
        audit.record(session, caller, "webhook.test", tenant, name)
    return _describe(row, name)


def list_webhooks(
    context: Context, caller: Caller, tenant: str, *, cursor: str | None = None, limit: int = 100
) -> Page[Webhook]:
    """A tenant's webhooks, by name."""
    query = select(tables.Webhook).filter_by(tenant=tenant)
    pending = select(func.count()).select_from(tables.Notification).filter_by(status="pending")
    with context.database.read() as session:
        find_tenant(session, caller, tenant, Role.ADMIN)
        page = paginate(session, query, tables.Webhook.name, cursor, limit)
        items = [
            from_row(Webhook, row, pending=session.scalar(pending.filter_by(webhook_id=row.id)))
            for row in page.items
        ]
    return Page[Webhook](items=items, next=page.next)


def list_deliveries(
    context: Context,
    caller: Caller,
    tenant: str,
    *,
    webhook: str | None = None,
    cursor: str | None = None,
    limit: int = 100,
) -> Page[Delivery]:
    """The recent notifications for one of a tenant's webhooks or for all, newest first."""
    table = tables.Notification
    with context.database.read() as session:
        find_tenant(session, caller, tenant, Role.ADMIN)
        every = select(tables.Webhook).filter_by(tenant=tenant)
        chosen = session.scalars(every).all() if webhook is None else [_find(session, tenant, webhook)]
        names = {row.id: row.name for row in chosen}
        query = select(table).where(table.webhook_id.in_(names))
        page = paginate(session, query, table.number, cursor, limit, descending=True)
    return Page[Delivery](items=[_describe(row, names[row.webhook_id]) for row in page.items], next=page.next)


def _find(session: Session, tenant: str, name: str) -> tables.Webhook:
    if (row := session.scalar(select(tables.Webhook).filter_by(tenant=tenant, name=name))) is None:
        raise NotFound(f"Tenant {tenant} has no webhook {name!r}.")
    return row


def _describe(row: tables.Notification, webhook: str) -> Delivery:
    return from_row(Delivery, row, webhook=webhook, next_try_at=row.next_try_at or None)
