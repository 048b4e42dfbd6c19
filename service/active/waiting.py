"""Lets the jobs and searches that wait for other jobs go on once those have succeeded, or ends them."""

from collections.abc import Collection, Iterable, Mapping
from functools import partial

from sqlalchemy import select

from shoal.errors import NotFound
from shoal.service.active.rows import ActiveRows
from shoal.service.db import job_state, notifying, tables
from shoal.service.jobs import chains, starting_weights
from shoal.wire import JobState

_IDS_IN_A_QUERY = 10_000
"""Both databases limit the parameters of a statement."""


def follow_parents(rows: ActiveRows, candidates: Iterable[tables.Job | tables.Search]) -> None:
    """`candidates` are in the order of submission, so a failure goes down a whole chain in one call."""
    waiting = [row for row in candidates if row.awaits_parents and row.wanted != "cancel"]
    if waiting:
        known = {**rows.jobs, **_finished_parents(rows, waiting)}
        rows.for_each(waiting, "look at the jobs that it waits for", partial(_follow, rows, known))


def _finished_parents(
    rows: ActiveRows, waiting: Collection[tables.Job | tables.Search]
) -> dict[str, tables.Job]:
    ids = list({job_id for row in waiting for job_id in row.spec.parents} - rows.jobs.keys())
    parts = (ids[start : start + _IDS_IN_A_QUERY] for start in range(0, len(ids), _IDS_IN_A_QUERY))
    queries = (select(tables.Job).where(tables.Job.id.in_(part)) for part in parts)
    return {job.id: job for query in queries for job in rows.session.scalars(query)}


def _follow(rows: ActiveRows, known: Mapping[str, tables.Job], row: tables.Job | tables.Search) -> None:
    awaited = [known[job_id] for job_id in row.spec.parents if known[job_id].state != JobState.SUCCEEDED]
    for parent in awaited:
        if reason := chains.ending_after(parent):
            return _end(rows, row, parent.state, reason)
    if not awaited:
        _release(rows, row)
    elif row.wanted == "run":
        paused = [f" Job {parent.id} is paused." for parent in awaited if parent.state == JobState.PAUSED]
        row.reason = job_state.waiting_reason([parent.id for parent in awaited]) + "".join(paused[:1])
    return None


def _release(rows: ActiveRows, row: tables.Job | tables.Search) -> None:
    row.ready_at = rows.now
    if isinstance(row, tables.Job):
        rows.add_event(row, "ready", "All that it waited for has succeeded.")
    try:
        row.spec = starting_weights.resolve_rest(rows.session, row.spec)
    except NotFound as error:
        _end(rows, row, JobState.FAILED, f"It has no weights for `start_from`. {error}")


def _end(rows: ActiveRows, row: tables.Job | tables.Search, state: JobState, reason: str) -> None:
    if isinstance(row, tables.Job):
        rows.set_state(row, state, reason)
    else:
        row.state, row.reason, row.finished_at = state, reason, rows.now
        notifying.tell_of_end(rows.session, row, rows.now)
