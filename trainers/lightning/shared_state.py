"""Lightning's own state as part of the job's: counts, callbacks, the data module, and what hooks save."""

import os
from typing import Any

from shoal.protocol.worker_settings import read_worker_settings
from shoal.trainers.engine.session import Session
from shoal.trainers.lightning import internals
from shoal.trainers.lightning.counters import Counters
from shoal.trainers.lightning.files import file_loggers
from shoal.trainers.lightning.package import pl
from shoal.trainers.state.encoding import encode
from shoal.trainers.step.model_state import memory_of

_WORK = "<working folder>"
_HELD_ELSEWHERE = {"optimizer_states", "lr_schedulers"}
_FROM_THE_SCRIPT = {
    f"{owner}{key}"
    for owner in ("", "datamodule_")
    for key in ("hyper_parameters", "hparams_name", "hparams_type")
}


class SharedState:
    """It is a Lightning checkpoint, so a new worker has whatever a resume from `ckpt_path` would give it."""

    def __init__(self, trainer: pl.Trainer, parts: internals.LoopParts, session: Session) -> None:
        self._trainer, self._parts, self._session = trainer, parts, session
        settings = read_worker_settings()
        self._work = os.path.realpath(settings.work_dir or settings.output_dir.parent if settings else ".")
        self._counters = Counters(trainer)

    def state_dict(self) -> dict[str, Any]:
        trainer, whole = self._trainer, self._parts.checkpoint()
        own = {key: value for key, value in whole.items() if key not in _HELD_ELSEWHERE | _FROM_THE_SCRIPT}
        # A hook may put other weights in the model's place, such as their average.
        models = {name: _identity(one) for name, one in trainer.lightning_module.state_dict().items()}
        weights = own.get("state_dict", {})
        own["state_dict"] = {name: one for name, one in weights.items() if _identity(one) != models.get(name)}
        own["loops"] = {"fit_loop": trainer.fit_loop.state_dict()}
        callbacks = _moved(own.pop("callbacks", {}), self._work, _WORK)
        return {
            "checkpoint": {key: value for key, value in own.items() if self._can_hold(key, value)},
            "callbacks": callbacks,
            "counters": self._counters.state_dict(),
            "metrics": self._parts.known_metrics(),
            "should_stop": trainer.should_stop,
            "log_versions": [logger.version for logger in file_loggers(trainer)],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer, callbacks = self._trainer, _moved(state["callbacks"], _WORK, self._work)
        for callback in trainer.checkpoint_callbacks:
            # After a pause Lightning would pick a new folder, and forget the best checkpoints in the old one.
            if isinstance(callback, pl.callbacks.ModelCheckpoint) and callback.state_key in callbacks:
                callback.dirpath = callbacks[callback.state_key]["dirpath"]
        for logger, version in zip(file_loggers(trainer), state["log_versions"], strict=False):
            if logger.version != version:
                internals.close_logger(logger, version)
        checkpoint = self._parts.checkpoint() | state["checkpoint"] | {"callbacks": callbacks}
        checkpoint["state_dict"] = trainer.lightning_module.state_dict() | checkpoint["state_dict"]
        self._counters.load_state_dict(state["counters"])
        self._parts.load_checkpoint(checkpoint)
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, pl.callbacks.Timer):  # It adds the loaded time to that since its start.
                callback.on_train_start(trainer, trainer.lightning_module)
        self._parts.note_metrics(state["metrics"])
        trainer.should_stop = state["should_stop"]

    def without_stop(self, state: dict[str, Any]) -> dict[str, Any]:
        """For a job that continues one which a callback has stopped."""
        return state | {"should_stop": False}

    def _can_hold(self, key: str, value: Any) -> bool:
        """Hooks often save an object that never changes, such as a tokenizer."""
        try:
            encode(value, f"checkpoint[{key!r}]")
        except TypeError as error:
            self._session.warn(f"A new worker keeps its own checkpoint[{key!r}], and not the job's. {error}.")
            return False
        return True


def _identity(value: Any) -> object:
    return memory_of(value) if hasattr(value, "data_ptr") else object()


def _moved(value: Any, old: str, new: str) -> Any:
    """Callbacks hold absolute paths, and each worker has a working folder of its own."""
    if isinstance(value, str) and (value == old or value.startswith(old + os.sep)):
        return new + value.removeprefix(old)
    if type(value) is dict:
        return {_moved(key, old, new): _moved(item, old, new) for key, item in value.items()}
    if type(value) is list:
        return [_moved(item, old, new) for item in value]
    return value
