"""Callbacks expect the main process to be so from the start. A worker may become the leader at any step."""

from copy import copy

from transformers import ProgressCallback, Trainer, TrainerCallback


class LeaderCallbacks:
    """Make it while the callbacks have yet to begin."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._withheld: list[TrainerCallback] = []
        state = trainer.state
        state.is_world_process_zero = state.is_local_process_zero = trainer.is_world_process_zero()
        if not state.is_world_process_zero:
            self._withheld = list(filter(_is_reporter, trainer.callback_handler.callbacks))
            for callback in self._withheld:
                trainer.remove_callback(callback)

    def take_over(self) -> None:
        """Begins the callbacks that set something up only on the main process, as resuming would."""
        trainer, state = self._trainer, self._trainer.state
        state.is_world_process_zero = state.is_local_process_zero = True
        handler = copy(trainer.callback_handler)
        handler.callbacks = self._withheld + list(filter(_begins_on_leader, handler.callbacks))
        trainer.callback_handler.callbacks += self._withheld
        trainer.control = handler.call_event("on_train_begin", trainer.args, state, trainer.control)  # type: ignore[no-untyped-call]


def _is_reporter(callback: TrainerCallback) -> bool:
    """Those of `report_to` cannot all begin twice, so they wait until this worker leads."""
    return isinstance(callback, ProgressCallback) or any(
        kind.__module__.startswith("transformers.integrations") for kind in type(callback).__mro__
    )


def _begins_on_leader(callback: TrainerCallback) -> bool:
    """Any other callback would lose what it has gathered if it began again."""
    code = getattr(callback.on_train_begin, "__code__", None)
    return code is not None and any(name.endswith("_process_zero") for name in code.co_names)
