"""The searches' part of the reconciler's turn: it acts on what drivers advise, and then briefs them."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from sqlalchemy import select

from shoal.schedulers import Snapshot
from shoal.service.active.rows import Live
from shoal.service.coordinator.control import Rung
from shoal.service.db import scheduler_inputs, tables
from shoal.service.db.job_state import UNFINISHED
from shoal.service.runtime.interface import ClusterUnreachable, Runtime
from shoal.service.searches import rollbacks, sharing, status, trials
from shoal.service.searches.trials import Trial
from shoal.service.tuning.protocol import Decisions, SearchDriver, SearchUpdate

_SEARCHES = select(tables.Search).where(tables.Search.state.in_(UNFINISHED)).with_for_update()
_LONGEST_BACKOFF_S = 60
_log = logging.getLogger(__name__)


@dataclass
class _Line:
    """A search's driver, if it has one, and how those before it fared."""

    driver: SearchDriver | None = None
    told: SearchUpdate | None = None
    deaths: int = 0
    retry_at: float = 0
    advice: Decisions = field(default_factory=Decisions)

    def listen(self, search_id: str, now: float) -> None:
        if self.driver and (advice := self.driver.decisions()):
            self.deaths = 0 if advice.proposals or advice.stops else self.deaths
            self.advice = advice
        elif self.driver:
            _log.warning("The driver of search %s has died, and is being replaced.", search_id)
            self.retry_at = now + min(2**self.deaths - 1, _LONGEST_BACKOFF_S)
            self.deaths += 1
            self.hang_up()

    def hang_up(self) -> None:
        if self.driver:
            self.driver.close()
        self.driver, self.told, self.advice = None, None, Decisions()


class Steering:
    """Call `advance` in a transaction, and `brief` once that is committed."""

    def __init__(self, runtime: Runtime, wake: Callable[[], None], most_drivers: int) -> None:
        self.rungs: dict[str, Rung] = {}
        """Where each open trial is to wait for its verdict, by job id."""
        self._most_drivers = most_drivers
        self._runtime = runtime
        self._wake = wake
        self._lines: dict[str, _Line] = {}
        self._briefings: dict[str, SearchUpdate] = {}

    def advance(self, live: Live, take_snapshot: Callable[[], Snapshot]) -> Snapshot:
        """Moves every search on. Returns the snapshot, with the weights of trials in it."""
        self._briefings, earlier_rungs, self.rungs = {}, self.rungs, {}
        searches = sorted(live.session.scalars(_SEARCHES), key=lambda search: search.number)
        situation = take_snapshot()
        if not searches:
            return situation
        searches = self._admit(searches)
        open_trials = {search.id: trials.load(live.session, search, ~trials.ENDED) for search in searches}
        trial_ids = {trial.job.id for found in open_trials.values() for trial in found}
        active = Counter(search.tenant for search in searches if search.wanted == "run")
        for search in searches:
            spec = scheduler_inputs.with_default_gpus(search.spec, live.cluster, live.nodes.values())
            others = [job for job in situation.jobs if job.tenant == spec.tenant and job.id not in trial_ids]
            request = scheduler_inputs.request(search.id, spec)
            width = sharing.width(search.spec.search, request, situation, others, active[spec.tenant] or 1)
            self._advance(live, search, open_trials[search.id], width)
        live.unsettled |= self.rungs != earlier_rungs
        promises = [_promise(search, open_trials[search.id]) for search in searches]
        return sharing.weigh(take_snapshot() if live.unsettled else situation, promises)

    def brief(self, now: float) -> None:
        """Starts, briefs and ends drivers."""
        for search_id in self._lines.keys() - self._briefings.keys():
            self._lines.pop(search_id).hang_up()
        for search_id, briefing in self._briefings.items():
            line = self._lines[search_id]
            if line.driver is None and now >= line.retry_at:
                try:
                    line.driver = self._runtime.start_search_driver(search_id, self._wake)
                except (ClusterUnreachable, OSError):
                    line.retry_at = now + 1
            if line.driver and briefing != line.told:
                line.driver.update(briefing)
                line.told = briefing

    def close(self) -> None:
        while self._lines:
            self._lines.popitem()[1].hang_up()

    def _admit(self, searches: list[tables.Search]) -> list[tables.Search]:
        """Leaves out those that must wait for a driver. Tenants take turns, and none that has begun waits."""
        begun = {search.id for search in searches if search.made or search.id in self._lines}
        running = [search for search in searches if search.wanted == "run"]
        held = Counter(search.tenant for search in running if search.id in begun)
        turns = []
        for search in running:
            if search.id not in begun:
                turns.append((held[search.tenant], search.number, search))
                held[search.tenant] += 1
        room = max(0, self._most_drivers - (len(running) - len(turns)))
        waiting = {search.id: search for *_, search in sorted(turns)[room:]}
        for search in waiting.values():
            search.reason = f"Waiting for another search to end: {self._most_drivers} may run at once."
        return [search for search in searches if search.id not in waiting]

    def _advance(self, live: Live, search: tables.Search, current: list[Trial], width: int) -> None:
        line, goal = self._lines.setdefault(search.id, _Line()), search.spec.search
        line.listen(search.id, live.now)
        for trial in current:
            if rollbacks.withdraw_results(live.session, search, trial):
                line.hang_up()  # Tune cannot forget a result, so a new driver judges those that remain.
            if rollbacks.withdraw_peak(live.session, search, trial):
                search.ending = None  # Its target may no longer be reached.
        for trial in current:
            trials.follow(live, search, trial)
            if result := line.advice.stops.get(trial.row.number):
                trials.stop(live, trial.job, trials.verdict(goal, result))
        going = [trial for trial in current if not trial.row.ended]
        status.keep_accounts(live, search, current)
        search.ending = search.ending or status.spent(search, live.now)

        fault = None
        if search.peak is None and search.ended:
            ended = trials.load(live.session, search, trials.ENDED)
            fault = status.unreported(search, ended)
            for trial in going if fault else ():
                trials.stop(live, trial.job, "the metric is never reported")
            fault = fault or status.failing_alike(ended)
        _pass_wishes_on(live, search, going)
        proceeds = search.wanted == "run" and not search.ending
        # While trials are still open, one of them may yet show that the search is sound.
        while proceeds and not fault and len(going) < width and search.made < goal.trial_count:
            if (settings := line.advice.proposals.get(search.made + 1)) is None:
                break
            going.append(trials.make(live, search, settings))
            current.append(going[-1])

        status.show(live, search, going, fault, troubled=line.deaths > 1)
        if proceeds and not search.state.final:
            for row, job in going:
                if rung := trials.next_rung(goal, line.advice.passed.get(row.number, 0)):
                    self.rungs[job.id] = rung
            told = current if line.driver else trials.load(live.session, search)
            self._briefings[search.id] = SearchUpdate(goal, width, [trial.record(goal) for trial in told])


def _pass_wishes_on(live: Live, search: tables.Search, going: list[Trial]) -> None:
    done = {"run": "resumed", "pause": "paused", "cancel": "cancelled"}[search.wanted]
    for _, job in going:
        # It is passed on once, so that a user can then ask something else of one trial.
        if not search.wish_passed_on:
            trials.want(live, job, search.wanted, f"the search was {done}")
        if search.ending and search.wanted == "run":
            trials.stop(live, job, search.ending)
            trials.want(live, job, "run", search.ending)
    search.wish_passed_on = True


def _promise(search: tables.Search, current: list[Trial]) -> sharing.Promise:
    score = search.spec.search.score
    return {job.id: None if row.predicted is None else score(row.predicted) for row, job in current}
