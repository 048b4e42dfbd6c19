"""Stands in for the coordinator when a script runs without Shoal: one worker, one step a round."""

from collections import deque

from shoal.protocol import divergence
from shoal.protocol import messages as m
from shoal.protocol.ledger import ledger_for
from shoal.protocol.progress import Budget, Progress, Span
from shoal.protocol.spans import count, cut
from shoal.sync_spec import Sync
from shoal.trainers.coordinator_client import CoordinatorClient
from shoal.trainers.sharding.replica import Replica

_MEMBERSHIP = m.Membership(1, {"": 1})


class StandaloneCoordinator(CoordinatorClient):
    """Under torchrun, each worker of a sharded model has its own, and they all give the same orders."""

    def __init__(self, budget: Budget, replica: Replica) -> None:
        super().__init__()
        self.welcome = m.Welcome(Sync(), leads=replica.is_first)
        self._replica = replica
        self._ledger = ledger_for(budget)
        self._orders: deque[m.Order] = deque()
        self._plan = m.RoundPlan(budget.batch_size)
        self._round = self._stage = self._skipped_samples = 0
        self._batch: list[Span] = []
        self._scouted: list[Span] = []
        self._global_steps: list[int] = []
        self._stepped: set[int] = set()
        self._skipping = self._stopped = False

    def start_at(self, progress: Progress) -> None:
        self._ledger = ledger_for(self._ledger.budget, progress)

    def send(self, message: object) -> None:
        ledger = self._ledger
        match message:
            case m.Trained():
                self._commit(message)
            case m.Scouted(reached):
                ledger.note_scouted(self._scouted, reached)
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
            case m.Report(samples, values) if self._replica.is_first:
                print(f"[{samples} samples]", *(f"{name}={value:.6g}" for name, value in values.items()))

    def next_order(self) -> m.Order:
        if self._orders:
            return self._orders.popleft()
        ledger = self._ledger
        if ledger.done or not self._replica.all_say(not self._stopped):
            _raise_if(divergence.at_end(self._skipped_samples, ledger.samples))
            return m.Finish(_MEMBERSHIP, ledger.samples)
        if parts := ledger.prepare(1, ledger.budget.batch_size, 1):
            self._scouted = parts[0]
            return m.Scout(_MEMBERSHIP, ledger.epoch, ledger.position, parts[0], ledger.open_segments)
        if ledger.failure:
            raise ValueError(ledger.failure)
        before = ledger.dealt_step
        self._batch = ledger.lease(ledger.budget.batch_size)
        self._global_steps, self._stage = [before, ledger.dealt_step], 0
        self._stepped.clear()
        self._deal()
        return self._orders.popleft()

    def _deal(self) -> None:
        ledger = self._ledger
        self._round += 1
        positions = [ledger.samples, ledger.samples + count(self._batch)]
        self._orders += [
            m.Train(
                _MEMBERSHIP,
                self._round,
                "exact",
                self._plan,
                ledger.epoch,
                [self._batch],
                positions,
                self._global_steps,
                [count(self._batch)],
                stage=self._stage,
            ),
            m.Exchange(_MEMBERSHIP, self._round),
        ]

    def _commit(self, work: m.Trained) -> None:
        ledger = self._ledger
        if not self._stage:
            self._batch, skipped = cut(self._batch, work.samples)
            if skipped:
                ledger.give_back(skipped)
        self._stepped.update(work.optimizers)
        if work.optimizers and len(self._stepped) < ledger.budget.optimizers:
            self._orders.append(m.Commit(ledger.samples, ledger.committed_step, ends_step=False))
            self._stage += 1
            self._deal()
            return
        ledger.commit(count(self._batch), work.global_step)
        self._orders.append(m.Commit(ledger.samples, ledger.committed_step))
        if not (self._replica.all_say(not self._skipping) and ledger.has_more):
            self._orders.append(m.CloseEpoch(_MEMBERSHIP))


def _raise_if(failure: str | None) -> None:
    if failure:
        raise FloatingPointError(failure)
