"""Submitting, reading and controlling searches. These write what is wanted, for the reconciler to do."""

import json
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime

from pydantic import ValidationError
from sqlalchemy import select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from shoal import search_wire as wire
from shoal.access_wire import Role
from shoal.errors import Conflict, Invalid, NotFound
from shoal.search_spec import Search, SearchSpec
from shoal.service.artifacts import retention
from shoal.service.context import Context
from shoal.service.db import tables
from shoal.service.db.paging import paginate
from shoal.service.identity import audit
from shoal.service.identity.auth import Caller, sha256
from shoal.service.jobs import admission, jobs, starting_weights, submission
from shoal.service.searches import space, status, trials
from shoal.wire import JobState, Page


def submit(
    context: Context, caller: Caller, spec: SearchSpec, idempotency_key: str | None = None
) -> wire.Search:
    """Accepts a search. The same key and spec again give the search that they gave at first."""
    spec, key = admission.with_tenant(caller, spec), sha256(idempotency_key) if idempotency_key else None
    try:
        search_id = _find_or_add(context, caller, spec, key)
    except IntegrityError:
        # A concurrent retry got there first, and its search can be read now.
        search_id = _find_or_add(context, caller, spec, key)
    context.changed.set()
    return get(context, caller, search_id)


def get(context: Context, caller: Caller, search_id: str) -> wire.Search:
    """A search's present state, with all its trials."""
    with context.database.read() as session:
        search = _find(session, caller, search_id)
        found, goal = trials.load(session, search), search.spec.search
        scores = {row.number: goal.score(row.value) for row, _ in found if row.value is not None}
        ranks = {number: rank for rank, number in enumerate(sorted(scores, key=lambda n: -scores[n]), 1)}
        described = [_describe_trial(trial, ranks.get(trial.row.number)) for trial in found]
        best = next((trial for trial in described if trial.rank == 1), None)
        return wire.Search(**dict(_summarise(session, search, best)), trials=described)


def list_searches(
    context: Context,
    caller: Caller,
    *,
    tenant: str | None = None,
    states: Sequence[JobState] = (),
    cursor: str | None = None,
    limit: int = 100,
) -> Page[wire.SearchSummary]:
    """Searches, newest first."""
    table = tables.Search
    query = select(table).where(
        caller.sees(table.tenant),
        *([table.tenant == tenant] if tenant is not None else []),
        *([table.state.in_(states)] if states else []),
    )
    with context.database.read() as session:
        page = paginate(session, query, table.number, cursor, limit, descending=True)
        items = [_summarise(session, search, _best(session, search)) for search in page.items]
    return Page[wire.SearchSummary](items=items, next=page.next)


def cancel(context: Context, caller: Caller, search_id: str) -> wire.Search:
    """Ends a search and its open trials. Those that have ended keep their results."""
    with _changing(context, caller, search_id) as (session, search):
        if not search.state.final:
            _set_wanted(session, caller, search, "cancel")
    return get(context, caller, search_id)


def pause(context: Context, caller: Caller, search_id: str) -> wire.Search:
    """Pauses a search's open trials, and makes no more."""
    with _changing(context, caller, search_id) as (session, search):
        jobs.require_open(search, "paused")
        _set_wanted(session, caller, search, "pause")
    return get(context, caller, search_id)


def resume(context: Context, caller: Caller, search_id: str) -> wire.Search:
    """Goes on with a paused search."""
    with _changing(context, caller, search_id) as (session, search):
        jobs.require_open(search, "resumed")
        _set_wanted(session, caller, search, "run")
    return get(context, caller, search_id)


def extend(context: Context, caller: Caller, search_id: str, change: wire.SearchPatch) -> wire.Search:
    """Changes a search's budgets. One that has succeeded goes on, if they now allow it."""
    budgets = change.model_dump(exclude_unset=True, exclude=set() if change.trials else {"trials"})
    with _changing(context, caller, search_id) as (session, search):
        if search.state != JobState.SUCCEEDED:
            jobs.require_open(search, "extended")
        try:
            goal = Search.model_validate(search.spec.search.model_dump() | budgets)
        except ValidationError as error:
            raise Invalid(f"trials: {error.errors()[0]['ctx']['error']}.") from None
        if goal.trial_count < search.made:
            raise Invalid(f"trials: search {search.id} has made {search.made} already.")
        if goal != search.spec.search:
            search.spec = search.spec.model_copy(update={"search": goal})
            search.ending = status.spent_budget(search, time.time())
            if search.state.final:
                _reopen(search)
            audit.record(session, caller, "search.update", search.tenant, search.id, json.dumps(budgets))
    return get(context, caller, search_id)


def _reopen(search: tables.Search) -> None:
    if search.ending or search.made >= search.spec.search.trial_count:
        obstacle = search.ending or f"all {search.made} trials have run"
        raise Conflict(f"Search {search.id} would end again at once: {obstacle}. Extend that budget too.")
    search.state, search.reason, search.finished_at = JobState.QUEUED, "Extended.", None
    search.wanted = "run"


def _find_or_add(context: Context, caller: Caller, spec: SearchSpec, key: str | None) -> str:
    trial_specs, request, table = space.check(spec), submission.request_digest(spec), tables.Search
    same_key = select(table).filter_by(tenant=spec.tenant, idempotency_key=key)
    with context.database.write() as session:
        if key and caller.has(Role.MEMBER, spec.tenant) and (earlier := session.scalar(same_key)):
            if earlier.request_sha256 != request:
                raise Conflict(f"This idempotency key was used for search {earlier.id}, with another spec.")
            return earlier.id
        checker = admission.Checker(session)
        for trial_spec in trial_specs:
            checker.admit(caller, trial_spec)
        checker.reserve_queue_place(table, spec.tenant, context.limits.max_queued_jobs)
        now, search_id = time.time(), f"s{secrets.token_hex(5)}"
        name = spec.name or spec.recipe or search_id
        session.add(
            table(
                id=search_id,
                tenant=spec.tenant,
                name=name,
                idempotency_key=key,
                request_sha256=request,
                submitted_at=now,
                spec=starting_weights.resolve(session, space.with_defaults(spec)),
                state=JobState.QUEUED,
                reason="Starting Tune.",
            )
        )
        audit.record(session, caller, "search.submit", spec.tenant, search_id, name)
    return search_id


def _find(session: Session, caller: Caller, search_id: str, *, lock: bool = False) -> tables.Search:
    query = select(tables.Search).filter_by(id=search_id).where(caller.sees(tables.Search.tenant))
    if search := session.scalar(query.with_for_update() if lock else query):
        return search
    raise NotFound(f"There is no search {search_id!r}.")


@contextmanager
def _changing(context: Context, caller: Caller, search_id: str) -> Iterator[tuple[Session, tables.Search]]:
    with context.database.write() as session:
        search = _find(session, caller, search_id, lock=True)
        caller.require(Role.MEMBER, search.tenant)
        yield session, search
    context.changed.set()


def _set_wanted(session: Session, caller: Caller, search: tables.Search, wanted: tables.Wanted) -> None:
    if search.wanted != wanted:
        action = "search.resume" if wanted == "run" else f"search.{wanted}"
        audit.record(session, caller, action, search.tenant, search.id)
        search.wanted, search.wanted_passed_on = wanted, False
        search.reason = {"run": "Resuming.", "pause": "Pausing.", "cancel": "Cancelling."}[wanted]
        if search.state == JobState.PAUSED and wanted == "run":
            search.state = JobState.QUEUED


def _best(session: Session, search: tables.Search) -> wire.Trial | None:
    table = tables.Trial
    order = table.value.desc() if search.spec.search.mode == "max" else table.value.asc()
    valued = select(table.number).filter_by(search_id=search.id).where(table.value.is_not(None))
    number = session.scalar(valued.order_by(order, table.number).limit(1))
    return _describe_trial(trials.load(session, search, table.number == number)[0], 1) if number else None


def _describe_trial(trial: trials.Trial, rank: int | None) -> wire.Trial:
    row, job = trial
    return wire.Trial(
        **dict(jobs.describe(job)),
        number=row.number,
        settings=row.settings,
        value=row.value,
        rank=rank,
        predicted=row.predicted,
        stopped_early=job.stopped_early,
    )


def _winning_checkpoint(session: Session, search: tables.Search, best: wire.Trial) -> str | None:
    """The best trial's checkpoint that earned its value, or else its latest."""
    goal, job = search.spec.search, session.scalars(select(tables.Job).filter_by(id=best.id)).one()
    kept = trials.best_checkpoint(session, goal, job)
    if kept and kept.metrics[goal.metric] == best.value:
        return kept.name
    return next((checkpoint.name for checkpoint in retention.list_kept(session, job.id)), None)


def _summarise(session: Session, search: tables.Search, best: wire.Trial | None) -> wire.SearchSummary:
    return wire.SearchSummary(
        id=search.id,
        name=search.name,
        tenant=search.tenant,
        state=search.state,
        reason=search.reason,
        trials_ended=search.ended,
        trials_wanted=search.spec.search.trial_count,
        best=best,
        best_checkpoint=_winning_checkpoint(session, search, best) if best else None,
        worker_hours=search.worker_s / 3600,
        submitted_at=datetime.fromtimestamp(search.submitted_at, UTC),
        finished_at=jobs.to_datetime(search.finished_at),
        spec=search.spec,
    )
