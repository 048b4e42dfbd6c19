"""Deletes the logs, metric points and workers' use of jobs that finished long ago."""

import time

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from shoal.service.context import Context
from shoal.service.db import tables
from shoal.service.db.job_state import add_event

_JOBS = 20
_ROWS = 5000
"""The most rows to delete in one transaction, which on SQLite holds up every other writer."""


def expire(context: Context, days: float) -> bool:
    """Deletes a part of what is due, and returns whether there was any."""
    now, rows_left = time.time(), _ROWS
    due = select(tables.Job).filter_by(history_expired=False)
    due = due.where(tables.Job.finished_at < now - days * 86400).order_by(tables.Job.finished_at)
    with context.lease.write() as session:
        jobs = session.scalars(due.limit(_JOBS).with_for_update()).all()
        for job in jobs:
            for table in (tables.MetricPoint, tables.LogLine, tables.WorkerUse):
                rows_left -= _delete_some(session, table, job.id, rows_left)
            if not rows_left:
                break
            job.history_expired = True
            message = f"Its logs and metric points were deleted, since they are kept for {days:g} days."
            add_event(session, job, "expired", message, now)
    return bool(jobs)


def _delete_some(session: Session, table: type[tables.JobRecord], job_id: str, most: int) -> int:
    oldest = select(table.id).filter_by(job_id=job_id).order_by(table.id).limit(most)
    return session.connection().execute(delete(table).where(table.id.in_(oldest))).rowcount
