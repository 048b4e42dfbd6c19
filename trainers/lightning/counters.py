"""The plain numbers that hooks keep, such as `self.epochs_seen += 1`, which no checkpoint holds."""

from typing import Any

from shoal.trainers.lightning.package import pl


class Counters:
    """Those of the module, and of callbacks that save no state. A run that never stops needs none saved.

    Only numbers that training has changed are the job's, since the others may describe a worker.
    """

    def __init__(self, trainer: pl.Trainer) -> None:
        callbacks: list[pl.Callback] = trainer.callbacks  # type: ignore[attr-defined]
        self._owners = [trainer.lightning_module, *filter(_saves_nothing, callbacks)]
        self._first = [_numbers(owner) for owner in self._owners]

    def state_dict(self) -> list[dict[str, float]]:
        return [
            {name: value for name, value in _numbers(owner).items() if first.get(name) != value}
            for owner, first in zip(self._owners, self._first, strict=True)
        ]

    def load_state_dict(self, state: list[dict[str, float]]) -> None:
        for owner, first, changed in zip(self._owners, self._first, state, strict=True):
            vars(owner).update({name: first[name] for name in first.keys() & _numbers(owner)} | changed)


def _saves_nothing(callback: pl.Callback) -> bool:
    """A progress bar's numbers name what is on its own worker's screen."""
    is_bar = isinstance(callback, pl.callbacks.ProgressBar)
    return type(callback).state_dict is pl.Callback.state_dict and not is_bar


def _numbers(owner: Any) -> dict[str, float]:
    return {
        name: value
        for name, value in vars(owner).items()
        if type(value) in (bool, int, float) and not name.startswith("_") and name != "training"
    }
