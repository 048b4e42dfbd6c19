"""Deletes old notifications, those of deleted jobs, and a webhook's oldest when it has too many."""

import logging

from sqlalchemy import ColumnElement, delete, func, select
from sqlalchemy.orm import Session

from shoal.service.context import Context
from shoal.service.db import tables

KEPT_S = 7 * 86400
MOST_KEPT = 10_000
_ROWS = 1000
"""The most rows to delete in one transaction, which on SQLite holds up every other writer."""
_log = logging.getLogger(__name__)


def prune(context: Context, now: float) -> None:
    table = tables.Notification
    _delete(context, table.at < now - KEPT_S)
    for subject, column in ((tables.Job, table.job), (tables.Search, table.search)):
        # These were still pending when their job or search was deleted.
        is_there = select(subject.id).where(subject.id == column, subject.deleted_at.is_(None)).exists()
        _delete(context, (table.status != "pending") & column.is_not(None) & ~is_there)
    with context.database.read() as session:
        counts = session.execute(select(table.webhook_id, func.count()).group_by(table.webhook_id)).all()
        names = {one.id: (one.name, one.tenant) for one in session.scalars(select(tables.Webhook))}
    for webhook_id, count in counts:
        its_own, excess = table.webhook_id == webhook_id, count - MOST_KEPT
        if webhook_id not in names:  # These were written while it was being removed.
            _delete(context, its_own)
        elif excess > 0:
            excess -= _delete(context, its_own & (table.status != "pending"), excess)
            if unsent := _delete(context, its_own, excess):
                _log.warning("Webhook %s of tenant %s has lost %s notifications.", *names[webhook_id], unsent)


def delete_sent(session: Session, deleted: tables.Submitted) -> None:
    """Deletes the notifications of a deleted job or search, apart from those that are pending."""
    table = tables.Notification
    about_it = (table.job if isinstance(deleted, tables.Job) else table.search) == deleted.id
    of_tenant = table.webhook_id.in_(select(tables.Webhook.id).filter_by(tenant=deleted.tenant))
    session.connection().execute(delete(table).where(of_tenant, about_it, table.status != "pending"))


def _delete(context: Context, condition: ColumnElement[bool], most: int = 2**31) -> int:
    """Deletes the oldest rows that meet the condition, and returns how many."""
    table, deleted = tables.Notification, 0
    oldest = select(table.number).where(condition).order_by(table.number)
    while deleted < most:
        with context.database.read() as session:
            numbers = session.scalars(oldest.limit(min(_ROWS, most - deleted))).all()
        if not numbers:
            break
        with context.lease.write() as session:
            session.execute(delete(table).where(table.number.in_(numbers)))
        deleted += len(numbers)
    return deleted
