"""Submitting, reading and controlling searches. These write what is wanted, for the reconciler to do."""

import json
import secrets
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress

from pydantic import ValidationError
from sqlalchemy import select
from sqlalchemy.orm import Session

from shoal import search_wire as wire
from shoal.access_wire import Role
from shoal.errors import Conflict, Invalid
from shoal.search_spec import Search, SearchSpec
from shoal.service.artifacts import quotas, retention
from shoal.service.context import Context
from shoal.service.db import tables
from shoal.service.db.database import retry_if_raced
from shoal.service.db.job_state import waiting_reason
from shoal.service.db.paging import filter_by_given, paginate
from shoal.service.db.replies import from_row
from shoal.service.identity import audit
from shoal.service.identity.auth import Caller, find_submitted, sha256
from shoal.service.jobs import admission, chains, jobs, naming, priorities, starting_weights, submission
from shoal.service.searches import ranking, results, space, status, trials
from shoal.wire import JobPatch, JobState, Page


def submit(
    context: Context, caller: Caller, spec: SearchSpec, idempotency_key: str | None = None
) -> wire.Search:
    """Accepts a search. The same key and spec again give the search that they gave at first."""
    spec, key = admission.with_tenant(caller, spec), sha256(idempotency_key) if idempotency_key else None
    search_id = retry_if_raced(lambda: _find_or_add(context, caller, spec, key))
    context.changed.set()
    return get(context, caller, search_id)


def get(context: Context, caller: Caller, search_id: str) -> wire.Search:
    """A search's present state, with all its trials."""
    with context.database.read() as session:
        search = find_submitted(session, caller, tables.Search, search_id)
        found, goal = trials.load(session, search), search.spec.search
        places = ranking.places(goal, {row.number: row.value for row, _ in found})
        standings = {
            number: _standing(goal, rank, place)
            for rank, place in enumerate(places, 1)
            for number in place.values
        }
        described = [
            _describe_trial(trial, standings.get(trial.row.number, {"rank": None})) for trial in found
        ]
        return wire.Search(**dict(_summarise(session, search, places)), trials=described)


def list_searches(
    context: Context,
    caller: Caller,
    *,
    tenant: str | None = None,
    states: Sequence[JobState] = (),
    owner: str | None = None,
    cursor: str | None = None,
    limit: int = 100,
) -> Page[wire.SearchSummary]:
    """Searches, newest first."""
    table = tables.Search
    query = filter_by_given(select(table), tenant=tenant, owner=owner).where(caller.sees(table.tenant))
    query = query.filter_by(deleted_at=None)
    if states:
        query = query.where(table.state.in_(states))
    with context.database.read() as session:
        page = paginate(session, query, table.number, cursor, limit, descending=True)
        items = [_summarise(session, search, _places(session, search)) for search in page.items]
    return Page[wire.SearchSummary](items=items, next=page.next)


def cancel(context: Context, caller: Caller, search_id: str) -> wire.Search:
    """Ends a search and its open trials. Those that have ended keep their results."""
    with jobs.changing(context, caller, tables.Search, search_id) as (session, search):
        if not search.state.final:
            _set_wanted(session, caller, search, "cancel")
    return get(context, caller, search_id)


def pause(context: Context, caller: Caller, search_id: str) -> wire.Search:
    """Pauses a search's open trials, and makes no more."""
    with jobs.changing(context, caller, tables.Search, search_id) as (session, search):
        jobs.require_open(search, "paused")
        _set_wanted(session, caller, search, "pause")
    return get(context, caller, search_id)


def resume(context: Context, caller: Caller, search_id: str) -> wire.Search:
    """Goes on with a paused search."""
    with jobs.changing(context, caller, tables.Search, search_id) as (session, search):
        jobs.require_open(search, "resumed")
        _set_wanted(session, caller, search, "run")
    return get(context, caller, search_id)


def extend(context: Context, caller: Caller, search_id: str, change: wire.SearchPatch) -> wire.Search:
    """Changes a search's name, labels, priority or budgets."""
    with jobs.changing(context, caller, tables.Search, search_id) as (session, search):
        naming.apply(session, caller, search, change)
        if not change.only_renames:
            _set_budgets(session, caller, search, change)
        reprioritised = (
            set() if change.priority is None else _set_priority(session, caller, search, change.priority)
        )
        of_search = select(tables.Trial.job_id).filter_by(search_id=search.id)
        relabelled = session.scalars(of_search).all() if change.labels else []
    _patch_trials(context, caller, reprioritised, JobPatch(priority=change.priority))
    _patch_trials(context, caller, relabelled, JobPatch(labels=change.labels))
    return get(context, caller, search_id)


def _patch_trials(context: Context, caller: Caller, job_ids: Iterable[str], change: JobPatch) -> None:
    # The reconciler locks jobs before searches, so each trial is changed in a transaction of its own.
    for job_id in job_ids:
        with suppress(Conflict):  # It has ended meanwhile.
            jobs.patch(context, caller, job_id, change)


def _set_budgets(session: Session, caller: Caller, search: tables.Search, change: wire.SearchPatch) -> None:
    """A search that has succeeded goes on, if its budgets now allow it."""
    given = {"worker_hours", "time_s", "target", *(["trials"] if change.trials else [])}
    budgets = change.model_dump(exclude_unset=True, include=given)
    if search.state != JobState.SUCCEEDED:
        jobs.require_open(search, "extended")
    try:
        goal = Search.model_validate(search.spec.search.model_dump() | budgets)
    except ValidationError as error:
        raise Invalid(f"search: {error.errors()[0]['ctx']['error']}.") from None
    space.check_trial_count(goal)
    if goal.trial_count < search.made:
        raise Invalid(f"trials: search {search.id} has made {goal.setting_of(search.made)} already.")
    if goal != search.spec.search:
        if search.state.final or goal.trial_count > search.spec.search.trial_count:
            _check_priority_of_more_trials(session, caller, search, change.priority)
            quotas.require_room(session, search.tenant)
        search.spec = search.spec.model_copy(update={"search": goal})
        search.ending = status.spent_budget(search, time.time())
        if search.state.final:
            chains.check(session, search.spec, ())  # A parent may have been deleted.
            _reopen(search)
        audit.record(session, caller, "search.update", search.tenant, search.id, json.dumps(budgets))


def _check_priority_of_more_trials(
    session: Session, caller: Caller, search: tables.Search, new_priority: int | None
) -> None:
    """More trials are new work, although the search's priority may be an admin's, or older than the limit."""
    if "priority" in search.spec.search.space:
        highest = max(trial.priority for trial in space.check(search.spec))
    else:
        highest = search.spec.priority if new_priority is None else new_priority
    priorities.check_new(session, caller, search.tenant, highest)


def _set_priority(session: Session, caller: Caller, search: tables.Search, priority: int) -> set[str]:
    """Sets the priority of the trials still to come, and returns the job ids of the open ones."""
    jobs.require_open(search, "changed")
    if "priority" in search.spec.search.space:
        raise Conflict(f"Search {search.id} varies its trials' priority, so change that of each trial.")
    priorities.check_change(session, caller, search, priority)
    search.spec = search.spec.model_copy(update={"priority": priority})
    audit.record(
        session, caller, "search.update", search.tenant, search.id, json.dumps({"priority": priority})
    )
    return trials.open_job_ids(session, [search])


def _reopen(search: tables.Search) -> None:
    if search.ending or search.made >= search.spec.search.trial_count:
        obstacle = search.ending or f"all {search.made} trials have run"
        raise Conflict(f"Search {search.id} would end again at once: {obstacle}. Extend that budget too.")
    search.state, search.reason, search.finished_at = JobState.QUEUED, "Extended.", None
    search.wanted = "run"


def _find_or_add(context: Context, caller: Caller, spec: SearchSpec, key: str | None) -> str:
    trial_specs, request, table = space.check(spec), submission.request_digest(spec), tables.Search
    same_key = select(table).filter_by(tenant=spec.tenant, idempotency_key=key)
    empty = chains.without_outputs(context, caller, spec)
    with context.database.write() as session:
        if key and caller.has(Role.MEMBER, spec.tenant) and (earlier := session.scalar(same_key)):
            if earlier.request_sha256 != request:
                raise Conflict(f"This idempotency key was used for search {earlier.id}, with another spec.")
            return earlier.id
        checker = admission.Checker(session)
        for trial_spec in trial_specs:
            checker.admit(caller, trial_spec)
            priorities.check_new(session, caller, spec.tenant, trial_spec.priority)
        awaited = chains.check(session, spec, empty)
        checker.reserve_queue_place(table, spec.tenant, context.limits.max_queued_jobs)
        now, search_id = time.time(), f"s{secrets.token_hex(5)}"
        name = spec.name or spec.recipe or search_id
        starting = "Starting Tune." if spec.search.metric else "Making its trials."
        session.add(
            table(
                id=search_id,
                tenant=spec.tenant,
                name=name,
                owner=caller.name,
                idempotency_key=key,
                request_sha256=request,
                submitted_at=now,
                spec=starting_weights.resolve(session, space.with_defaults(spec), waits=bool(awaited)),
                ready_at=None if awaited else now,
                state=JobState.QUEUED,
                reason=waiting_reason(awaited) if awaited else starting,
            )
        )
        audit.record(session, caller, "search.submit", spec.tenant, search_id, name)
    return search_id


def _set_wanted(session: Session, caller: Caller, search: tables.Search, wanted: tables.Wanted) -> None:
    if search.wanted != wanted:
        action = "search.resume" if wanted == "run" else f"search.{wanted}"
        audit.record(session, caller, action, search.tenant, search.id)
        search.wanted, search.wanted_passed_on = wanted, False
        search.reason = {"run": "Resuming.", "pause": "Pausing.", "cancel": "Cancelling."}[wanted]
        if search.state == JobState.PAUSED and wanted == "run":
            search.state = JobState.QUEUED


def _places(session: Session, search: tables.Search) -> list[ranking.Place]:
    values = session.execute(select(tables.Trial.number, tables.Trial.value).filter_by(search_id=search.id))
    return ranking.places(search.spec.search, {row.number: row.value for row in values})


def _standing(goal: Search, rank: int, place: ranking.Place) -> dict[str, float | None]:
    return {"rank": rank, "mean": place.mean, "spread": place.spread} if goal.repeats > 1 else {"rank": rank}


def _describe_trial(trial: trials.Trial, standing: dict[str, float | None]) -> wire.Trial:
    row, job = trial
    return from_row(wire.Trial, row, **dict(jobs.describe(job)), **standing, stopped_early=job.stopped_early)


def _winning_checkpoint(session: Session, goal: Search, best: trials.Trial) -> str | None:
    """The best trial's checkpoint that earned its value, or else its latest."""
    kept = results.best_checkpoint(session, goal, best.job)
    if kept and kept.metrics[goal.metric or ""] == best.row.value:
        return kept.name
    return next((checkpoint.name for checkpoint in retention.list_kept(session, best.job.id)), None)


def _summarise(session: Session, search: tables.Search, places: list[ranking.Place]) -> wire.SearchSummary:
    goal = search.spec.search
    best = trials.load(session, search, tables.Trial.number == places[0].best)[0] if places else None
    return from_row(
        wire.SearchSummary,
        search,
        trials_ended=search.ended,
        trials_wanted=goal.trial_count,
        best=best and _describe_trial(best, _standing(goal, 1, places[0])),
        best_checkpoint=best and _winning_checkpoint(session, goal, best),
        worker_hours=search.worker_s / 3600,
    )
