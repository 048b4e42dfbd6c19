"""The worker's half of each discipline: what it does within a round, and what a commit applies.

The coordinator's half, in `service/coordinator/rounds/discipline.py`, chooses each round's discipline.
"""

import math
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext

from shoal.protocol import messages as m
from shoal.trainers.seeds import Purpose
from shoal.trainers.sync.exchange import Exchanger
from shoal.trainers.sync.transport_thread import Deltas


class SyncStrategy(ABC):
    """A worker's part in one round, from `Train` to `Commit`. The methods are called in this order."""

    def __init__(self, exchanger: Exchanger, position: int, open_rounds: list["SyncStrategy"]) -> None:
        self._exchanger = exchanger
        self._block, self._averager, self._stepper = exchanger.block, exchanger.averager, exchanger.stepper
        self._position = position
        self._open_rounds = open_rounds
        """The worker's uncommitted rounds, oldest first, with this one among them."""
        self._contributed = False
        """It stays False on a worker that has nobody to average with."""

    @abstractmethod
    def begin(self, order: m.Train) -> None: ...

    def before_first_backward(self, order: m.Train) -> None:  # noqa: B027
        """Called in each step in which this worker has samples."""

    @abstractmethod
    def during_last_backward(self, order: m.Train) -> AbstractContextManager[None]: ...

    def end_stage(self, order: m.Train, step: int, stage: int) -> bool:
        """Called when each batch has given its loss. Returns whether some optimiser has now had its turn."""
        return False

    def end_step(self, order: m.Train, step: int) -> bool:
        """Returns whether the step is done with, and not left for the commit."""
        self._exchanger.stopwatch.lap()
        return False

    def commits_own_gradient(self, order: m.Train) -> bool:
        """If so, the gradient's norm is read along with the losses, which saves a wait for the device."""
        return False

    @abstractmethod
    def exchange(self, order: m.Exchange) -> None:
        """Starts the sum over all blocks. It is called again if a block is lost."""

    @abstractmethod
    def commit(self, order: m.Commit) -> None: ...


class ExactSync(SyncStrategy):
    """The round is one step. Its gradients are averaged over all workers, and the commit takes the step."""

    def begin(self, order: m.Train) -> None:
        if not self._exchanger.is_alone(order.membership):
            self._exchanger.update_layout()
            self._averager.forget(buffers=False)  # Gradients need no anchor.

    def before_first_backward(self, order: m.Train) -> None:
        self.begin(order)  # The script may have frozen or thawed parameters since the round began.

    def during_last_backward(self, order: m.Train) -> AbstractContextManager[None]:
        if order.membership.replicas == 1:
            return nullcontext()
        return self._exchanger.sending_gradients(order.membership)

    def commits_own_gradient(self, order: m.Train) -> bool:
        return True

    def exchange(self, order: m.Exchange) -> None:
        # A repeated exchange sums afresh, because the gradients have taken in a lost block's samples.
        self._contributed = not self._exchanger.is_alone(order.membership)
        if self._contributed:
            with self._exchanger.summing():
                finite = math.isfinite(self._stepper.norm_read or 0)
                self._exchanger.sum_gradients(order.membership, finite=finite)
        self._exchanger.announce(order)

    def commit(self, order: m.Commit) -> None:
        if order.rates and order.rates != self._stepper.rates:
            self._stepper.use_rates(order.rates)
        if not self._contributed:
            self._averager.forget(buffers=True)
            with self._exchanger.stopwatch.during("compute"):
                self._stepper.step_alone(may_wait=True)
        else:
            self._exchanger.take_sum()
            status, tally = self._averager.take_gradients(self._exchanger.take_counts(), commit=True)
            with self._exchanger.stopwatch.during("compute"):
                self._stepper.step(status, tally)


class LocalSgdSync(SyncStrategy):
    """Each worker takes its own steps, and the commit moves the anchor by the mean of their deltas."""

    _samples = 0
    _samples_since_block_average = 0

    def begin(self, order: m.Train) -> None:
        if self._needs_anchor(order.membership):
            self._exchanger.update_layout()
            self._averager.hold_anchor()
        self._averager.adam.begin_round(order.membership.replicas, self._averager.layout.parameters)

    def during_last_backward(self, order: m.Train) -> AbstractContextManager[None]:
        if not self._averages_gradients(order):
            return nullcontext()
        return self._exchanger.sending_gradients(None)

    def end_stage(self, order: m.Train, step: int, stage: int) -> bool:
        exchanger, stepper, tally = self._exchanger, self._stepper, self._stepper.tally
        exchanger.seeds.use(Purpose.OPTIMIZER, order.positions[step])
        if stage == 0:
            self._samples += tally.samples
            self._samples_since_block_average += tally.samples
        divisor_of = stepper.divisor_within(order.positions[step + 1] - order.positions[step])
        if not self._averages_gradients(order):
            with self._averager.adam.stepping():
                stepper.step_alone(may_wait=False, divisor_of=divisor_of)
            return bool(tally.optimizers)
        with exchanger.stopwatch.during("block_averaging"):
            exchanger.sum_gradients(None)
            status, tally = self._averager.take_gradients(self._averager.read_counts(), divisor_of=divisor_of)
        with self._averager.adam.stepping():
            stepper.step(status, tally)
        return bool(tally.optimizers)

    def end_step(self, order: m.Train, step: int) -> bool:
        due = (step + 1) % order.plan.local_steps == 0 and step + 1 < len(order.steps)
        if due and self._block.replicas > 1 and not self._averages_gradients(order):
            with self._exchanger.stopwatch.during("block_averaging"):
                self._averager.sum_weights(self._samples_since_block_average)
            self._samples_since_block_average = 0
        if step + 1 == len(order.steps):
            self._exchanger.stopwatch.lap()
        return True

    def exchange(self, order: m.Exchange) -> None:
        # A repeated exchange sums afresh, because the last may have left parts of its own sum in the vector.
        self._contributed |= self._needs_anchor(order.membership)
        if self._contributed:
            with self._exchanger.summing():
                self._averager.sum_weights(self._samples)
            self._exchanger.send_deltas(self._exchanger.deltas(), order.membership, self._position)
        self._exchanger.announce(order)

    def commit(self, order: m.Commit) -> None:
        if not self._contributed:
            self._averager.forget(buffers=True)
        else:
            self._exchanger.take_sum()
            self._averager.commit_weights(order.blocks)

    def _averages_gradients(self, order: m.Train) -> bool:
        """Only the mean of gradients, not that of weights, makes Adam take the whole block's step."""
        return self._block.replicas > 1 and order.plan.local_steps == 1

    def _needs_anchor(self, membership: m.Membership) -> bool:
        """Outer momentum acts even on the delta of a job's only worker."""
        return not (self._exchanger.is_alone(membership) and self._averager.outer.plain)


class OverlappedSync(LocalSgdSync):
    """Local SGD in which the next round may be trained while this one's deltas travel."""

    _deltas: Deltas | None = None

    def begin(self, order: m.Train) -> None:
        if self is self._open_rounds[0]:  # Otherwise the earlier round still needs its layout and anchor.
            super().begin(order)
        else:
            self._averager.adam.begin_round(order.membership.replicas, self._averager.layout.parameters)

    def exchange(self, order: m.Exchange) -> None:
        # A repeated exchange sends the same sum again, because the weights have moved on.
        if self._deltas is None and self._needs_anchor(order.membership):
            with self._exchanger.summing():
                self._averager.sum_weights(self._samples)
                self._averager.note_sent()
                self._deltas, self._contributed = self._exchanger.lasting_deltas(), True
        if self._deltas is not None:
            self._exchanger.send_deltas(self._deltas, order.membership, self._position, keep=True)
        self._exchanger.announce(order)

    def commit(self, order: m.Commit) -> None:
        if self is self._open_rounds[-1] or not self._contributed:
            super().commit(order)
        else:
            self._exchanger.take_sum()
            self._averager.commit_overlapped(order.blocks)


STRATEGIES: dict[m.Discipline, type[SyncStrategy]] = {
    "exact": ExactSync,
    "local_sgd": LocalSgdSync,
    "overlapped": OverlappedSync,
}
