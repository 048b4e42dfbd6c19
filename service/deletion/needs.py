"""Which jobs may not be deleted yet, because an unfinished job or search needs them."""

from collections import defaultdict

from sqlalchemy import Text, select, type_coerce
from sqlalchemy.orm import Session

from shoal.service.db import tables
from shoal.service.db.job_state import UNFINISHED
from shoal.service.jobs import starting_weights

Needs = dict[str, list[str]]
"""By a job's id, those that need it, such as `search s0123456789`."""

_AN_ID = '%"j__________"%'
"""For LIKE: a job's id, in the JSON of a spec."""


def _needed_by(row: tables.Job | tables.Search) -> list[str]:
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
    search, job = tables.Search, tables.Job
    searches = select(search).filter_by(tenant=tenant).where(search.state.in_(UNFINISHED))
    jobs = select(job).filter_by(tenant=tenant).where(job.state.in_(UNFINISHED))
    # A queue may hold many thousands of jobs, and most of them name no other.
    jobs = jobs.where(type_coerce(job.spec, Text).like(_AN_ID) | job.continues.is_not(None))
    rows: list[tables.Job | tables.Search] = [*session.scalars(searches), *session.scalars(jobs)]
    needs = defaultdict(list)
    for row in rows:
        for job_id in set(_needed_by(row)):
            needs[job_id].append(f"{row.kind()} {row.id}")
    return dict(needs)
