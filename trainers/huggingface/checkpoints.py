"""The `Trainer`'s own checkpoints, which the leader alone writes."""

import os
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from transformers import Trainer
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from shoal.trainers.engine.session import Session
from shoal.trainers.huggingface.internals import model_of
from shoal.trainers.huggingface.sharding import Sharding
from shoal.trainers.sharding.tensors import local


class Checkpoints:
    """For `load_best_model_at_end` every worker keeps its part of the best weights, in the job's state.

    Their folder may be lost with a leader, or have been rotated away by the time that the job goes back to
    an earlier state. And workers that do not lead never have it.
    """

    def __init__(self, trainer: Trainer, session: Session, sharding: Sharding) -> None:
        self._trainer, self._session, self._sharding = trainer, session, sharding
        self._best: dict[str, Tensor] = {}
        self._written: set[str] = set()

    def save(self, write: Callable[[], None]) -> None:
        trainer, state = self._trainer, self._trainer.state
        folder = os.path.join(str(trainer.args.output_dir), f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = folder
            if trainer.args.load_best_model_at_end:
                self._best = {
                    name: one.detach().to("cpu", copy=True) for name, one in self._changing().items()
                }
        if self._sharding.save_with(write):
            self._written.add(folder)
        else:
            trainer.store_flos()
        if trainer.is_world_process_zero():
            self._session.secure_files()

    def load_best(self, read: Callable[[], None]) -> None:
        trainer, folder = self._trainer, str(self._trainer.state.best_model_checkpoint)
        changing = self._changing()
        if self._best and changing.keys() <= self._best.keys():
            with torch.no_grad():
                for name, tensor in model_of(trainer).state_dict(keep_vars=True).items():
                    if name in self._best:
                        local(tensor).copy_(local(self._best[name]))
            if folder not in self._written:
                trainer.save_model(folder, True)
        elif self._sharding.is_sharded:
            raise RuntimeError(
                "load_best_model_at_end cannot load a sharded model whose optimiser has gained parameters "
                f"since its best step. Load {folder} with from_pretrained"
            )
        elif os.path.isdir(folder):  # It is from before `resume_from_checkpoint`, or more is trained by now.
            read()
        elif trainer.is_world_process_zero():
            raise FileNotFoundError(f"load_best_model_at_end needs {folder}, which this worker does not have")

    def forget_lost_best(self) -> None:
        """Without `load_best_model_at_end` there are no weights to write its folder from again."""
        best = self._trainer.state.best_model_checkpoint
        if best and not (self._trainer.args.load_best_model_at_end or os.path.isdir(best)):
            self._session.warn(f"The best checkpoint, {best}, was lost with an earlier leader.")
            self._trainer.state.best_model_checkpoint = None

    def date_by_step(self) -> None:
        """`save_total_limit` goes by the folders' times, which fetching them from storage has mixed up."""
        found = Path(str(self._trainer.args.output_dir)).glob(f"{PREFIX_CHECKPOINT_DIR}-*")
        folders = {int(end): one for one in found if (end := one.name.rpartition("-")[2]).isdecimal()}
        for age, step in enumerate(sorted(folders, reverse=True), 1):
            os.utime(folders[step], (made_at := time.time() - 2 * age, made_at))

    def state_dict(self) -> dict[str, Tensor]:
        return self._best

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._best = {name: one.cpu() for name, one in state.items()}

    def _changing(self) -> dict[str, Tensor]:
        """The model's trained parameters and its buffers, with each tied one under its first name."""
        self._sharding.replica.reshard()
        model, optimizer = model_of(self._trainer), self._trainer.optimizer
        assert optimizer is not None
        trained = {id(one) for group in optimizer.param_groups for one in group["params"]}
        tensors = {name: one for name, one in model.named_parameters() if id(one) in trained}
        saved = model.state_dict(keep_vars=True)
        return {name: one for name, one in (tensors | dict(model.named_buffers())).items() if name in saved}
