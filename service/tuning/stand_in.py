"""Tune's side of a trial: an actor that trains nothing, and reports what the trial's job has reported."""

import threading
from collections.abc import Iterable
from multiprocessing.managers import BaseManager
from typing import Any

from ray import tune

from shoal.service.tuning.protocol import Result, TrialRecord


class Board:
    """The latest record of each trial. It lives in the driver, which serves it to the actors."""

    def __init__(self) -> None:
        self.trials: dict[int, TrialRecord] = {}
        self._changed = threading.Condition()

    def post(self, trials: Iterable[TrialRecord]) -> None:
        with self._changed:
            self.trials |= {trial.number: trial for trial in trials}
            self._changed.notify_all()

    def result(self, number: int, index: int) -> Result | None:
        """Waits for it. None if the trial is over without."""
        with self._changed:
            while True:
                if trial := self.trials.get(number):
                    if index < len(trial.results):
                        return trial.results[index]
                    if trial.over:
                        return None
                self._changed.wait()

    def serve(self, host: str, key: bytes) -> Any:
        """Returns the address at which holders of the key can call `result`."""
        _Boards.register("board", lambda: self, exposed=["result"])
        server = _Boards((host, 0), key).get_server()
        threading.Thread(target=server.serve_forever, name="board", daemon=True).start()
        return server.address


class _Boards(BaseManager):
    pass


class StandIn(tune.Trainable):
    """An actor takes seconds to start, so it stands for one trial after another."""

    def setup(self, config: dict[str, Any]) -> None:
        _Boards.register("board")
        boards: Any = _Boards(tuple(config["address"]), bytes.fromhex(config["key"]))
        boards.connect()
        self._board = boards.board()

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True

    def step(self) -> dict[str, Any]:
        result = self._board.result(self.config["number"], self.config["judged"] + self.iteration)
        return {"result": result and tuple(result), "done": result is None}
