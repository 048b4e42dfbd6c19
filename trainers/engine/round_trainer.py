"""Carries out a round's three orders, `Train`, `Exchange` and `Commit`, by the round's discipline."""

import itertools
import math
from collections.abc import Callable, Collection, Generator, Iterator
from dataclasses import dataclass, field

from torch import Tensor

from shoal.protocol import messages as m
from shoal.trainers.coordinator_client import CoordinatorClient
from shoal.trainers.engine.accumulation import Accumulator
from shoal.trainers.engine.script import LoopEvent, MicroBatch, Step
from shoal.trainers.engine.step_clock import StepClock
from shoal.trainers.seeds import Purpose
from shoal.trainers.step.micro_batches import positions_in
from shoal.trainers.step.stepper import Stepper
from shoal.trainers.sync.catch_up import CatchUp
from shoal.trainers.sync.disciplines import STRATEGIES
from shoal.trainers.sync.disciplines.exact import ExactSync
from shoal.trainers.sync.disciplines.strategy import SyncStrategy
from shoal.trainers.sync.exchange import Exchanger

Answer = Callable[[m.Trained], None]


@dataclass
class RoundTrainer:
    coordinator: CoordinatorClient
    stepper: Stepper
    exchanger: Exchanger
    accumulator: Accumulator
    clock: StepClock
    has_taken_local_steps: bool = False
    in_lockstep: bool = True
    """Whether all workers take the present round's steps as one: it is exact, or there is one worker."""
    step_loss: float | None = None
    """The whole batch's loss, once an exact step is committed."""
    passing_missed_steps: bool = False
    """Whether a late block's hooks are running for steps of which its weights know nothing."""
    _open_rounds: list[SyncStrategy] = field(default_factory=list)
    _round: int = 0
    _step: Step = field(default_factory=Step)

    def train(self, order: m.Train, answer: Answer) -> Iterator[MicroBatch | LoopEvent]:
        """Yields each step's micro-batches. A second order in one round adds a lost block's samples."""
        stepper, resumed = self.stepper, order.round == self._round and order.discipline != "late"
        self.exchanger.use(order.membership)
        if not resumed:
            self._begin(order)
        self.accumulator.noise = None
        batches: list[MicroBatch] = []
        reached = 0
        for index in range(len(order.steps)):
            if not (resumed or order.stage):
                self._step = Step()
                stepper.begin_step(order.epoch, order.global_steps[index])
            taken = yield from self._train_step(order, index, resumed=resumed)
            batches += taken
            if trained := bool(taken or (order.stage and order.steps[index])):
                reached = order.global_steps[index + 1]
            if self._open_rounds[-1].end_step(order, index):
                self._step.over = self.has_taken_local_steps = True
                self._pass_step(order, index, trained=trained)
        answer(self._work(order, batches, max(reached, self.clock.cursor.global_step)))

    def backward(
        self, batch: MicroBatch, optimizers: Collection[int], backward: Callable[[Tensor], object]
    ) -> None:
        self.accumulator.backward(self._open_rounds[-1], batch, optimizers, backward)

    def add_gradients(self, batch: MicroBatch, backward: Callable[[], Tensor], divisor: float) -> None:
        self.accumulator.add_gradients(self._open_rounds[-1], batch, backward, divisor)

    @property
    def weights_agree(self) -> bool:
        return self.in_lockstep or not self._open_rounds

    @property
    def exact_step(self) -> ExactSync:
        """The open round, in a stint."""
        assert isinstance(self._open_rounds[0], ExactSync)
        return self._open_rounds[0]

    def exchange(self, order: m.Exchange) -> None:
        self.exchanger.use(order.membership)
        if order.late:
            self._open_rounds[0].catch_up = CatchUp(self.exchanger, order)
        self._open_rounds[0].exchange(order)

    def commit(self, order: m.Commit) -> None:
        cursor = self.clock.cursor
        if order.rates == self.stepper.rates:
            self.accumulator.hand_set_rates.restarted = None
        self.exchanger.seeds.use(Purpose.OPTIMIZER, cursor.position)
        (replica := self.stepper.replica).reshard()
        self._open_rounds[0].commit(order)
        if replica.workers > 1:
            replica.align(self.stepper.trained() if self.exchanger.blocks > 1 else [])
        self.step_loss = order.loss if isinstance(self._open_rounds.pop(0), ExactSync) else None
        self._step.over = order.ends_step
        self.clock.move_to(cursor.position if self._open_rounds else order.samples, order.global_step)

    def abandon_rounds(self) -> None:
        """For a follower that was dropped from a round, which it will never be told to commit."""
        if self._open_rounds:
            self.exchanger.disconnect()
        self._open_rounds.clear()

    def _begin(self, order: m.Train) -> None:
        self._round = order.round
        strategy = STRATEGIES[order.discipline](self.exchanger, order, self._open_rounds)
        self._open_rounds.append(strategy)
        self.in_lockstep = isinstance(strategy, ExactSync) or order.membership.replicas == 1
        self.step_loss = None
        strategy.begin(order)
        self.stepper.use_batch(order.plan.batch_size, order.plan.noise_scale, order.plan.efficiency)
        self.passing_missed_steps = order.discipline == "late"
        self.clock.move_to(order.positions[0], order.global_steps[0] if self._is_wanted(order) else None)
        self.passing_missed_steps = False

    def _pass_step(self, order: m.Train, index: int, *, trained: bool) -> None:
        """A skipped step does not count. The last counts at the commit, where hooks see averaged weights."""
        counts = index + 1 < len(order.steps) and (trained or self._is_wanted(order))
        self.clock.move_to(order.positions[index + 1], order.global_steps[index + 1] if counts else None)

    def _is_wanted(self, order: m.Train) -> bool:
        wanted = not self.accumulator.skipping and order.round > self.coordinator.cut_short
        return self.stepper.replica.all_say(wanted)

    def _train_step(
        self, order: m.Train, index: int, *, resumed: bool
    ) -> Generator[MicroBatch | LoopEvent, None, list[MicroBatch]]:
        """Goes through the step's stages, as far as they are not rounds. Returns the batches of the first."""
        positions = positions_in(order.steps[index])
        if not (order.stage or self._is_wanted(order)):
            positions = []
        for stage in itertools.count(order.stage):
            if not resumed:
                self.stepper.guard.begin_step(order.positions[index])
            measure = order.plan.measure_noise and index == 0
            batches = yield from self.accumulator.gather(order, self._step, stage, positions, measure=measure)
            if stage == order.stage:
                first, positions = batches, positions[: sum(len(batch.positions) for batch in batches)]
            had_turn = self._open_rounds[-1].end_stage(order, index, stage)
            if not had_turn or len(self.stepper.stepped) == len(self.stepper.optimizers.each):
                break
        return first

    def _work(self, order: m.Train, batches: list[MicroBatch], global_step: int) -> m.Trained:
        stepper = self.stepper
        loss, weight = self._mean_loss(order, batches)
        samples = sum(len(batch.positions) for batch in batches)
        return m.Trained(
            samples,
            self.clock.stopwatch.take(),
            loss,
            self.accumulator.noise,
            stepper.rate,
            stepper.rates,
            weight,
            global_step,
            sorted(stepper.tally.optimizers),
        )

    def _mean_loss(self, order: m.Train, batches: list[MicroBatch]) -> tuple[float | None, float]:
        """Losses stay on the device until here. A pass that is all padding has a NaN, which is left out."""
        given = [(batch, batch.loss) for batch in batches if batch.loss is not None]
        with_norm = self._open_rounds[-1].commits_own_gradient(order)
        values = self.stepper.read_back([loss for _, loss in given], with_norm=with_norm)
        total = weight = 0.0
        for value, (batch, _) in zip(values, given, strict=True):
            if math.isfinite(value):
                own = len(batch.positions) if batch.weight is None else batch.weight
                total, weight = total + value * own, weight + own
        return total / weight if weight else None, weight
