"""Turns what workers report into a job's curves."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection
from statistics import fmean

from shoal.protocol.messages import Report
from shoal.service.coordinator.control import MetricPoint
from shoal.service.coordinator.outbox import Outbox
from shoal.service.coordinator.rounds.discipline import Round

LOSS = "loss"
_LOSS_EVERY_S = 0.5


def mean(values: Collection[float]) -> float:
    """It is NaN or infinite if a value is. Dividing first keeps a sum of huge values from overflowing."""
    if all(abs(value) < 1e300 for value in values):
        return fmean(values)
    return sum(value / len(values) for value in values)


class CurveRecorder:
    """`judge` is called with each point, and with whether it is the loop's own loss within an epoch.

    `awaited_from` gives the position from which a late block may yet report.
    """

    def __init__(
        self, outbox: Outbox, judge: Callable[[MetricPoint, bool], None], awaited_from: Callable[[], float]
    ) -> None:
        self._outbox = outbox
        self._judge = judge
        self._awaited_from = awaited_from
        self._reports: dict[tuple[int, str], list[tuple[str, float]]] = defaultdict(list)
        """By position and name: each value, with the block that it came from."""
        self._weights: dict[str, int] = {}
        """How much each block's values count in a mean. A site's count by its samples."""
        self.latest: dict[str, MetricPoint] = {}
        self._script_reports_loss = False
        self._loss_sum = 0.0
        self._loss_weight = 0.0
        self._loss_at = -math.inf

    def note_report(self, block: str, report: Report, weight: int = 1) -> None:
        self._weights[block] = weight
        for name, value in report.values.items():
            self._reports[report.samples, name].append((block, value))
        self._script_reports_loss |= LOSS in report.values

    def note_commit(self, round: Round, samples: int, epoch_over: bool) -> None:
        # Each worker's reports from before the round's end were sent ahead of its `Trained`.
        self.flush(before=samples)
        losses = round.losses
        total, weight = sum(loss * own for loss, own in losses), sum(own for _, own in losses)
        self.note_losses(total, weight, samples, epoch_over=epoch_over)

    def note_losses(self, total: float, weight: float, samples: int, *, epoch_over: bool = False) -> None:
        self._loss_sum += total
        self._loss_weight += weight
        if self._loss_weight and (epoch_over or self._outbox.clock() - self._loss_at >= _LOSS_EVERY_S):
            if not self._script_reports_loss:
                self._record(LOSS, samples, self._loss_sum / self._loss_weight, within_epoch=not epoch_over)
            self._loss_sum, self._loss_weight, self._loss_at = 0.0, 0.0, self._outbox.clock()

    def forget(self, block: str, after: int) -> None:
        """Drops what a lost block said of work that will never be committed."""
        for (samples, _), values in self._reports.items():
            if samples > after:
                values[:] = [value for value in values if value[0] != block]

    def flush(self, before: float = math.inf) -> None:
        """Records the mean of each name and position."""
        before = min(before, self._awaited_from())
        for samples, name in sorted(key for key in self._reports if key[0] < before):
            if reports := self._reports.pop((samples, name)):
                values, weights = [one for _, one in reports], [self._weights[one] for one, _ in reports]
                if len(set(values)) > 1 and len(set(weights)) > 1:
                    usual = fmean(weights)
                    values = [value * (weight / usual) for value, weight in zip(values, weights, strict=True)]
                self._record(name, samples, mean(values))

    def reported_at(self, name: str) -> int:
        """The position of a metric's latest value."""
        return self.latest[name].samples if name in self.latest else 0

    def at(self, samples: int) -> dict[str, float]:
        """The values that were reported for exactly these weights."""
        return {name: point.value for name, point in self.latest.items() if point.samples == samples}

    def _record(self, name: str, samples: int, value: float, *, within_epoch: bool = False) -> None:
        point = MetricPoint(self._outbox.clock(), name, samples, value)
        self._outbox.add(point)
        if name not in self.latest or self.latest[name].samples <= samples:
            self.latest[name] = point
        self._judge(point, within_epoch)
