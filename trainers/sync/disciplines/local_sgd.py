"""Local SGD, in which all wait for each average."""

from contextlib import AbstractContextManager, nullcontext

from shoal.protocol import messages as m
from shoal.trainers.seeds import Purpose
from shoal.trainers.sync.disciplines.strategy import SyncStrategy


class LocalSgdSync(SyncStrategy):
    """Each worker takes its own steps, and the commit moves the anchor by the mean of their deltas."""

    _samples = 0
    _samples_since_block_average = 0

    def begin(self, order: m.Train) -> None:
        if self._needs_anchor(order.membership):
            self._exchanger.update_layout()
            self._averager.hold_anchor()
        self._averager.adam.begin_round(
            order.plan, order.membership.replicas, self._averager.layout.parameters
        )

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
        divisor_of = stepper.divisor_within(order.sizes[step])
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
            self._exchanger.send_deltas(
                self._exchanger.deltas(), order.membership, self._position, self._plan.compression
            )
        self._exchanger.announce(order)

    def commit(self, order: m.Commit) -> None:
        if not self._contributed:
            self._averager.forget(buffers=True)
        else:
            self._exchanger.take_sum()
            self._averager.commit_weights(order.blocks, empty=order.empty)

    def _averages_gradients(self, order: m.Train) -> bool:
        """Only the mean of gradients, not that of weights, makes Adam take the whole block's step."""
        return self._block.replicas > 1 and order.plan.local_steps == 1

    def _needs_anchor(self, membership: m.Membership) -> bool:
        """Outer momentum acts even on the delta of a job's only worker."""
        return not (self._exchanger.is_alone(membership) and self._averager.outer.plain)
