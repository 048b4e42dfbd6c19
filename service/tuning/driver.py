"""A search's driver: a process in which Tune's controller runs the search, with Shoal's jobs as its trials.

`TuneController` is what a `Tuner` runs. A `Tuner` takes results only from a Ray actor for each running trial,
but a job's results come from the database. So the driver hands them to the controller itself. It starts no
process and does not connect to Ray.
"""

# mypy: disable-error-code="no-untyped-call"

import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from ray.tune.execution.tune_controller import TuneController
from ray.tune.experiment import Trial
from ray.tune.schedulers import TrialScheduler
from ray.tune.search import SearchAlgorithm

from shoal.search_spec import Settings
from shoal.service import ray_internals
from shoal.service.tuning.early_stopping import PERIODS, NotFiniteStopper, scheduler_for, tune_result
from shoal.service.tuning.protocol import Decisions, Result, SearchUpdate, TrialRecord
from shoal.service.tuning.searchers import searcher_for


class Experiment:
    """One search in Tune. Stored results take the same path as new ones, so they get the same verdicts."""

    def __init__(self, first: SearchUpdate) -> None:
        self._proposer = _Proposer(first)
        self._controller = TuneController(
            search_alg=self._proposer,
            scheduler=scheduler_for(first.search),
            stopper=NotFiniteStopper(first.search),
        )
        self._trials = {one.number: _running_trial(one.number, one.settings) for one in first.trials}
        for trial in self._trials.values():
            self._controller.add_trial(trial)

    def decide(self, update: SearchUpdate) -> Decisions:
        """Judges the update's new results, and proposes trials for the room that is left."""
        decisions = Decisions()
        for result, number in sorted((result, one.number) for one in update.trials for result in one.results):
            self._judge(number, result, decisions)
        for record in update.trials:
            if record.over:
                self._controller.stop_trial(self._trials[record.number])
        self._proposer.learn(update.trials)

        room = update.max_open_trials - len(self._controller.get_live_trials())
        for number in range(len(self._trials) + 1, update.search.setting_count + 1)[: max(room, 0)]:
            self._trials[number] = trial = self._proposer.next_trial()
            self._controller.add_trial(trial)
            decisions.proposals[number] = trial.config
        return decisions

    def _judge(self, number: int, result: Result, decisions: Decisions) -> None:
        trial = self._trials[number]
        # Each update repeats an open trial's earlier results.
        if trial.is_finished() or result.periods <= trial.last_result.get(PERIODS, 0):
            return
        if ray_internals.judge_result(self._controller, trial, tune_result(result)) == TrialScheduler.STOP:
            self._controller.stop_trial(trial)
            decisions.stops[number] = result
        else:
            decisions.passed[number] = result.periods


class _Proposer(SearchAlgorithm):
    """The controller's source of trials, which it tells when one has ended."""

    def __init__(self, first: SearchUpdate) -> None:
        self._searcher = searcher_for(first.search, [record.settings for record in first.trials])
        self._made = len(first.trials)
        self._ended: set[int] = set()

    def next_trial(self) -> Trial:
        self._made += 1
        return _running_trial(self._made, self._searcher.propose(self._made))

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        self._ended.add(int(trial_id))

    def learn(self, records: list[TrialRecord]) -> None:
        """Teaches the searcher the ended trials' ranking values, which need not be their last results."""
        for record in sorted(records, key=lambda record: (not record.over, record.number)):
            if record.number in self._ended:
                self._searcher.learn(record)
        self._ended.clear()


def _running_trial(number: int, settings: Settings) -> Trial:
    """A stub is a trial without a trainable. Tune starts no actor for a trial that is already running."""
    trial = Trial("job", trial_id=str(number), config=settings, stub=True)
    trial.set_status(Trial.RUNNING)
    return trial


def _serve(server: Connection) -> None:
    update = server.recv()
    experiment = Experiment(update)
    while True:
        server.send(experiment.decide(update))
        update = server.recv()


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        _serve(Connection(int(sys.argv[1])))
