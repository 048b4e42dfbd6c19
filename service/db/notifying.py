"""Writes notifications in the transaction of the change that they tell of, so that neither exists alone."""

from collections.abc import Iterable
from typing import get_args

from sqlalchemy import or_, select
from sqlalchemy.orm import Session

from shoal.service.db import tables
from shoal.text import shortened
from shoal.webhook_wire import EventKind

_EVENT_KINDS = get_args(EventKind)
_MOST_CHARACTERS = 4000
_JOB_EPISODE_S = 60
_SEARCH_EPISODE_S = 86400
"""Events of one kind that follow each other more closely than this are one episode."""


def tell_of_end(session: Session, ended: tables.Job | tables.Search, now: float) -> None:
    """A trial's end is left out, since its search's end sums them all up."""
    if (webhooks := _subscribed(session, ended.tenant, ended.state)) and not _search_of(session, ended.id):
        tell(session, webhooks, ended.state.value, ended, ended.reason, now)


def tell_of_event(session: Session, job: tables.Job, event: tables.Event) -> None:
    """Tells of the first event of an episode. Call it before the event is added to the session."""
    if event.kind in _EVENT_KINDS and (webhooks := _subscribed(session, job.tenant, event.kind)):
        search = _search_of(session, job.id)
        if not (_recurs_in_search(session, search, event) if search else _recurs(session, job, event)):
            tell(session, webhooks, event.kind, job, event.message, event.at, trial_of=search)


def tell(
    session: Session,
    webhooks: Iterable[tables.Webhook],
    kind: str,
    about: tables.Job | tables.Search,
    reason: str,
    at: float,
    trial_of: str | None = None,
) -> None:
    """Queues a notification for each of the webhooks."""
    job = about if isinstance(about, tables.Job) else None
    session.add_all(
        tables.Notification(
            webhook_id=webhook.id,
            at=at,
            kind=kind,
            job=job.id if job else None,
            search=trial_of if job else about.id,
            name=about.name,
            owner=about.owner or None,
            state=about.state.value,
            reason=shortened(reason, _MOST_CHARACTERS),
            error=shortened(job.error, _MOST_CHARACTERS) if job and job.error else None,
        )
        for webhook in webhooks
    )


def _subscribed(session: Session, tenant: str, kind: str) -> list[tables.Webhook]:
    with session.no_autoflush:  # So that a tenant without webhooks pays for this one query alone.
        webhooks = session.scalars(select(tables.Webhook).filter_by(tenant=tenant))
    return [webhook for webhook in webhooks if kind in webhook.kinds]


def _search_of(session: Session, job_id: str) -> str | None:
    return session.scalar(select(tables.Trial.search_id).filter_by(job_id=job_id))


def _recurs(session: Session, job: tables.Job, event: tables.Event) -> bool:
    """Each worker of a Loop reports a hang by itself, and so may the block that replaces theirs."""
    table = tables.Event
    earlier = select(table).filter_by(job_id=job.id)
    if (
        last := session.scalar(earlier.filter_by(kind=event.kind).order_by(table.id.desc()).limit(1))
    ) is None:
        return False
    if event.at - last.at < _JOB_EPISODE_S:
        return True
    # Each attempt's events are at 0 samples until it has restored, however far the job has come meanwhile.
    progress = earlier.where(table.id > last.id, table.samples > last.samples)
    return job.has_loop and event.samples == last.samples and session.scalar(progress.limit(1)) is None


def _recurs_in_search(session: Session, search_id: str, event: tables.Event) -> bool:
    """A search's trials run the same code, so what befalls one is likely to befall them all."""
    since, job = event.at - _SEARCH_EPISODE_S, tables.Job
    trials = select(job.id).join(tables.Trial).where(tables.Trial.search_id == search_id)
    trials = trials.where(or_(job.finished_at.is_(None), job.finished_at > since))
    earlier = select(tables.Event.id).filter_by(kind=event.kind)
    earlier = earlier.where(tables.Event.job_id.in_(trials), tables.Event.at > since)
    return session.scalar(earlier.limit(1)) is not None
