"""A `Trainer` whose model is sharded over the workers of its block, or over torchrun's processes."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
from accelerate import DistributedType, PartialState  # type: ignore[import-untyped]
from torch import nn
from torch.distributed.fsdp import register_fsdp_forward_method
from transformers import Trainer, TrainingArguments

from shoal.trainers import arguments
from shoal.trainers.huggingface import refusals
from shoal.trainers.huggingface.internals import model_of, treat_as_sharded
from shoal.trainers.huggingface.wrapping import Wrapping, restore_class_names
from shoal.trainers.sharding.replica import WHOLE, Replica
from shoal.trainers.sharding.topology import dist


class Sharding:
    """Make it before the accelerator, which then believes that it runs on one device, as in any other job."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, args = trainer, trainer.args
        self._wrapping = Wrapping.asked_by(args)
        self.device = torch.device("cpu") if args.device.type == "cpu" else args.device
        self.workers, self.rank = 1, 0
        self.replica: Replica = WHOLE
        self._prepared: nn.Module | None = None
        if refusals.asks_for_sharding(trainer):
            self._join_world(args)

    @property
    def is_sharded(self) -> bool:
        """Whether the model is, or will be when it is prepared."""
        model = self._trainer.model
        return self.workers > 1 or (model is not None and arguments.is_sharded(model))

    def prepare(self) -> None:
        """Shards the model if that is still to do. The script may change it until it is first needed."""
        trainer, model = self._trainer, model_of(self._trainer)
        if model is self._prepared:
            return
        if self._wrapping and not arguments.is_sharded(model):
            refusals.check_before_sharding(trainer)
            self._wrapping.apply(model, self.device, self.workers)
        if arguments.is_sharded(model):
            with refusals.as_the_trainers():
                self.replica = arguments.replica_for(model, self.device)
            refusals.check_sharded(trainer, self.replica)
            restore_class_names(model)
            treat_as_sharded(trainer)
            if hasattr(model, "generate"):
                register_fsdp_forward_method(model, "generate")
        self._prepared = model

    def save_with(self, save: Callable[[], None]) -> bool:
        """Returns whether this is the leader's replica. All of those workers call `save`, and it writes."""
        if self.workers > 1:
            self.prepare()
        if self.replica.all_say(not self._trainer.is_world_process_zero()):
            return False
        self.replica.reshard()
        state = PartialState()
        before = state.process_index, state.local_process_index
        state.process_index = state.local_process_index = self.rank
        try:
            save()
        finally:
            state.process_index, state.local_process_index = before
        self.replica.all_say(True)  # The other workers may go on to read the files.
        return True

    def _join_world(self, args: TrainingArguments) -> None:
        if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            backend = dist.get_default_backend_for_device(self.device)
            dist.init_process_group(backend, timeout=timedelta(seconds=args.ddp_timeout))
        if dist.is_initialized():
            self.workers, self.rank = dist.get_world_size(), dist.get_rank()
        state = PartialState()
        state.distributed_type, state.num_processes = DistributedType.NO, 1
        state.process_index = state.local_process_index = 0


@contextmanager
def fsdp_hidden(args: TrainingArguments) -> Iterator[None]:
    """Keeps a `Trainer` that is being made from handing FSDP to accelerate."""
    asked = args.fsdp, args.fsdp_plugin_args
    args.fsdp = args.fsdp_plugin_args = None
    try:
        yield
    finally:
        args.fsdp, args.fsdp_plugin_args = asked
