"""Which jobs may not be deleted yet, because an unfinished job or search needs them."""

from collections import defaultdict

from sqlalchemy import select
from sqlalchemy.orm import Session

from shoal.service.db import tables
from shoal.service.db.job_state import UNFINISHED
from shoal.service.jobs import starting_weights

Needs = dict[str, list[str]]
"""By a job's id, those that need it, such as `search s0123456789`."""


def needed_by(row: tables.Job | tables.Search) -> list[str]:
    """The ids of the jobs that must stay until this job or search is over."""
    needed = row.spec.parents
    # Once the checkpoint is chosen it is held, and outlives its job.
    if (start := row.spec.start_from) and start.job and starting_weights.is_open(start):
        needed.append(start.job)
    if isinstance(row, tables.Job) and row.continues and row.awaits_inheritance:
        needed.append(row.continues)
    return needed


def in_tenant(session: Session, tenant: str) -> Needs:
    """Only a job's own tenant can need it."""
    searches, jobs = (
        session.scalars(select(table).filter_by(tenant=tenant).where(table.state.in_(UNFINISHED))).all()
        for table in (tables.Search, tables.Job)
    )
    needs = defaultdict(list)
    for row in (*searches, *jobs):
        assert isinstance(row, tables.Job | tables.Search)
        for job_id in set(needed_by(row)):
            needs[job_id].append(f"{row.kind()} {row.id}")
    return dict(needs)
