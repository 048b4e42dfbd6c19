"""Bounded staleness: a block that has missed commits adds all its work since to the open round."""

from typing import cast

from shoal.protocol import messages as m
from shoal.trainers.sync.disciplines.local_sgd import LocalSgdSync


class LateSync(LocalSgdSync):
    """It takes the place of the rounds that went on without this block. The anchor is still the old one."""

    _replicas = 1

    def begin(self, order: m.Train) -> None:
        missed, self._open_rounds[:] = cast(list[LocalSgdSync], self._open_rounds[:-1]), [self]
        self._samples, self._replicas = sum(one._samples for one in missed), order.membership.replicas
        self._averager.count_from_anchor()
        self._averager.adam.begin_round(self._plan, self._replicas, self._averager.layout.parameters)

    def exchange(self, order: m.Exchange) -> None:
        weight, self._contributed = order.late[self._block.name], True
        with self._exchanger.summing():
            # An old change of a variance, added to a newer one, could make it negative.
            self._averager.go_back(weights=not weight)
            self._averager.sum_weights(self._samples * weight)
        if not weight:
            self._exchanger.drop_residual()
        self._exchanger.send_deltas(
            self._exchanger.deltas(), order.membership, self._position, self._plan.compression
        )
        self._exchanger.announce(order)

    def commit(self, order: m.Commit) -> None:
        assert self.catch_up is not None
        self.catch_up.take()
        # Its distance from the mean is mostly the others' progress, and says nothing of Adam's moments.
        self._averager.adam.begin_round(self._plan, self._replicas, self._averager.layout.parameters)
        super().commit(order)
