"""Takes the script through a worker's part of a step, one forward pass after another."""

import math
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from shoal.protocol import messages as m
from shoal.trainers.engine.script import LoopEvent, MicroBatch, Step
from shoal.trainers.sharding.gradients import silenced
from shoal.trainers.state.worker_state import WorkerState
from shoal.trainers.step.hand_set_rates import HandSetRates
from shoal.trainers.step.micro_batches import MicroBatcher
from shoal.trainers.step.nonfinite import refuse_scaled
from shoal.trainers.step.stepper import Stepper, estimate_noise
from shoal.trainers.sync.disciplines.strategy import SyncStrategy


@dataclass
class Accumulator:
    """Optimisers that take turns each step on the whole batch before the next one's loss is computed.

    With one pass that needs nothing but a wait inside `step`. With more, each stage goes through the passes
    again, starting with the one that the script is in the middle of, and heeds only its own call of `step`.
    """

    state: WorkerState
    stepper: Stepper
    batcher: MicroBatcher
    hand_set_rates: HandSetRates
    skipping: bool = False
    """Whether the script wants no more of this epoch's batches."""
    noise: tuple[float, float] | None = None
    _latest: MicroBatch | None = None
    _has_stepped: bool = False

    def gather(
        self, order: m.Train, step: Step, stage: int, positions: list[int], *, measure: bool
    ) -> Generator[MicroBatch | LoopEvent, None, list[MicroBatch]]:
        """Has the script compute one stage's gradients, and returns the batches that it took."""
        stepper = self.stepper
        adding = stepper.tally.samples > 0  # These are a lost block's samples.
        measure = measure and not adding and not stage
        parts = self._cut(order, step, positions, halves=measure)
        measure = measure and len(parts) > 1
        stepper.expect(len(positions))
        self.hand_set_rates.before_step(stepper.rates or [])
        batches: list[MicroBatch] = []
        for part in parts:
            batch = MicroBatch(part, order, step, stage, last=part is parts[-1])
            batch.own = part[self.batcher.own_part(len(part))]
            batch.continues = part == self._unfinished(step) and stage > 0
            batch.may_return = len(parts) > 1 and len(stepper.optimizers.each) > 1
            self._latest = batch
            stepper.hide_gradients()
            if adding or (stage and not batch.continues):
                yield from self._extra_pass(batch)
            else:
                yield batch
            stepper.show_gradients()
            if not batch.taken:
                self.agree_on(batch, take=False)
                return batches
            batches.append(batch)
            stepper.tally.samples += len(batch.positions)
            if measure and len(batches) == 1:
                first_norm = stepper.squared_norm()
        if measure:
            noise = estimate_noise(len(parts[0]), first_norm, len(positions), stepper.squared_norm())
            self.noise = noise if all(map(math.isfinite, noise)) else None
        return batches

    def agree_on(self, batch: MicroBatch, *, take: bool) -> bool:
        """A pass is taken by all of a replica's workers, or by none."""
        if not batch.agreed:
            batch.agreed, take = True, self.stepper.replica.all_say(take)
        return take

    def backward(
        self,
        strategy: SyncStrategy,
        batch: MicroBatch,
        optimizers: Collection[int],
        backward: Callable[[Tensor], object],
    ) -> None:
        """Adds the gradient of the batch's loss, which is then detached."""
        stepper, loss = self.stepper, batch.loss
        assert loss is not None
        if not self._has_stepped:
            refuse_scaled(loss)
            self._has_stepped = True
        if not stepper.tally.samples:
            strategy.before_first_backward(batch.order)
            if not batch.stage and (own := stepper.rates):
                self.hand_set_rates.note_step(own)
        share = self._pool_weight(batch)
        if factor := stepper.weigh(len(batch.positions), batch.weight, optimizers) * share:
            with self._adding(strategy, batch):
                backward(loss if factor == 1 else loss * factor)
        elif loss.requires_grad:
            # Its parameters get a gradient of zero, as in an unsplit batch, because an optimiser would skip
            # one that had none.
            with self._adding(strategy, batch), silenced(loss):
                backward(loss)
        # The product is also a copy, which a CUDA graph's next run cannot overwrite.
        batch.loss = stepper.replica.total_loss(loss.detach() * share if share else torch.zeros_like(loss))

    def add_gradients(
        self, strategy: SyncStrategy, batch: MicroBatch, backward: Callable[[], Tensor], divisor: float
    ) -> None:
        """`backward` applies no factor of ours, so the gradients' unit is the divisor that it does apply."""
        stepper, samples = self.stepper, len(batch.positions)
        if not stepper.tally.samples:
            strategy.before_first_backward(batch.order)
        self._pool_weight(batch)
        stepper.weigh(samples, batch.weight, range(len(stepper.optimizers.each)))
        stepper.unit = divisor / stepper.loss_factor
        with self._adding(strategy, batch):
            loss = backward().detach() * (divisor / (batch.weight or samples))
        batch.loss = stepper.replica.total_loss(loss if batch.own else torch.zeros_like(loss))

    def _pool_weight(self, batch: MicroBatch) -> float:
        """Makes the batch's weight that of the whole pass, and returns this worker's share of it."""
        if batch.weight is None:
            return len(batch.own) / len(batch.positions)
        own = batch.weight if batch.own else 0
        batch.weight = self.stepper.replica.total_weight(own)
        return own and own / batch.weight

    @contextmanager
    def _adding(self, strategy: SyncStrategy, batch: MicroBatch) -> Iterator[None]:
        stepper = self.stepper
        with strategy.during_last_backward(batch.order) if batch.last else nullcontext():
            stepper.show_gradients()
            with stepper.replica.summing_gradients(stepper.trained):
                yield

    def _cut(self, order: m.Train, step: Step, positions: list[int], *, halves: bool) -> list[list[int]]:
        if (first := self._unfinished(step)) and first[0] in positions:
            begun = set(first)
            return [first, *self.batcher.cut([one for one in positions if one not in begun], order)]
        return self.batcher.cut(positions, order, halves=halves)

    def _unfinished(self, step: Step) -> list[int] | None:
        """The samples of this step that the script is waiting in the middle of."""
        latest = self._latest
        return latest.positions if latest and latest.step is step and latest.loss is not None else None

    def _extra_pass(self, batch: MicroBatch) -> Iterator[MicroBatch | LoopEvent]:
        """A lost block's samples, or a later stage, take the script round its loop once more.

        What the script does each time, such as counting or stepping a schedule, must take effect only once.
        """
        undo = self.state.undo_point()
        yield LoopEvent.ROUND_BOUNDARY
        if not self.skipping:
            undo()
        self.stepper.earlier.rewind()
        yield batch
        self.stepper.earlier.redo(None)  # The script may have made fewer calls this time.
        if not self.skipping:
            undo()
