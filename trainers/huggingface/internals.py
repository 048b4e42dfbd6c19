"""Every use of the private names of transformers' `Trainer`, which has no public way to replace its loop.

`tests/trainers/huggingface/test_internals.py` fails when one of them changes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import Trainer

LOOP_METHODS = ("_inner_training_loop", "_run_epoch")
_LOSS_SUMS = ("_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step")


@dataclass(frozen=True)
class StockLoop:
    """What the stock loop would have trained an epoch with."""

    model: nn.Module
    """The model as accelerate has wrapped it."""
    batches_in_epoch: int
    log_save_evaluate: Callable[..., None]
    """Does what the trainer's `control` asks for. It takes `grad_norm`, `epoch` and `learning_rate`."""


class OpenTrainer(Trainer):
    """Hands the epochs, the writing of a checkpoint and the loading of the best one to a subclass."""

    def run_epochs(self, loop: StockLoop) -> None:
        raise NotImplementedError

    def save_checkpoint_with(self, write: Callable[[], None]) -> None:
        raise NotImplementedError

    def load_best_model_with(self, read: Callable[[], None]) -> None:
        raise NotImplementedError

    def _init_training_state(self, *arguments: Any, **options: Any) -> tuple[int, int]:
        """The stock loop must come to an epoch even if its checkpoint is further on than the job is."""
        super()._init_training_state(*arguments, **options)
        return 0, 0

    def _run_epoch(self, **given: Any) -> None:  # type: ignore[override]
        passed_on = {name: given[name] for name in ("model", "trial", "ignore_keys_for_eval", "start_time")}
        log_save_evaluate = partial(self._maybe_log_save_evaluate, self._tr_loss, **passed_on)
        self.run_epochs(StockLoop(given["model"], given["steps_in_epoch"], log_save_evaluate))
        self.control.should_training_stop = True

    def _save_checkpoint(self, *arguments: Any, **options: Any) -> None:
        self.save_checkpoint_with(partial(super()._save_checkpoint, *arguments, **options))

    def _load_best_model(self) -> None:
        self.load_best_model_with(super()._load_best_model)


def model_of(trainer: Trainer) -> nn.Module:
    assert trainer.model is not None
    return trainer.model


def use_one_gpu(trainer: Trainer) -> None:
    trainer.args._n_gpu = 1


def clip_gradients(trainer: Trainer, model: nn.Module) -> Any:
    """Returns their norm before clipping."""
    norm = trainer._clip_grad_norm(model) if trainer.args.max_grad_norm > 0 else None  # type: ignore[no-untyped-call]
    return trainer._get_grad_norm(model, grad_norm=norm)  # type: ignore[no-untyped-call]


def learning_rate(trainer: Trainer) -> float:
    return trainer._get_learning_rate()


def prepared(trainer: Trainer, inputs: Any) -> Any:
    return trainer._prepare_inputs(inputs)


def tokens_in(trainer: Trainer, inputs: Any) -> int:
    """What the batch would add to `state.num_input_tokens_seen`."""
    state, before = trainer.state, trainer.state.num_input_tokens_seen
    trainer._track_num_input_tokens(inputs)  # type: ignore[no-untyped-call]
    tokens, state.num_input_tokens_seen = state.num_input_tokens_seen - before, before
    return tokens


def add_step_loss(trainer: Trainer, loss: Tensor) -> None:
    """Adds to the loss that is logged next. One that is not finite counts as the mean of those before it."""
    if trainer.args.logging_nan_inf_filter:
        earlier = max(1, trainer.state.global_step - trainer._globalstep_last_logged)
        loss = loss.where(loss.isfinite(), trainer._tr_loss / earlier)
    trainer._tr_loss += loss


def loss_sums(trainer: Trainer) -> dict[str, float]:
    sums = {name: getattr(trainer, name) for name in _LOSS_SUMS if hasattr(trainer, name)}
    return sums | {"unlogged": trainer._tr_loss.item()}


def load_loss_sums(trainer: Trainer, sums: dict[str, float]) -> None:
    vars(trainer).update({name: sums[name] for name in _LOSS_SUMS if name in sums})
    trainer._tr_loss.fill_(sums["unlogged"])
