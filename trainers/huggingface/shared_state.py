"""What a `Trainer` knows beyond its model, optimiser and schedule, for newcomers and Shoal's checkpoints."""

import os
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from transformers import Trainer
from transformers.trainer_callback import ExportableState

from shoal.trainers.huggingface.internals import load_loss_sums, loss_sums

_SHARED = (
    "epoch",
    "global_step",
    "num_input_tokens_seen",
    "total_flos",
    "log_history",
    "best_metric",
    "best_global_step",
)
"""The fields of `TrainerState` that training changes, apart from a path and those about the process."""


@dataclass
class SharedState:
    trainer: Trainer
    steps_before_epoch: int = 0
    put_off: list[str] = field(default_factory=list)
    """The flags of `TrainerControl` that wait for the workers' weights to be averaged."""

    def __post_init__(self) -> None:
        self._callbacks: dict[str, ExportableState] = {}
        numbers: Counter[str] = Counter()
        for callback in self.trainer.callback_handler.callbacks:
            if isinstance(callback, ExportableState):
                numbers[kind := type(callback).__name__] += 1
                self._callbacks[f"{kind} {numbers[kind]}"] = callback

    def state_dict(self) -> dict[str, Any]:
        trainer, best = self.trainer, self.trainer.state.best_model_checkpoint
        return {
            "state": {name: getattr(trainer.state, name) for name in _SHARED},
            # Each worker has another working folder.
            "best_checkpoint": best and os.path.relpath(best, trainer.args.output_dir),
            "losses": loss_sums(trainer),
            "flos": trainer.current_flos,
            "callbacks": {name: one.state().get("attributes", {}) for name, one in self._callbacks.items()},
            "steps_before_epoch": self.steps_before_epoch,
            "put_off": self.put_off,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer, best = self.trainer, state["best_checkpoint"]
        vars(trainer.state).update(state["state"])
        trainer.state.best_model_checkpoint = best and os.path.join(str(trainer.args.output_dir), best)
        load_loss_sums(trainer, state["losses"])
        trainer.current_flos = state["flos"]
        for name, callback in self._callbacks.items():
            for attribute, value in state["callbacks"].get(name, {}).items():
                setattr(callback, attribute, value)
        self.steps_before_epoch, self.put_off = state["steps_before_epoch"], state["put_off"]
