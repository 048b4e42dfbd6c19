"""Finds the owners of the jobs and searches that a replica of release 0.1.0 has accepted."""

from collections.abc import Iterable

from sqlalchemy import select
from sqlalchemy.orm import Session

from shoal.service.context import Context
from shoal.service.db import tables

_BATCH = 200


def fill_in(session: Session, rows: Iterable[tables.Submitted]) -> None:
    """That release leaves `owner` null, but does write the audit trail. A trial takes its search's owner."""
    entry = tables.AuditEntry
    for row in rows:
        if row.owner is None:
            target = session.scalar(select(tables.Trial.search_id).filter_by(job_id=row.id)) or row.id
            submitted = entry.target == target, entry.action.in_(["job.submit", "search.submit"])
            row.owner = session.scalar(select(entry.actor).where(*submitted)) or ""


def fill_in_the_rest(context: Context) -> bool:
    """The reconciler does this for unfinished work. This does a batch of what had ended before it led."""
    found = False
    for table in (tables.Search, tables.Job):
        query = select(table).where(table.owner.is_(None), table.finished_at.is_not(None)).limit(_BATCH)
        with context.lease.write() as session:
            rows = session.scalars(query.with_for_update(skip_locked=True)).all()
            fill_in(session, rows)
        found = found or bool(rows)
    return found
