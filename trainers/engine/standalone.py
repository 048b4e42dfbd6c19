"""Stands in for the coordinator when a script runs without Shoal: one worker, one step a round."""

from collections import deque

from shoal.protocol import divergence
from shoal.protocol import messages as m
from shoal.protocol.ledger import Ledger, count, cut
from shoal.protocol.progress import Budget, Span
from shoal.spec import Sync
from shoal.trainers.coordinator_client import CoordinatorClient

_MEMBERSHIP = m.Membership(1, {"": 1})


class StandaloneCoordinator(CoordinatorClient):
    def __init__(self, budget: Budget) -> None:
        super().__init__()
        self.welcome = m.Welcome(Sync(), leads=True)
        self._ledger = Ledger(budget)
        self._orders: deque[m.Order] = deque()
        self._round = self._skipped_samples = 0
        self._batch: list[Span] = []
        self._skipping = self._stopped = False

    def send(self, message: object) -> None:
        ledger = self._ledger
        match message:
            case m.Trained(samples):
                ledger.give_back(cut(self._batch, samples)[1])
                ledger.commit(samples)
                self._orders.append(m.Commit(ledger.samples))
                if self._skipping or not ledger.pending:
                    self._orders.append(m.CloseEpoch(_MEMBERSHIP))
            case m.Skipped(position, samples, in_a_row):
                self._skipped_samples += samples
                print(f"[{position} samples] A step was skipped: its gradient is not finite")
                _raise_if(divergence.after_skip(in_a_row, position))
            case m.Settled():
                ledger.next_epoch()
                self._skipping = False
            case m.SkipEpoch():
                self._skipping = True
            case m.Stop():
                self._stopped = True
            case m.Report(samples, values):
                print(f"[{samples} samples]", *(f"{name}={value:.6g}" for name, value in values.items()))

    def next_order(self) -> m.Order:
        if self._orders:
            return self._orders.popleft()
        ledger = self._ledger
        if ledger.done or self._stopped:
            _raise_if(divergence.at_end(self._skipped_samples, ledger.samples))
            return m.Finish(_MEMBERSHIP, ledger.samples)
        self._round += 1
        self._batch = ledger.lease(ledger.budget.batch_size)
        self._orders.append(m.Exchange(_MEMBERSHIP, self._round))
        positions = [ledger.samples, ledger.samples + count(self._batch)]
        plan = m.RoundPlan(ledger.budget.batch_size)
        return m.Train(_MEMBERSHIP, self._round, "exact", plan, ledger.epoch, [self._batch], positions)


def _raise_if(failure: str | None) -> None:
    if failure:
        raise FloatingPointError(failure)
