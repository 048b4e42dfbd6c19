"""A `Trainer`'s data loader and length of training, in the session's terms."""

import math
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from itertools import islice
from typing import Any

from torch.optim import Optimizer
from torch.utils.data import DataLoader
from transformers import Trainer

from shoal.protocol.progress import BatchOrder, Budget, Progress
from shoal.trainers import arguments
from shoal.trainers.data.script_loader import script_loader
from shoal.trainers.huggingface.internals import model_of
from shoal.trainers.huggingface.refusals import not_resizable
from shoal.trainers.seeds import preserving_random_state, seed_all
from shoal.trainers.sharding.replica import Replica


class Samples:
    loading_seed: Callable[[int], int]
    """The session's, which is made after this."""

    def __init__(self, trainer: Trainer, prepared: Any) -> None:
        self._trainer = trainer
        self._stock = loader = getattr(prepared, "base_dataloader", prepared)
        if not isinstance(loader, DataLoader):
            raise not_resizable(f"get_train_dataloader() gives a {type(loader).__name__}, not a DataLoader")
        self.loader = script_loader(loader, accumulation=trainer.args.gradient_accumulation_steps)
        self._source = self.loader.source
        self.vary = isinstance(self._source.order, BatchOrder)
        """Whether a batch sampler decides each batch's size."""
        self.is_stream = self.loader.place is None

    def budget(self, optimizer: Optimizer, replica: Replica) -> Budget:
        args, steps = self._trainer.args, self._trainer.state.max_steps
        if self._source.order:
            length = {"steps": steps}
        elif args.max_steps < 0 and args.num_train_epochs % 1 == 0:
            length = {"epochs": int(args.num_train_epochs)}
        else:
            length = {"samples": self.progress_at(steps).samples}
        return arguments.budget(model_of(self._trainer), self._source, [optimizer], None, replica, **length)

    def progress_at(self, steps: int) -> Progress:
        """Where the job stands after so many steps. That is known only if the batches are even."""
        size, batch_size = self._source.size, self._source.batch_size
        epoch, within = divmod(steps, math.ceil(size / batch_size))
        before, start = epoch * size, within * batch_size
        return Progress(epoch, before + start, size, [(start, size)], steps, (before, steps - within))

    def start_at(self, steps: int, budget: Budget) -> Progress:
        """For a checkpoint of the Trainer's own."""
        progress = self.progress_at(steps)
        if (left := budget.samples - progress.samples) <= 0:
            return replace(progress, epoch=max(progress.epoch, budget.epochs), pending=[])
        ((start, end),) = progress.pending
        return replace(progress, pending=[(start, min(end, start + left))])

    def set_epoch(self, epoch: int) -> None:
        """A stream's reader does this for each pass."""
        if not self.is_stream and (set_epoch := getattr(self._stock.dataset, "set_epoch", None)):
            set_epoch(epoch)

    def example(self) -> Any:
        """A small batch that is the same on every worker."""
        dataset, count = self._stock.dataset, min(2, self.loader.micro_batch or 2)
        with preserving_random_state():
            seed_all(0)
            if self.is_stream:
                return self.loader.collate(list(islice(copy(dataset), count)))
            assert self._source.sampler is not None
            first = self._source.sampler.typical
            return self.loader.collate(self._source.read((first[0] if self.vary else first)[:count]))

    def batches_in_step(self, position: int) -> int:
        """How many per-device batches the stock Trainer would accumulate along with this sample."""
        if self.loader.place is None or self.loader.micro_batch is None:
            return self._trainer.args.gradient_accumulation_steps
        return math.ceil(self.loader.place(position).step_size / self.loader.micro_batch)

    def share_of_batch(self, positions: list[int]) -> float:
        """The part of a per-device batch that these samples make up."""
        place = self.loader.place
        return len(positions) / (place(positions[0]).batch_size if place else self.loader.micro_batch or 1)

    def step_size(self, position: int) -> int:
        return self.loader.place(position).step_size if self.loader.place else self._source.batch_size

    def step_start(self, position: int) -> int:
        return position - position % self._source.size % self._source.batch_size

    def batches_from(self, start: int) -> list[Any]:
        """All the per-device batches of the step that starts there, whichever workers train on them."""
        end, size = start + self.step_size(start), self.loader.micro_batch or 1
        batches = []
        with preserving_random_state():
            for first in range(start, end, size):
                places = self._source.locate(0, range(first, min(first + size, end)))
                seed_all(self.loading_seed(first))  # A collator may mask at random.
                batches.append(self.loader.collate(self._source.read(places)))
        return batches
