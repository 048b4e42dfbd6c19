"""All that the coordinator knows about the weights that the members hold. A restore replaces it whole."""

import math
from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from typing import get_args

from shoal.protocol import messages as m
from shoal.protocol.ledger import EffectiveLedger, ledger_for
from shoal.protocol.progress import Budget, Progress
from shoal.service.coordinator.block import BlockHandle
from shoal.service.coordinator.control import MetricPoint
from shoal.service.coordinator.metrics import stop_rule
from shoal.service.coordinator.metrics.curves import CurveRecorder
from shoal.service.coordinator.outbox import Outbox
from shoal.service.coordinator.rounds.late_work import LateWork
from shoal.spec import StopRule

_THOROUGHNESS = (None, *get_args(m.Comparison))
_ORDERS_KEPT = 8


class TrainingState:
    """A checkpoint holds `ledger` and `verdicts`. It is taken only when nothing else here is outstanding."""

    def __init__(
        self,
        budget: Budget,
        restored: m.Restored,
        rule: StopRule | None,
        outbox: Outbox,
        late: Mapping[BlockHandle, LateWork],
    ) -> None:
        self.ledger = ledger_for(budget, restored.progress)
        self.verdicts = restored.verdicts
        self.curves = CurveRecorder(outbox, self._judge, self._awaited_from)
        self.skipping_epoch = False
        self.between_epochs = False
        self.differing: set[str] = set()
        """The parts of the state in which some worker differs from the leader."""
        self.behind: set[str] = set()
        """Blocks that had no samples in an exact step, so that their scripts have missed it."""
        self.stop_announced = False
        self.over_at: float | None = None
        """When training ended, and the wait for its last checkpoint began."""
        self._rule = rule
        self._late = late
        self._settled: m.Comparison | None = None

    @property
    def epoch_over(self) -> bool:
        ledger = self.ledger
        return not (ledger.leased or ledger.done) and (self.skipping_epoch or not ledger.has_more)

    def progress(self) -> Progress:
        """What a checkpoint holds. A job that goes on from it deals the samples of late blocks again."""
        ledger = copy(self.ledger)
        if late_samples := [span for work in self._late.values() for span in work.spans]:
            ledger.give_back(late_samples)
        return ledger.progress()

    def count_samples_at(self, efficiency: float) -> None:
        """Sets what a sample counts from now on. The ledger stays as it is until that falls below 1."""
        if efficiency < 1 and not isinstance(self.ledger, EffectiveLedger):
            self.ledger = EffectiveLedger.taking_over(self.ledger)
        if isinstance(self.ledger, EffectiveLedger):
            self.ledger.efficiency = efficiency

    def is_settled(self, compared: m.Comparison) -> bool:
        """Whether every worker has settled since the last round, with at least this much compared."""
        return _THOROUGHNESS.index(self._settled) >= _THOROUGHNESS.index(compared)

    def unsettle(self) -> None:
        """Notes that a script is about to run, and so may report, stop or change its state."""
        self._settled = None

    def settle(self, compared: m.Comparison, differing: set[str]) -> None:
        self._settled, self.differing = compared, differing
        if compared == "everything" and not differing:
            self.behind.clear()
        if not self.epoch_over:  # Or the code after the epoch may yet report at this position.
            self.curves.flush(before=self.ledger.samples + 1)

    def close_epoch(self) -> None:
        """An epoch that a stop has cut short stays open in the ledger."""
        self.curves.flush()
        self.between_epochs = True
        if not self.epoch_over:
            return
        if self._rule:
            self.verdicts = stop_rule.after_epoch(self._rule, self.verdicts)
        self.skipping_epoch = False
        self.ledger.next_epoch()

    def stop(self, reason: str) -> None:
        self.verdicts = replace(self.verdicts, stop_reason=self.verdicts.stop_reason or reason)

    def note_skipped(self, samples: int) -> None:
        self.verdicts = replace(self.verdicts, skipped_samples=self.verdicts.skipped_samples + samples)

    def note_listed(self, listed: m.Listed) -> bool:
        """Returns whether the order is the one that other workers have drawn for that pass."""
        orders = {listed.pass_number: listed.checksum} | self.verdicts.sampler_orders
        self.verdicts = replace(self.verdicts, sampler_orders=dict(sorted(orders.items())[-_ORDERS_KEPT:]))
        return orders[listed.pass_number] == listed.checksum

    def _awaited_from(self) -> float:
        return min((work.position for work in self._late.values() if not work.dropped), default=math.inf)

    def _judge(self, point: MetricPoint, within_epoch: bool) -> None:
        if self._rule:
            by_epochs = stop_rule.counts_epochs(self.ledger.budget)
            self.verdicts = stop_rule.after_value(
                self._rule, self.verdicts, point, by_epochs=by_epochs, target_only=within_epoch
            )
