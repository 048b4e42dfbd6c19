"""Jobs as a person looks through them: searched, sorted, counted, and in numbered pages."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from sqlalchemy import ColumnElement, and_, case, func, or_, select, true

from shoal import wire
from shoal.service.context import Context
from shoal.service.db import tables
from shoal.service.identity.auth import Caller, find_job
from shoal.service.jobs import jobs

Sort = Literal["submitted", "name", "state", "tenant", "owner", "workers", "used", "start"]

_COLUMNS = {
    "submitted": tables.Job.number,
    "name": func.lower(tables.Job.name),
    # In the order of a job's life, as the tabs have them.
    "state": case(*((tables.Job.state == state, place) for place, state in enumerate(wire.JobState))),
    "owner": func.lower(func.coalesce(tables.Job.owner, "")),
    "tenant": tables.Job.tenant,
    "workers": tables.Job.allocated,
    "used": tables.Job.worker_s,
    "start": func.coalesce(tables.Job.estimated_start_at, 1e18),  # With no estimate, after all the others.
}


@dataclass(frozen=True)
class Listing:
    """One page of jobs. `counts` has the matches in each state, whichever state was asked for."""

    jobs: list[wire.Job]
    counts: dict[wire.JobState, int]
    total: int
    page: int
    pages: int


@dataclass(frozen=True)
class TrialOf:
    """The search that made a job, and the job's number in it."""

    search_id: str
    search_name: str
    number: int


def browse(
    context: Context,
    caller: Caller,
    *,
    text: str = "",
    tenant: str | None = None,
    owner: str | None = None,
    label: str | None = None,
    state: wire.JobState | None = None,
    sort: Sort = "submitted",
    descending: bool = True,
    page: int = 1,
    page_size: int = 50,
) -> Listing:
    """The jobs with every word of `text` in their name or at the start of their id, or as a label.

    All of `text` may also be one label, with spaces in it. `label` is `NAME=VALUE`, and must match exactly.
    A page past the end gives the last one, since a list can shrink while it is being looked at.
    """
    job = tables.Job
    matches = [caller.sees(job.tenant), _found_by(text)]
    # Unlike `deleted_at IS NULL`, this lets the counts be read from an index alone.
    matches.append(job.number.not_in(select(job.number).where(job.deleted_at > 0).correlate(None)))
    if tenant is not None:
        matches.append(job.tenant == tenant)
    if owner is not None:
        matches.append(job.owner == owner)
    if label is not None:
        matches.append(jobs.labelled(label))
    order = [column.desc() if descending else column.asc() for column in (_COLUMNS[sort], job.number)]
    # Only numbers are sorted and skipped. Whole rows are read for the page alone.
    numbers = select(job.number).where(*matches).order_by(*order).limit(page_size)
    if state is not None:
        numbers = numbers.where(job.state == state)

    with context.database.read() as session:
        by_state = session.execute(select(job.state, func.count()).where(*matches).group_by(job.state))
        counts = {found: count for found, count in by_state}  # noqa: C416  A result is not a plain iterable.
        total = counts.get(state, 0) if state else sum(counts.values())
        pages = max(1, math.ceil(total / page_size))
        page = min(max(page, 1), pages)
        shown = session.scalars(numbers.offset((page - 1) * page_size)).all()
        rows = session.scalars(select(job).where(job.number.in_(shown)).order_by(*order))
        return Listing([jobs.describe(row) for row in rows], counts, total, page, pages)


def trial_of(context: Context, caller: Caller, job_id: str) -> TrialOf | None:
    """This is None for a job that is not a trial."""
    search, trial = tables.Search, tables.Trial
    query = select(search.id, search.name, trial.number).join(trial).where(trial.job_id == job_id)
    with context.database.read() as session:
        find_job(session, caller, job_id)
        found = session.execute(query).first()
    return TrialOf(*found) if found else None


def deleted_among(context: Context, caller: Caller, ids: Iterable[str | None]) -> set[str]:
    """Of the jobs and searches that something names, those that the caller would no longer find."""
    missing = set(filter(None, ids))
    with context.database.read() as session:
        for table in (tables.Job, tables.Search):
            if missing:
                found = select(table.id).where(table.id.in_(missing), caller.sees(table.tenant))
                missing -= set(session.scalars(found.where(table.deleted_at.is_(None))))
    return missing


def _found_by(text: str) -> ColumnElement[bool]:
    words = text.split()
    every_word = and_(true(), *map(_mentions, words))
    return or_(every_word, jobs.labelled(text.strip())) if "=" in text and len(words) > 1 else every_word


def _mentions(word: str) -> ColumnElement[bool]:
    job = tables.Job
    labelled = [jobs.labelled(word)] if "=" in word else []
    return or_(job.name.icontains(word, autoescape=True), job.id.startswith(word, autoescape=True), *labelled)
