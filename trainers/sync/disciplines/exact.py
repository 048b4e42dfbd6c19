"""Exact training: every step is taken on the whole batch's gradient."""

import math
from contextlib import AbstractContextManager, nullcontext

from shoal.protocol import messages as m
from shoal.trainers.sync.disciplines.strategy import SyncStrategy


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
