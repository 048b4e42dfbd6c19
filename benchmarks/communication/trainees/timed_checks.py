"""Times all that a worker does only to keep its result right: seeding, checking and comparing."""

import atexit
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shoal.trainers.engine import accumulation
from shoal.trainers.engine.leader_role import LeaderRole
from shoal.trainers.seeds import Seeds
from shoal.trainers.state.worker_state import WorkerState
from shoal.trainers.step.hand_set_rates import HandSetRates
from shoal.trainers.step.nonfinite import NonFiniteGuard
from shoal.trainers.step.stepper import Stepper
from shoal.trainers.sync import averaging
from shoal.trainers.sync.exchange import Exchanger

CHECKS: dict[object, list[str]] = {
    averaging: ["norm_of"],
    accumulation: ["refuse_scaled"],
    Exchanger: ["update_layout"],
    HandSetRates: ["before_step", "note_step"],
    LeaderRole: ["note_first_block", "await_files"],
    Seeds: ["use"],
    NonFiniteGuard: ["begin_step", "note_finite"],
    WorkerState: ["check", "digests"],
    Stepper: ["hide_gradients", "show_gradients", "read_back"],
}


def time_checks(result: Path) -> None:
    spent_s: list[float] = []

    def timed(check: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(check)
        def call(*arguments: Any, **keywords: Any) -> Any:
            began = time.perf_counter()
            try:
                return check(*arguments, **keywords)
            finally:
                spent_s.append(time.perf_counter() - began)

        return call

    for owner, names in CHECKS.items():
        for name in names:
            setattr(owner, name, timed(getattr(owner, name)))
    atexit.register(lambda: result.write_text(str(sum(spent_s))))
