"""Deletes old notifications, and a webhook's oldest when it has too many."""

import logging

from sqlalchemy import ColumnElement, delete, func, select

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
