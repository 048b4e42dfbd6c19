"""Finds the jobs and searches that have waited long for workers, and tells of each wait once."""

from collections.abc import Iterator
from typing import Any

from sqlalchemy import ScalarSelect, case, func, select, update
from sqlalchemy.orm import Session, aliased

from shoal.service.context import Context
from shoal.service.db import notifying, tables
from shoal.service.db.job_state import UNFINISHED
from shoal.text import format_duration
from shoal.wire import JobState

_KIND = "long_wait"
_WAITING = [JobState.QUEUED, JobState.STARTING]

Wait = tuple[float, tables.Job | tables.Search]
"""Since when it has been waiting, and what has."""


def tell_of_long_waits(context: Context, now: float) -> None:
    with context.database.read() as session:
        webhooks = [one for one in session.scalars(select(tables.Webhook)) if _KIND in one.kinds]
    for webhook in webhooks:
        with context.database.read() as session:
            after, until = webhook.waits_told_until - webhook.long_wait_s, now - webhook.long_wait_s
            due = _of_jobs(session, webhook.tenant, after, until)
            due += [wait for wait in _of_searches(session, webhook.tenant) if after < wait[0] <= until]
        if due:
            _tell(context, webhook, due, now)


def _tell(context: Context, webhook: tables.Webhook, waits: list[Wait], now: float) -> None:
    """It does nothing if the webhook has been removed since it was read, or told by another leader."""
    with context.lease.write() as session:
        unchanged = update(tables.Webhook).filter_by(id=webhook.id, waits_told_until=webhook.waits_told_until)
        if session.connection().execute(unchanged.values(waits_told_until=now)).rowcount:
            for since, row in waits:
                reason = f"It has waited for {format_duration(now - since)}. {row.reason}"
                notifying.tell(session, [webhook], _KIND, row, reason, now)


def _of_jobs(session: Session, tenant: str, after: float, until: float) -> list[Wait]:
    """The waits that began between the two times. A job that waits for its parents has no `ready_at`."""
    job, queued_at = tables.Job, _waiting_since()
    since = case((queued_at > job.ready_at, queued_at), else_=job.ready_at)
    is_trial = select(tables.Trial).filter_by(job_id=job.id).exists()
    waiting = select(since, job).where(job.tenant == tenant, job.state.in_(_WAITING), job.wanted == "run")
    waiting = waiting.where(job.ready_at <= until, ~is_trial, since > after, since <= until)
    return [(began, row) for began, row in session.execute(waiting.order_by(job.number))]


def _of_searches(session: Session, tenant: str) -> Iterator[Wait]:
    """A search waits while none of its trials runs. Resuming or changing it starts its wait again."""
    job, entry = tables.Job, tables.AuditEntry
    searches = select(tables.Search).filter_by(tenant=tenant, wanted="run")
    for search in session.scalars(searches.where(tables.Search.state.in_(UNFINISHED))).all():
        trials = select(job.id).join(tables.Trial).where(tables.Trial.search_id == search.id)
        if search.awaits_parents or session.scalar(trials.where(job.state == JobState.RUNNING).limit(1)):
            continue
        # The database looks at the events of the unfinished trials alone.
        last_stop = trials.with_only_columns(func.max(func.coalesce(job.finished_at, _waiting_since())))
        stopped_at = session.scalar(last_stop.where(job.started_at.is_not(None)))
        asked_at = session.scalar(select(func.max(entry.at)).where(entry.target == search.id))
        yield max(filter(None, [search.submitted_at, search.ready_at, asked_at, stopped_at])), search


def _waiting_since() -> ScalarSelect[Any]:
    """When the outer query's job began to wait, after it last ran or was paused. Failed starts count in."""
    event, earlier = tables.Event, aliased(tables.Event)
    last_stop = select(func.coalesce(func.max(earlier.id), 0)).where(
        earlier.job_id == tables.Job.id, earlier.kind.in_([JobState.RUNNING, JobState.PAUSED])
    )
    first_wait = select(func.min(event.at)).where(
        event.job_id == tables.Job.id,
        event.kind.in_(_WAITING),
        event.id > last_stop.correlate(tables.Job).scalar_subquery(),
    )
    return first_wait.correlate(tables.Job).scalar_subquery()
