"""What differs about optimisers and schedules at a site of a federated job."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from typing import Any

from torch.optim import Adagrad, Optimizer


class FreshOptimizers:
    """Call it after each round.

    Momentum would be stale at a site that sat rounds out, and another site's in a block that has joined.
    """

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._first: list[tuple[Optimizer, dict[Any, Any]]] = []
        for optimizer in (one for one in optimizers if hasattr(one, "state")):
            # Adagrad fills its state when it is made. Another's may hold weights, which must not come back.
            if any(optimizer.state.values()) and not isinstance(optimizer, Adagrad):
                raise ValueError(
                    "In a federated job the optimiser starts afresh in each round, and this "
                    f"{type(optimizer).__name__} already has state. Give the Loop one that has none"
                )
            self._first.append((optimizer, _copied(optimizer.state)))

    def __call__(self) -> None:
        for optimizer, first in self._first:
            optimizer.state.clear()
            optimizer.state.update(_copied(first))


def _copied(state: dict[Any, Any]) -> dict[Any, Any]:
    return {parameter: deepcopy(own) for parameter, own in state.items()}


def schedule_warnings(schedules: Sequence[Any], rounds: int) -> Iterator[str]:
    """A schedule that was sized in batches would hardly leave its first rate."""
    for schedule in schedules:
        length = getattr(schedule, "total_steps", None) or getattr(schedule, "T_max", 0)
        if length > 2 * rounds:
            yield (
                f"In a federated job lr_scheduler moves once a round. This {type(schedule).__name__} "
                f"is made for more than twice the job's {rounds:,} rounds: give it that many steps."
            )
