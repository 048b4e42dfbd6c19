"""Local SGD, in which workers train on while an average travels."""

from shoal.protocol import messages as m
from shoal.trainers.sync.disciplines.local_sgd import LocalSgdSync
from shoal.trainers.sync.transport_thread import Deltas


class OverlappedSync(LocalSgdSync):
    """Local SGD in which the next round may be trained while this one's deltas travel."""

    _deltas: Deltas | None = None

    def begin(self, order: m.Train) -> None:
        if self is self._open_rounds[0]:  # Otherwise the earlier round still needs its layout and anchor.
            super().begin(order)
        else:
            self._averager.adam.begin_round(
                order.plan, order.membership.replicas, self._averager.layout.parameters
            )

    def exchange(self, order: m.Exchange) -> None:
        # A repeated exchange sends the same sum again, because the weights have moved on.
        if self._deltas is None and self._needs_anchor(order.membership):
            with self._exchanger.summing():
                self._averager.sum_weights(self._samples)
                self._averager.note_sent()
                self._deltas, self._contributed = self._exchanger.lasting_deltas(), True
        if self._deltas is not None:
            self._exchanger.send_deltas(
                self._deltas, order.membership, self._position, self._plan.compression, keep=True
            )
        self._exchanger.announce(order)

    def commit(self, order: m.Commit) -> None:
        if self is self._open_rounds[-1] or not self._contributed:
            super().commit(order)
        else:
            self._exchanger.take_sum()
            self._averager.commit_overlapped(order.blocks)
