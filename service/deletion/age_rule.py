"""Deletes the jobs and searches that have been over for longer than their tenant keeps them."""

import time
from collections.abc import Iterable
from itertools import islice

from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import Session

from shoal.service.context import Context
from shoal.service.db import tables
from shoal.service.deletion import marking, needs
from shoal.service.identity.auth import Caller

ACTOR = Caller("(age rule)")
"""Who the audit trail says has deleted them. No user or service can have this name."""

_AT_A_TIME = 50

_job, _search, _trial = tables.Job, tables.Search, tables.Trial


def apply(context: Context) -> bool:
    """Marks some of what is due in each tenant, and returns whether there was any."""
    with context.database.read() as session:
        ruled = session.scalars(select(tables.Tenant.name).where(tables.Tenant.delete_after_days > 0)).all()
    marked = [_apply_to(context, tenant, table) for tenant in ruled for table in (_job, _search)]
    return any(marked)


def _apply_to(context: Context, tenant: str, table: type[tables.Submitted]) -> bool:
    with context.database.read() as session:
        if not (due := _due(session, tenant, table)):
            return False
    with context.lease.write() as session:
        rows = session.scalars(select(table).where(table.id.in_(due)).with_for_update()).all()
        for row in rows:
            marking.lock_jobs(session, row)
        # Until they were locked, one could be pinned, needed or extended, and the rule could change.
        still_due = _due(session, tenant, table, table.id.in_(due))
        days = session.get_one(tables.Tenant, tenant).delete_after_days
        for row in rows:
            if days and row.id in still_due:
                marking.mark(session, ACTOR, row, f"{row.name}, over for more than {days:g} days")
    return True


def _due(
    session: Session, tenant: str, table: type[tables.Submitted], *among: ColumnElement[bool]
) -> list[str]:
    if (days := session.scalar(select(tables.Tenant.delete_after_days).filter_by(name=tenant))) is None:
        return []
    query = select(table.id).filter_by(tenant=tenant, deleted_at=None).order_by(table.number)
    query = query.where(table.finished_at < time.time() - days * 86400, *among)
    pinned = select(tables.Checkpoint.job_id).filter_by(pinned=True)
    if table is _job:
        is_trial = select(_trial).where(_trial.job_id == _job.id).exists()
        query = query.where(~is_trial, _job.id.not_in(pinned))
    else:
        query = query.where(_search.id.not_in(select(_trial.search_id).where(_trial.job_id.in_(pinned))))
    # Each job that is needed rules out at most one row, so those can never crowd out the rest.
    needed = needs.in_tenant(session, tenant).keys()
    old = session.scalars(query.limit(_AT_A_TIME + len(needed))).all()
    due = (one for one in old if needed.isdisjoint([one] if table is _job else _trials_of(session, one)))
    return list(islice(due, _AT_A_TIME))


def _trials_of(session: Session, search_id: str) -> Iterable[str]:
    return session.scalars(select(_trial.job_id).filter_by(search_id=search_id)).all()
