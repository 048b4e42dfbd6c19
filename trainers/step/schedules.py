"""The schedules of the learning rate that a loop is given: torch's, timm's, or a function of the step."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from shoal.trainers.step.optimizers import Optimizers


class Schedules:
    """torch's schedulers keep a count, and are stepped. The others are only told which step it is."""

    def __init__(self, given: Sequence[Any], optimizers: Optimizers) -> None:
        self.given = list(given)
        self._optimizers = optimizers
        self._timms = [one for one in given if hasattr(one, "step_update")]
        self.stepped = [one for one in given if hasattr(one, "step") and not hasattr(one, "step_update")]
        self._functions: list[Callable[[int], float]] = [one for one in given if not hasattr(one, "step")]
        self._steps = 0
        self._highest_rate = max(float(group.get("lr") or 0) for group in optimizers.groups)

    def begin_step(self, epoch: int, step: int) -> None:
        for scheduler in self._timms:  # It heeds the one that its `t_in_epochs` names.
            scheduler.step(epoch)
            scheduler.step_update(step)
        for function in self._functions:
            self._set_rate(_checked(function(step), step))

    def move_to(self, steps: int) -> None:
        """Advances torch's schedulers. They never go back when samples are dealt again."""
        while self.stepped and self._steps < steps:
            for scheduler in self.stepped:
                scheduler.step()
            self._steps += 1

    def _set_rate(self, rate: float) -> None:
        """Groups keep the ratios of their first rates, under the name that timm uses for them."""
        for group in self._optimizers.groups:
            if "lr_scale" not in group:
                group["lr_scale"] = float(group["lr"]) / self._highest_rate if self._highest_rate else 1.0
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate * group["lr_scale"])
            else:
                group["lr"] = rate * group["lr_scale"]

    def state_dict(self) -> dict[str, Any]:
        first, *others = [scheduler.state_dict() for scheduler in self.stepped] or [None]
        return {"schedule": first, "other_schedules": others, "schedule_steps": self._steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        states = [state["schedule"], *state.get("other_schedules", [])]
        for scheduler, own in zip(self.stepped, states, strict=False):
            scheduler.load_state_dict(own)
        self._steps = state["schedule_steps"]


def _checked(rate: Any, step: int) -> float:
    if not hasattr(rate, "__float__") or not 0 <= float(rate) < math.inf:
        raise ValueError(
            f"lr_scheduler({step}) must return a learning rate of 0 or more, not {rate!r}. "
            "Without drop_last, epochs' short last batches can take a job past its number of steps"
        )
    return float(rate)
