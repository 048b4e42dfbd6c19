"""Deletes the logs, metric points and workers' use of jobs that finished long ago."""

import time

from sqlalchemy import select

from shoal.service.context import Context
from shoal.service.db import tables
from shoal.service.db.database import delete_some
from shoal.service.db.job_state import add_event

_JOBS = 20
_ROWS = 5000
"""The most rows to delete in one transaction, which on SQLite holds up every other writer."""


def expire(context: Context, days: float) -> bool:
    """Deletes a part of what is due, and returns whether there was any."""
    now, rows_left = time.time(), _ROWS
    due = select(tables.Job).filter_by(history_expired=False, deleted_at=None)
    due = due.where(tables.Job.finished_at < now - days * 86400).order_by(tables.Job.finished_at)
    with context.lease.write() as session:
        jobs = session.scalars(due.limit(_JOBS).with_for_update()).all()
        for job in jobs:
            for table in (tables.MetricPoint, tables.LogLine, tables.WorkerUse):
                rows_left -= delete_some(session, table.job_id.property.columns[0], job.id, rows_left)
            if not rows_left:
                break
            job.history_expired = True
            message = f"Its logs and metric points were deleted, since they are kept for {days:g} days."
            add_event(session, job, "expired", message, now)
    return bool(jobs)
