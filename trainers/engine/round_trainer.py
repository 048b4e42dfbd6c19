"""Carries out a round's three orders, `Train`, `Exchange` and `Commit`, by the round's discipline."""

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field

from torch import Tensor

from shoal.protocol import messages as m
from shoal.trainers.coordinator_client import CoordinatorClient
from shoal.trainers.engine.script import LoopCursor, LoopEvent, MicroBatch
from shoal.trainers.seeds import Purpose, Seeds
from shoal.trainers.state.worker_state import WorkerState
from shoal.trainers.step.hand_set_rates import HandSetRates
from shoal.trainers.step.micro_batches import MicroBatcher, positions_in
from shoal.trainers.step.nonfinite import refuse_scaled
from shoal.trainers.step.stepper import Stepper, estimate_noise
from shoal.trainers.stopwatch import Stopwatch
from shoal.trainers.sync.discipline import STRATEGIES, SyncStrategy
from shoal.trainers.sync.exchange import Exchanger


@dataclass
class RoundTrainer:
    coordinator: CoordinatorClient
    state: WorkerState
    stepper: Stepper
    exchanger: Exchanger
    batcher: MicroBatcher
    hand_set_rates: HandSetRates
    seeds: Seeds
    cursor: LoopCursor
    stopwatch: Stopwatch
    skipping: bool = False
    """Whether the script wants no more of this epoch's batches."""
    _open_rounds: list[SyncStrategy] = field(default_factory=list)
    _round: int = 0
    _noise: tuple[float, float] | None = None
    _has_stepped: bool = False

    def train(self, order: m.Train) -> Iterator[MicroBatch | LoopEvent]:
        """Yields each step's micro-batches. A second order in one round adds a lost block's samples."""
        stepper, resumed = self.stepper, order.round == self._round
        if not resumed:
            self._round = order.round
            strategy = STRATEGIES[order.discipline](self.exchanger, order.positions[0], self._open_rounds)
            self._open_rounds.append(strategy)
            strategy.begin(order)
            stepper.use_batch(order.plan.batch_size, order.plan.noise_scale)
            self._move_to(order.positions[0])
        self._noise = None
        batches: list[MicroBatch] = []
        for step, spans in enumerate(order.steps):
            if not resumed:
                stepper.guard.begin_step(order.positions[step])
            if not self.skipping and order.round > self.coordinator.cut_short:
                measure = order.plan.measure_noise and step == 0
                batches += yield from self._accumulate(order, positions_in(spans), measure, extra=resumed)
            if self._open_rounds[-1].end_step(order, step):
                self._move_to(order.positions[step + 1])
        samples, loss = sum(len(batch.positions) for batch in batches), self._mean_loss(order, batches)
        seconds = self.stopwatch.take()
        self.coordinator.send(m.Trained(samples, seconds, loss, self._noise, stepper.rate, stepper.rates))

    def backward(self, batch: MicroBatch, loss: Tensor, backward: Callable[[Tensor], object]) -> None:
        strategy = self._open_rounds[-1]
        if not self._has_stepped:
            refuse_scaled(loss)
            self._has_stepped = True
        if not self.stepper.samples:
            strategy.before_first_backward(batch.order)
            if own := self.stepper.rates:
                self.hand_set_rates.note_step(own)
        with strategy.during_last_backward(batch.order) if batch.last else nullcontext():
            self.stepper.show_gradients()
            backward(self.stepper.weighted(loss, len(batch.positions)))
        batch.loss = loss.detach()

    def exchange(self, order: m.Exchange) -> None:
        self._open_rounds[0].exchange(order)

    def commit(self, order: m.Commit) -> None:
        if order.rates == self.stepper.rates:
            self.hand_set_rates.restarted = None
        self.seeds.use(Purpose.OPTIMIZER, self.cursor.position)
        self._open_rounds[0].commit(order)
        del self._open_rounds[0]
        if not self._open_rounds:
            self._move_to(order.samples)

    def _accumulate(
        self, order: m.Train, positions: list[int], measure: bool, *, extra: bool
    ) -> Generator[MicroBatch | LoopEvent, None, list[MicroBatch]]:
        """Has the script compute one step's gradients, and returns the batches that it took."""
        stepper = self.stepper
        parts = self.batcher.cut(positions, order, halves=measure and not stepper.samples)
        measure = measure and not stepper.samples and len(parts) > 1
        stepper.expect(len(positions))
        self.hand_set_rates.before_step(stepper.rates or [])
        batches: list[MicroBatch] = []
        for part in parts:
            batch = MicroBatch(part, order, last=part is parts[-1])
            stepper.hide_gradients()
            if extra and stepper.samples:
                yield from self._extra_pass(batch)
            else:
                yield batch
            stepper.show_gradients()
            if not batch.taken:
                return batches
            batches.append(batch)
            stepper.samples += len(batch.positions)
            if measure and len(batches) == 1:
                first_norm = stepper.squared_norm()
        if measure:
            noise = estimate_noise(len(parts[0]), first_norm, len(positions), stepper.squared_norm())
            self._noise = noise if all(map(math.isfinite, noise)) else None
        return batches

    def _extra_pass(self, batch: MicroBatch) -> Iterator[MicroBatch | LoopEvent]:
        """A lost block's samples take the script round its loop once more within one step.

        What the script does each time, such as counting or stepping a schedule, must take effect only once.
        """
        undo = self.state.undo_point()
        for event in (LoopEvent.ROUND_BOUNDARY, batch):
            yield event
            if not self.skipping:
                undo()

    def _mean_loss(self, order: m.Train, batches: list[MicroBatch]) -> float | None:
        """Losses stay on the device until here. A pass that is all padding has a NaN, which is left out."""
        losses = [(batch.loss, len(batch.positions)) for batch in batches if batch.loss is not None]
        with_norm = self._open_rounds[-1].commits_own_gradient(order)
        values = self.stepper.read_back([loss for loss, _ in losses], with_norm=with_norm)
        finite = [(value, n) for value, (_, n) in zip(values, losses, strict=True) if math.isfinite(value)]
        return sum(value * n for value, n in finite) / sum(n for _, n in finite) if finite else None

    def _move_to(self, position: int) -> None:
        self.cursor.position = position
        self.stepper.move_to(position)
