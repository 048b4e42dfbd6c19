"""A search's driver: the process that runs Tune's `Tuner`. It knows neither the database nor the API."""

import logging
import os
import secrets
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import ray
from ray import tune
from ray.tune.schedulers import FIFOScheduler, TrialScheduler
from ray.tune.search import Searcher

from shoal.service.ray_internals import HEAD_RESOURCE
from shoal.service.tuning.protocol import Decisions, Result, SearchUpdate, TrialRecord
from shoal.service.tuning.searchers import Referee, searcher_for
from shoal.service.tuning.stand_in import Board, StandIn

_TUNE_SETTINGS = {
    # Results and state are kept in the database, so Tune need not write them down as well.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": str(10**9),
    # Otherwise Tune starts its actors one after another.
    "TUNE_MAX_PENDING_TRIALS_PG": "100",
}


class Desk:
    """The driver's end of the pipe, and all that it has made of the briefings."""

    def __init__(self, server: Connection) -> None:
        self._server = server
        self.first: SearchUpdate = server.recv()
        self.latest = self.first
        self.searcher = searcher_for(self.first.search, self.first.trials)
        self.referee = Referee(self.first.search, self.first.trials)
        self.board = Board()
        self.board.post(self.first.trials)
        threading.Thread(target=self._listen, name="briefings", daemon=True).start()

    def advise(self, advice: Decisions) -> None:
        self._server.send(advice)

    def __reduce__(self) -> Any:
        """Tune pickles its searcher and scheduler into its scratch folder. Nothing reads them back."""
        return object, ()

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                self.latest = self._server.recv()
                self.board.post(self.latest.trials)
        os._exit(0)


class Proposing(Searcher):
    """Hands Tune the trials that an earlier driver left open, and then new ones as there is room."""

    def __init__(self, desk: Desk) -> None:
        super().__init__()
        self._desk = desk
        self._made = len(desk.first.trials)
        self._left_open = [trial for trial in desk.first.trials if not trial.over]
        self._open: dict[str, int] = {}

    def suggest(self, trial_id: str) -> dict[str, Any] | None:
        briefing = self._desk.latest
        while self._left_open:
            trial = self._left_open.pop(0)
            if trial.number not in self._desk.referee.stops:
                self._open[trial_id] = trial.number
                return {"number": trial.number, "judged": len(trial.results)}
            self._desk.searcher.learn(trial)
        if len(self._open) >= briefing.max_open_trials or self._made >= briefing.search.trial_count:
            return None
        self._open[trial_id] = self._made = self._made + 1
        self._desk.advise(Decisions(proposals={self._made: self._desk.searcher.propose(self._made)}))
        return {"number": self._made, "judged": 0}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        trial: TrialRecord | None = self._desk.board.trials.get(self._open.pop(trial_id))
        if trial and not error:
            self._desk.searcher.learn(trial)


class Stopping(FIFOScheduler):
    """Passes the referee's verdicts to Tune, which frees the actor, and to the server, which ends the job."""

    def __init__(self, desk: Desk) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._desk = desk
        desk.advise(Decisions(stops=desk.referee.stops, passed=desk.referee.passed))

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        number, reported = trial.config["number"], Result(*result["result"])
        if self._desk.referee.lets_pass(number, reported):
            self._desk.advise(Decisions(passed={number: reported.periods}))
            return TrialScheduler.CONTINUE
        self._desk.advise(Decisions(stops={number: reported}))
        return TrialScheduler.STOP


def drive(name: str, address: str, folder: str, server: Connection) -> None:
    """Runs until the server ends it. If an actor dies it returns, and the server starts another driver."""
    os.environ.update(_TUNE_SETTINGS)
    desk, key = Desk(server), secrets.token_bytes(32)
    ray.init(address, log_to_driver=False, logging_level=logging.WARNING)
    host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
    tune.Tuner(
        # Tune refuses a trial that asks for nothing. This is no CPU, GPU or memory: only a place on the head.
        tune.with_resources(StandIn, tune.PlacementGroupFactory([{HEAD_RESOURCE: 1e-4}])),
        param_space={"address": list(desk.board.serve(host, key)), "key": key.hex()},
        tune_config=tune.TuneConfig(
            search_alg=Proposing(desk),
            scheduler=Stopping(desk),
            num_samples=-1,
            reuse_actors=True,
            trial_dirname_creator=lambda _: "trial",
        ),
        run_config=tune.RunConfig(
            name=name,
            storage_path=folder,
            verbose=0,
            failure_config=tune.FailureConfig(fail_fast=True),
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),  # An actor has nothing to save.
        ),
    ).fit()


if __name__ == "__main__":
    drive(sys.argv[1], sys.argv[2], sys.argv[3], Connection(int(sys.argv[4])))
