"""Turns a `Trainer`'s limits and intervals, which count batches, into the job's steps and budget."""

import math
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader, RandomSampler

from shoal.protocol.progress import Budget, Progress
from shoal.trainers import arguments
from shoal.trainers.data.loader_passes import draw_base_seed
from shoal.trainers.data.script_loader import script_loader
from shoal.trainers.lightning import internals, refusals
from shoal.trainers.lightning.loader import TrainingLoader
from shoal.trainers.lightning.package import pl
from shoal.trainers.seeds import preserving_random_state

_ENDLESS_EPOCHS = 100_000
"""A job needs a budget, even if its script leaves the end to a callback."""


class Plan:
    """A batch is what Lightning would count as one under DDP: a loader's batch for each first worker."""

    def __init__(self, trainer: pl.Trainer, parts: internals.LoopParts, *, whole_batches: bool) -> None:
        self._trainer, self._parts = trainer, parts
        self._accumulation = trainer.accumulate_grad_batches
        parts.load_data()
        if not isinstance(given := trainer.train_dataloader, TrainingLoader):
            refusals.refuse("it trains on several DataLoaders. Join their data sets into one")
        if not (batches := trainer.num_training_batches):
            raise ValueError(f"The training data does not fill one batch for each of {given.workers} workers")
        with preserving_random_state():  # As in Lightning's sanity check, which asks for them first.
            self._validation_loaders = parts.load_validation_data()
        try:
            self._limited = batches < len(given)
        except TypeError:  # It has no length.
            self._limited = math.isfinite(batches)
        self._batches = batches
        self.loader = given.loader
        self.data = script_loader(
            given.loader,
            workers=given.workers,
            accumulation=self._accumulation,
            most_batches=int(batches) * given.workers if self._limited else None,
            after_pass=self._draw_as_validation_does,
        )
        if whole_batches and self.data.micro_batch is None:
            refusals.refuse("whole_batches needs batches of one size, and it has a batch sampler")
        self._grain = self.data.micro_batch or 1 if whole_batches else 1
        self.splits_batches = not whole_batches and self.data.micro_batch != 1
        self.batches: float = math.inf if self.data.source.order else batches
        """In an epoch. The end of a stream, or of a batch sampler, is known only once it has come."""

    # Steps.

    def batches_of(self, step: int) -> range:
        """The indices of the batches that make up this step of an epoch."""
        start = step * self._accumulation
        # A stream or a batch sampler may go on beyond its length. Other data is only ever dealt again.
        most = self._batches if start < self._batches else self.batches
        return range(int(min(start, most - 1)), int(min(start + self._accumulation, most)))

    def loss_factor(self, position: int) -> float:
        """The session takes the mean over a step's samples.

        Lightning adds up its batches' means and divides by the accumulation, even in a short last step.
        """
        if self.data.place is None:
            return 1
        place = self.data.place(position)
        return place.step_size / (place.batch_size * self._accumulation)

    def is_validation_due(self, epoch: int, step: int, batches_before_epoch: int) -> bool:
        """Whether Lightning would validate the weights that this step of the epoch leaves."""
        trainer = self._trainer
        if not (self.validates_in(epoch) and (period := self._validation_period())):
            return False
        # In the middle of the next step's accumulation, the weights are still these.
        before = min((step + 1) * self._accumulation, self._batches) - 1 if step else 0
        until = min((step + 2) * self._accumulation, self._batches) - 1
        if (step + 1) * self._accumulation >= self._batches:
            until = self._batches
        offset = batches_before_epoch if trainer.check_val_every_n_epoch is None else 0
        return (offset + before) // period < (offset + until) // period

    def validates_in(self, epoch: int) -> bool:
        return self._trainer.enable_validation and not (epoch + 1) % (
            self._trainer.check_val_every_n_epoch or 1
        )

    @property
    def validates_at_end(self) -> bool:
        """Whether validation waits for the epoch's end, however many batches that takes."""
        return not self._validation_period()

    def _validation_period(self) -> int | None:
        interval = self._trainer.val_check_interval
        whole_epoch = isinstance(interval, float) and interval == 1
        return None if whole_epoch else int(self._trainer.val_check_batch or 0)

    def _draw_as_validation_does(self, epoch: int) -> None:
        """Lightning's next epoch is shuffled by the generator that each validation has drawn from."""
        runs = int(self.validates_in(epoch))
        if not self.validates_at_end and math.isfinite(self._batches):
            steps, before = math.ceil(self._batches / self._accumulation), epoch * int(self._batches)
            runs = sum(self.is_validation_due(epoch, step, before) for step in range(steps))
        for loader in self._validation_loaders * runs:
            if isinstance(loader, DataLoader):
                draw_base_seed(loader, again=bool(epoch or self._trainer.num_sanity_val_steps))
                if isinstance(loader.sampler, RandomSampler):
                    next(iter(loader.sampler))

    # The budget.

    def resume(self) -> Progress | None:
        """Where the `ckpt_path` that Lightning has loaded stands. For a stream it cannot tell."""
        parts, source, steps = self._parts, self.data.source, self._trainer.global_step
        if not steps or source.order:
            return None
        epoch, done = parts.epochs_done, parts.steps_in_epoch if parts.is_in_epoch else 0
        if done * source.batch_size >= source.size or (done and self._trainer.is_last_batch):
            epoch, done = epoch + 1, 0
        parts.resume_at(epoch, done, done * self._accumulation)
        before, within = epoch * source.size, done * source.batch_size
        end = min(source.size, self._total_samples(epoch, steps - done) - before)
        if end <= within:  # Nothing is left to train.
            return Progress(self.budget(None).epochs, before + within, source.size, [], steps)
        return Progress(epoch, before + within, source.size, [(within, end)], steps, (before, steps - done))

    def budget(self, start: Progress | None) -> Budget:
        trainer, source = self._trainer, self.data.source
        length: dict[str, Any] = {"epochs": self._most_epochs}
        steps_per_epoch = None
        if source.order is None:
            total = self._total_samples(start.epoch, start.epoch_start[1]) if start and start.pending else 0
            if (total := total or self._total_samples(0, 0)) < self._most_epochs * source.size:
                length = {"samples": total}
        else:
            if trainer.max_steps != -1:
                length = {"steps": trainer.max_steps}
            if self.data.place is None and self._limited:
                steps_per_epoch = math.ceil(self._batches / self._accumulation)
        budget = arguments.budget(
            trainer.lightning_module, source, trainer.optimizers, steps_per_epoch, **length
        )
        periods = {internals.checkpoint_period(one) for one in trainer.checkpoint_callbacks}
        if trainer.enable_validation and (period := self._validation_period()):
            periods.add(max(1, period // self._accumulation))
        return replace(
            budget, grain=self._grain, average_every=tuple(sorted(periods - {0})), keeps_up_when_idle=True
        )

    @property
    def _most_epochs(self) -> int:
        epochs = self._trainer.max_epochs
        return _ENDLESS_EPOCHS if epochs is None or epochs == -1 else epochs

    def _total_samples(self, epoch: int, steps_before: int) -> int:
        """Where training ends, if this epoch began after so many steps. An epoch's last step may be short."""
        source, most_steps = self.data.source, self._trainer.max_steps
        total = self._most_epochs * source.size
        if most_steps == -1:
            return total
        epochs, rest = divmod(most_steps - steps_before, math.ceil(source.size / source.batch_size))
        return min(total, (epoch + epochs) * source.size + rest * source.batch_size)
