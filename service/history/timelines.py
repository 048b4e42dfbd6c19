"""What happened over time: a job's latest events, its blocks, and what a tenant held."""

import time
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import accumulate

from sqlalchemy import func, or_, select

from shoal import wire
from shoal.events import SAVED
from shoal.service.context import Context
from shoal.service.db import scheduler_inputs, tables
from shoal.service.db.replies import from_row
from shoal.service.identity.auth import Caller, find_job, find_tenant

_HOUR_S = 3600


@dataclass(frozen=True)
class WorkPeriod:
    """The time for which one block worked for a job."""

    block: str
    nodes: list[str]
    """The node of each worker, by rank."""
    began_at: float | None
    """This is None if the block never began to work."""
    ended_at: float | None
    hosts: dict[str, str] = field(default_factory=dict)
    """The host names of its nodes, by their ids, where they are known."""


@dataclass(frozen=True)
class Timeline:
    """A job's latest events, newest first, and how many routine saves were left out of them."""

    events: list[wire.Event]
    saves_left_out: int = 0


@dataclass(frozen=True)
class Spent:
    """What a tenant has used in some period."""

    worker_hours: float = 0
    cost: float = 0


def latest_events(
    context: Context, caller: Caller, job_id: str, *, kinds: Collection[str] = (), limit: int = 200
) -> list[wire.Event]:
    """A job's latest events, newest first."""
    query = select(tables.Event).filter_by(job_id=job_id).order_by(tables.Event.id.desc()).limit(limit)
    if kinds:
        query = query.where(tables.Event.kind.in_(kinds))
    with context.database.read() as session:
        find_job(session, caller, job_id)
        return [from_row(wire.Event, row) for row in session.scalars(query)]


def notable_events(context: Context, caller: Caller, job_id: str, *, limit: int = 200) -> Timeline:
    """Like `latest_events`, but with only the last of the routine saves, which would crowd out the rest."""
    event = tables.Event
    routine = (event.kind == "checkpoint") & event.message.startswith(SAVED)
    saves = select(func.count(), func.max(event.id)).where(event.job_id == job_id, routine)
    with context.database.read() as session:
        find_job(session, caller, job_id)
        count, last = session.execute(saves).one()
        query = select(event).where(event.job_id == job_id, ~routine | (event.id == last))
        rows = session.scalars(query.order_by(event.id.desc()).limit(limit))
        return Timeline([from_row(wire.Event, row) for row in rows], max(0, count - 1))


def work_periods(context: Context, caller: Caller, job_id: str) -> list[WorkPeriod]:
    """The period of every block that the job has been given, oldest first."""
    work = tables.Assignment
    query = select(work).where(work.job_id == job_id, work.block_id.is_not(None)).order_by(work.id)
    with context.database.read() as session:
        find_job(session, caller, job_id)
        return [
            WorkPeriod(row.name, row.nodes, row.working_at, row.ended_at, row.hosts)
            for row in session.scalars(query)
        ]


def start_of_usage(period_s: float) -> int:
    """Usage is recorded by clock hour, so a period up to now has to begin with the hour that it begins in."""
    return int(time.time() - period_s) // _HOUR_S * _HOUR_S


def spent_since(context: Context, caller: Caller, since: int) -> dict[str, Spent]:
    """What each of the caller's tenants has used in the clock hours from `since` on, if anything."""
    used = tables.Usage
    query = select(used.tenant, func.sum(used.worker_s), func.sum(used.cost)).group_by(used.tenant)
    # Naming the tenants lets the database use its index, and skip the earlier hours.
    seen = select(tables.Tenant.name).where(caller.sees(tables.Tenant.name))
    with context.database.read() as session:
        rows = session.execute(query.where(used.tenant.in_(seen), used.hour_at >= since))
        return {tenant: Spent(worker_s / _HOUR_S, cost) for tenant, worker_s, cost in rows}


def tenant_use(
    context: Context, caller: Caller, tenant: str, resource: str, *, period_s: float, steps: int = 240
) -> list[tuple[float, float]]:
    """How much of a resource a tenant's working blocks held: when each step began, and its mean."""
    now, step_s = time.time(), period_s / steps
    since = now - period_s
    work, job = tables.Assignment, tables.Job
    query = (
        select(work.working_at, work.ended_at, work.nodes, job.spec)
        .join(job, job.id == work.job_id)
        .where(job.tenant == tenant, work.working_at.is_not(None))
        .where(or_(work.ended_at.is_(None), work.ended_at > since))
    )
    # A change within a step counts there for the part that is left of it, and in full from the next on.
    changes = [0.0] * (steps + 2)
    with context.database.read() as session:
        find_tenant(session, caller, tenant)
        for began_at, ended_at, nodes, spec in session.execute(query):
            held = getattr(scheduler_inputs.worker_shape(spec), resource) * len(nodes)
            for at, change in ((began_at or now, held), (ended_at or now, -held)):
                step, passed = divmod(min(max((at - since) / step_s, 0), steps), 1)
                changes[int(step)] += change * (1 - passed)
                changes[int(step) + 1] += change * passed
    return [(since + step * step_s, round(mean, 4)) for step, mean in enumerate(accumulate(changes[:steps]))]
