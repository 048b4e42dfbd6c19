"""Every use of the private names of transformers, whose `Trainer` has no public way to replace its loop.

`tests/trainers/huggingface/test_internals.py` fails when one of them changes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel, Trainer
from transformers.trainer_utils import _is_peft_model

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
    """Hands the epochs, the placing of the model, saving and the loading of the best model to a subclass."""

    def prepare_model(self) -> None:
        """Called before the optimiser is made."""
        raise NotImplementedError

    def move_model_with(self, move: Callable[[], None]) -> None:
        raise NotImplementedError

    def save_model_with(self, folder: str, save: Callable[[dict[str, Tensor] | None], None]) -> None:
        """`save` takes a state dict in the place of the model's."""
        raise NotImplementedError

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

    def _move_model_to_device(self, *arguments: Any, **options: Any) -> None:
        self.move_model_with(partial(super()._move_model_to_device, *arguments, **options))

    def _prepare_for_training(self, *arguments: Any, **options: Any) -> Any:
        self.prepare_model()
        return super()._prepare_for_training(*arguments, **options)  # type: ignore[no-untyped-call]

    def _run_epoch(self, **given: Any) -> None:  # type: ignore[override]
        passed_on = {name: given[name] for name in ("model", "trial", "ignore_keys_for_eval", "start_time")}
        log_save_evaluate = partial(self._maybe_log_save_evaluate, self._tr_loss, **passed_on)
        self.run_epochs(StockLoop(given["model"], given["steps_in_epoch"], log_save_evaluate))
        self.control.should_training_stop = True

    def _save_checkpoint(self, *arguments: Any, **options: Any) -> None:
        self.save_checkpoint_with(partial(super()._save_checkpoint, *arguments, **options))

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Tensor] | None = None) -> None:
        if state_dict is None:
            self.save_model_with(output_dir or str(self.args.output_dir), partial(super()._save, output_dir))
        else:
            super()._save(output_dir, state_dict)

    def _load_best_model(self) -> None:
        self.load_best_model_with(super()._load_best_model)


def model_of(trainer: Trainer) -> nn.Module:
    assert trainer.model is not None
    return trainer.model


def use_one_gpu(trainer: Trainer) -> None:
    trainer.args._n_gpu = 1


def treat_as_sharded(trainer: Trainer) -> None:
    model: Any = model_of(trainer)
    trainer.is_distributed_loading_by_transformers = False  # Or the Trainer would average some gradients.
    for module in model.modules():
        if isinstance(module, GenerationMixin):  # Workers then go on generating until all have finished.
            module._is_fsdp_managed_module = True  # type: ignore[attr-defined]


def no_split_classes(model: nn.Module) -> set[str]:
    return {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}


def names_not_saved(model: PreTrainedModel) -> set[str]:
    return set(model._keys_to_ignore_on_save or ())


def has_adapters(model: nn.Module) -> bool:
    """Whether its `save_pretrained` writes only PEFT's adapters."""
    return _is_peft_model(model) or getattr(model, "_hf_peft_config_loaded", False)  # type: ignore[no-untyped-call]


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
