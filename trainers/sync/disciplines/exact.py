"""Exact training: every step is taken on the whole batch's gradient."""

import math
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor

from shoal.protocol import messages as m
from shoal.trainers.sync.counts import Ballot
from shoal.trainers.sync.disciplines.strategy import SyncStrategy


class ExactSync(SyncStrategy):
    """The round is one step. Its gradients are averaged over all workers, and the commit takes the step."""

    _counts: Tensor | None = None
    """The whole job's, if a vote has already brought them."""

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
        return self._exchanger.is_alone(order.membership) or not self._exchanger.checks_buckets

    def exchange(self, order: m.Exchange) -> None:
        # A repeated exchange sums afresh, because the gradients have taken in a lost block's samples.
        self._contribute(order.membership, Ballot())
        self._exchanger.announce(order)

    def vote(self, order: m.Train, stint: int, ballot: Ballot) -> tuple[m.Exchanged | None, Ballot]:
        """Takes the place of `exchange` in a stint. All of a block's workers get the same result.

        It lets the step be committed only if each of them holds its share of the sum.
        """
        exchanger, membership = self._exchanger, order.membership
        self._contribute(membership, ballot)
        with exchanger.stopwatch.during("waiting"):
            exchanged = exchanger.await_sum(stint, order)
            if self._contributed:
                counts = exchanger.take_counts(held=exchanged is not None)
                ballot = Ballot.result(counts)
            if self._stepper.replica.all_say(not ballot.ends):
                self._counts = counts if self._contributed else None
                return exchanged, ballot
        return exchanged, ballot._replace(ends=True)

    def _contribute(self, membership: m.Membership, ballot: Ballot) -> None:
        self._contributed = not self._exchanger.is_alone(membership)
        if self._contributed:
            with self._exchanger.summing():
                finite = math.isfinite(self._stepper.norm_read or 0)
                self._exchanger.sum_gradients(membership, ballot, finite=finite)

    def commit(self, order: m.Commit) -> None:
        if order.rates and order.rates != self._stepper.rates:
            self._stepper.use_rates(order.rates)
        if not self._contributed:
            self._averager.forget(buffers=True)
            with self._exchanger.stopwatch.during("compute"):
                self._stepper.step_alone(may_wait=True)
        else:
            self._exchanger.take_sum()
            counts = self._exchanger.take_counts() if self._counts is None else self._counts
            status, tally = self._averager.take_gradients(counts, commit=True)
            if self._counts is not None and order.blocks > 1:
                self._exchanger.kept.note_commit()
            with self._exchanger.stopwatch.during("compute"):
                self._stepper.step(status, tally)
