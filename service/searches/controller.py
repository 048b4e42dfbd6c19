"""The searches' step of the reconciler's turn: it acts on their drivers' decisions, and then updates them."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from sqlalchemy import select

from shoal.schedulers import Job, Snapshot
from shoal.search_space import Space
from shoal.search_spec import MAX_TRIALS, Search, Settings
from shoal.service.active.rows import ActiveRows
from shoal.service.active.waiting import follow_parents
from shoal.service.coordinator.control import Rung
from shoal.service.db import scheduler_inputs, tables
from shoal.service.db.job_state import UNFINISHED
from shoal.service.jobs import owners
from shoal.service.runtime.interface import Runtime
from shoal.service.searches import outcome, repeats, rollbacks, sharing, status, trials
from shoal.service.searches.trials import Trial
from shoal.service.tuning.protocol import Decisions, SearchDriver, SearchUpdate

_SEARCHES = select(tables.Search).where(tables.Search.state.in_(UNFINISHED)).with_for_update()
_LONGEST_BACKOFF_S = 60
_log = logging.getLogger(__name__)


@dataclass
class _SearchState:
    """What is kept of a search between turns: its driver, if it has one, and the results of its last step."""

    driver: SearchDriver | None = None
    decisions: Decisions = field(default_factory=Decisions)
    last_update: SearchUpdate | None = None
    driver_deaths: int = 0
    retry_at: float = 0
    rungs: dict[str, Rung] = field(default_factory=dict)
    predictions: sharing.Predictions = field(default_factory=dict)
    unsaved: set[str] = field(default_factory=set)
    """The job ids of the trials that have no Loop, and so no checkpoints."""

    def fetch_decisions(self, search_id: str, now: float) -> None:
        if self.driver and (decisions := self.driver.decisions()):
            self.driver_deaths = 0 if decisions.proposals or decisions.stops else self.driver_deaths
            self.decisions = decisions
        elif self.driver:
            _log.warning("The driver of search %s has died, and is being replaced.", search_id)
            self.count_driver_death(now)

    def next_settings(self, rows: ActiveRows, search: tables.Search) -> Settings | None:
        """The settings of the search's next trial, unless its driver has yet to propose them."""
        goal = search.spec.search
        if search.made % goal.repeats:
            return rows.session.get_one(tables.Trial, (search.id, search.made)).settings
        number = goal.setting_of(search.made + 1)
        return self.decisions.proposals.get(number) if goal.metric else _grid_settings(goal, number)

    def count_driver_death(self, now: float) -> None:
        self.retry_at = now + min(2**self.driver_deaths - 1, _LONGEST_BACKOFF_S)
        self.driver_deaths += 1
        self.close_driver()

    def close_driver(self) -> None:
        if self.driver:
            self.driver.close()
        self.driver, self.last_update, self.decisions = None, None, Decisions()


class SearchController:
    """Call `advance` in a transaction, and `update_drivers` once that is committed."""

    def __init__(self, runtime: Runtime, wake: Callable[[], None], most_drivers: int) -> None:
        self._most_drivers = most_drivers
        self._runtime = runtime
        self._wake = wake
        self._states: dict[str, _SearchState] = {}
        self._updates: dict[str, SearchUpdate] = {}
        self._kept: set[str] = set()
        """The searches that keep their state without an update: job arrays, and those whose step failed."""

    @property
    def rungs(self) -> dict[str, Rung]:
        """Where each open trial is to wait for its verdict, by job id."""
        return {job_id: rung for state in self._states.values() for job_id, rung in state.rungs.items()}

    def advance(self, rows: ActiveRows, situation: Snapshot) -> bool:
        """Moves every unfinished search on, and returns whether there are any."""
        searches = sorted(rows.session.scalars(_SEARCHES), key=lambda search: search.number)
        owners.fill_in(rows.session, searches)
        # This is a step of its own, so that a search that cannot be advanced can still stop its trials.
        asked = [search for search in searches if not search.wanted_passed_on]
        rows.for_each(asked, "pass the request on to its trials", partial(_pass_wanted_on, rows))
        follow_parents(rows, searches)
        # One that waits for its parents has no driver and no share yet, but can be paused or cancelled.
        searches = [
            search
            for search in searches
            if not (search.state.final or (search.awaits_parents and search.wanted == "run"))
        ]

        waiting, earlier_rungs = self._waiting_for_driver(searches), self.rungs
        admitted = [search for search in searches if search.id not in waiting]
        running = [search for search in admitted if search.wanted == "run"]
        trial_jobs = trials.open_job_ids(rows.session, admitted)
        other_jobs = [job for job in situation.jobs if job.id not in trial_jobs]

        def step(search: tables.Search) -> SearchUpdate | None:
            if search.id in waiting:
                search.reason = f"Waiting for another search to end: {self._most_drivers} may run at once."
                return None
            max_open = _max_open_trials(rows, search, situation, other_jobs, running)
            return self._advance(rows, search, max_open)

        results = rows.for_each(searches, "advance the search", step)
        self._updates = {search_id: update for search_id, update in results.items() if update}
        self._kept = {search.id for search in searches} - results.keys()
        self._kept |= {one.id for one in searches if one.spec.search.metric is None and not one.state.final}
        if self.rungs != earlier_rungs:
            self._wake()
        return bool(searches)

    def weigh_trials(self, situation: Snapshot) -> Snapshot:
        """The snapshot, with the weights and priorities that the searches give their trials."""
        predictions = [state.predictions for state in self._states.values()]
        unsaved = {job_id for state in self._states.values() for job_id in state.unsaved}
        return sharing.weigh(situation, predictions, unsaved) if predictions else situation

    def update_drivers(self, now: float) -> None:
        """Starts, updates and ends drivers. A search whose step has failed keeps its driver as it is."""
        for search_id in self._states.keys() - self._updates.keys() - self._kept:
            self._states.pop(search_id).close_driver()
        for search_id, update in self._updates.items():
            state = self._states[search_id]
            try:
                if state.driver is None and now >= state.retry_at:
                    state.driver = self._runtime.start_search_driver(search_id, self._wake)
                if state.driver and update != state.last_update:
                    state.driver.update(update)
                    state.last_update = update
            except OSError:
                state.retry_at = now + 1
            except Exception:
                _log.exception("The driver of search %s could not be started or updated.", search_id)
                state.count_driver_death(now)

    def close(self) -> None:
        while self._states:
            self._states.popitem()[1].close_driver()

    def _waiting_for_driver(self, searches: list[tables.Search]) -> set[str]:
        """The ids of the searches that must wait. Tenants take turns, and no search that has begun waits."""
        begun = {search.id for search in searches if search.made or search.id in self._states}
        running = [search for search in searches if search.wanted == "run" and search.spec.search.metric]
        held = Counter(search.tenant for search in running if search.id in begun)
        queue = []
        for search in running:
            if search.id not in begun:
                queue.append((held[search.tenant], search.number, search.id))
                held[search.tenant] += 1
        room = max(0, self._most_drivers - (len(running) - len(queue)))
        return {search_id for *_, search_id in sorted(queue)[room:]}

    def _advance(self, rows: ActiveRows, search: tables.Search, max_open: int) -> SearchUpdate | None:
        """Moves one search on. Returns the update for its driver, unless it needs no driver any more."""
        state, goal = self._states.setdefault(search.id, _SearchState()), search.spec.search
        state.fetch_decisions(search.id, rows.now)
        current = trials.load(rows.session, search, ~trials.ENDED)
        _update_trials(rows, search, current, state)
        open_trials = [trial for trial in current if not trial.row.ended]
        status.update_totals(rows, search, current)
        search.ending = search.ending or status.spent_budget(search, rows.now)
        if goal.metric and outcome.find_unread_setting(rows.session, search, current):
            search.ending = "a parameter that the search varies does not reach the script"
        fault = _handle_faulty_spec(rows, search, open_trials)
        if search.ending and search.wanted == "run":
            for trial in open_trials:
                trials.stop(rows, trial.job, search.ending)
                trials.ask_to(rows, trial.job, "run", search.ending)

        proceeds = search.wanted == "run" and not search.ending
        # While trials are still open, one of them may yet show that the spec is not at fault.
        while proceeds and not fault and len(open_trials) < max_open and search.made < goal.trial_count:
            if (settings := state.next_settings(rows, search)) is None:
                break
            open_trials.append(trials.make(rows, search, settings))
            current.append(open_trials[-1])

        status.update_state(rows, search, open_trials, fault, driver_fails=state.driver_deaths > 1)
        state.predictions = {
            job.id: None if row.predicted is None else goal.score(row.predicted) for row, job in current
        }
        state.unsaved = {trial.job.id for trial in open_trials if trial.loses_work_if_stopped(goal)}
        state.rungs = {}
        if not proceeds or search.state.final or goal.metric is None:  # A job array needs no driver.
            return None
        for row, job in open_trials:
            if rung := trials.next_rung(goal, state.decisions.passed.get(goal.setting_of(row.number), 0)):
                state.rungs[job.id] = rung
        if state.driver:
            reported = trials.with_their_repeats(rows.session, search, current)
        else:
            reported = trials.load(rows.session, search)
        return repeats.driver_update(goal, reported, max_open)


def _grid_settings(goal: Search, number: int) -> Settings:
    space = Space(goal)
    return space.settings(space.grid(MAX_TRIALS)[number - 1])


def _max_open_trials(
    rows: ActiveRows,
    search: tables.Search,
    situation: Snapshot,
    jobs: list[Job],
    running: list[tables.Search],
) -> int:
    spec = scheduler_inputs.with_default_gpus(search.spec, rows.cluster, rows.nodes.values())
    neighbours = [job for job in jobs if job.tenant == search.tenant]
    request = replace(scheduler_inputs.request(search.id, spec), user=search.owner or "")
    searches = Counter(one.owner or "" for one in running if one.tenant == search.tenant)
    return sharing.max_open_trials(search.spec.search, request, situation, neighbours, searches)


def _update_trials(
    rows: ActiveRows, search: tables.Search, current: list[Trial], state: _SearchState
) -> None:
    """Withdraws what rollbacks have undone, takes in new results, and stops those that the driver says to."""
    for trial in current:
        if rollbacks.withdraw_results(rows.session, search, trial):
            state.close_driver()  # Tune cannot forget a result, so a new driver judges those that remain.
        if rollbacks.withdraw_peak(rows.session, search, trial):
            search.ending = None  # Its target may no longer be reached.
    goal = search.spec.search
    for trial in current:
        trials.update(rows, search, trial)
        if result := state.decisions.stops.get(goal.setting_of(trial.row.number)):
            trials.stop(rows, trial.job, trials.verdict(goal, result, trial.job.unit))


def _handle_faulty_spec(rows: ActiveRows, search: tables.Search, open_trials: list[Trial]) -> str | None:
    """Returns what the ended trials show to be wrong with the spec. A missing metric stops the rest."""
    if search.spec.search.metric is None or search.peak is not None or not search.ended:
        return None
    ended = trials.load(rows.session, search, trials.ENDED)
    if fault := outcome.find_unreported_metric(search.spec.search, ended):
        for trial in open_trials:
            trials.stop(rows, trial.job, "the metric is never reported")
    return fault or outcome.find_common_failure(ended)


def _pass_wanted_on(rows: ActiveRows, search: tables.Search) -> None:
    """The open trials are asked only once, so that a user can then ask something else of one of them."""
    done = {"run": "resumed", "pause": "paused", "cancel": "cancelled"}[search.wanted]
    for job_id in trials.open_job_ids(rows.session, [search]) & rows.jobs.keys():
        trials.ask_to(rows, rows.jobs[job_id], search.wanted, f"the search was {done}")
    search.wanted_passed_on = True
