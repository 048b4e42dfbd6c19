"""Turns what Lightning hands its loggers into the job's curves."""

from collections.abc import Iterable, Mapping
from itertools import count

from torch import Tensor

from shoal import reporting


class Curves:
    """All that precedes or follows training has one position, where values of one name would be averaged.

    So another `trainer.test` or `trainer.validate`, often of other weights or data, gets names of its own.
    """

    def __init__(self) -> None:
        self._taken: set[str] | None = set()

    def start_training(self) -> None:
        self._taken = None

    def end_training(self, names: Iterable[str]) -> None:
        self._taken = set(names)

    def report(self, metrics: Mapping[str, Tensor]) -> None:
        values = {name: value for name, value in metrics.items() if name not in ("step", "total_steps")}
        # The step matters only before there is a session. No stop rule or search judges step 0.
        reporting.report(step=0, **{self._free_name(name): value for name, value in values.items()})

    def _free_name(self, name: str) -> str:
        if self._taken is None:
            return name
        if name in self._taken:
            name = next(one for number in count(2) if (one := f"{name}_{number}") not in self._taken)
        self._taken.add(name)
        return name
