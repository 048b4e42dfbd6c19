"""The plain numbers that hooks keep, such as `self.epochs_seen += 1`, which no checkpoint holds."""

from collections import Counter
from typing import Any

from shoal.trainers.lightning.package import pl


class Counters:
    """Those of the module, and of callbacks that save no state. A run that never stops needs none saved.

    Only numbers that training has changed are the job's, since the others may describe a worker.
    """

    def __init__(self, trainer: pl.Trainer) -> None:
        callbacks: list[pl.Callback] = trainer.callbacks  # type: ignore[attr-defined]
        # By name, since a job that continues this one may have other callbacks.
        self._owners: dict[str, object] = {"module": trainer.lightning_module}
        numbers: Counter[str] = Counter()
        for callback in filter(_saves_nothing, callbacks):
            numbers[kind := type(callback).__name__] += 1
            self._owners[f"{kind} {numbers[kind]}"] = callback
        self._first = {key: _numbers(owner) for key, owner in self._owners.items()}

    def state_dict(self) -> dict[str, dict[str, float]]:
        return {
            key: {
                name: value for name, value in _numbers(owner).items() if self._first[key].get(name) != value
            }
            for key, owner in self._owners.items()
        }

    def load_state_dict(self, state: dict[str, dict[str, float]]) -> None:
        for key, owner in self._owners.items():
            first, changed = self._first[key], state.get(key, {})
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
