"""Finds the owners of the jobs and searches that a replica of release 0.1.0 has accepted."""

from collections.abc import Iterable

from sqlalchemy import select
from sqlalchemy.orm import Session

from shoal.service.db import tables


def fill_in(session: Session, rows: Iterable[tables.Submitted]) -> None:
    """That release leaves `owner` null, but does write the audit trail. A trial takes its search's owner."""
    entry = tables.AuditEntry
    for row in rows:
        if row.owner is None:
            target = session.scalar(select(tables.Trial.search_id).filter_by(job_id=row.id)) or row.id
            submitted = entry.target == target, entry.action.in_(["job.submit", "search.submit"])
            row.owner = session.scalar(select(entry.actor).where(*submitted)) or ""
