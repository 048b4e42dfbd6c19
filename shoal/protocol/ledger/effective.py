"""The ledgers of a job that counts effective samples, from the first step at which its batch is raised.

A sample then counts only its `efficiency` towards the budget. `samples`, `position`, `global_step` and the
epochs are all effective, so whatever follows them needs to know nothing of this. Spans still name real
samples. The data runs ahead of the epochs, pass after pass, and so no step has to be a short one.
"""

import math
from abc import abstractmethod
from dataclasses import replace
from typing import NamedTuple

from shoal.protocol.ledger.base import Ledger
from shoal.protocol.ledger.indexed import IndexedLedger
from shoal.protocol.ledger.shards import ShardLedger
from shoal.protocol.progress import Budget, EffectiveProgress, Progress, ShardOrder, Span
from shoal.protocol.spans import PASS, count, cut, merged

_ENDLESS = 2**62


class _Step(NamedTuple):
    samples: int
    worth: int
    """What they count towards the budget."""


def _split(steps: list[_Step], samples: int) -> tuple[list[_Step], list[_Step]]:
    """The first so many samples, and the rest. A step that is cut shares its worth in proportion."""
    for index, step in enumerate(steps):
        if samples < step.samples:
            head = _Step(samples, step.worth * samples // step.samples)
            tail = _Step(step.samples - samples, step.worth - head.worth)
            return [*steps[:index], head], [tail, *steps[index + 1 :]]
        samples -= step.samples
    return steps, []


class EffectiveLedger(Ledger):
    """`pending` goes on beyond the epoch, which ends when its effective samples have been dealt.

    A commit is credited from the oldest leases, and what is given back is taken off the newest. That is exact
    unless rounds of different efficiency are open at once, and even then no sample is credited twice.
    """

    efficiency = 1.0
    """What a sample counts in the steps that are leased next."""

    def __init__(self, progress: Progress) -> None:
        assert progress.effective is not None
        self._effective = progress.effective
        self._leases: list[_Step] = []
        self._leased_worth = 0
        self._rounding = 0.0
        """What whole numbers have left out of the steps' worth so far."""

    @staticmethod
    def taking_over(ledger: Ledger) -> "EffectiveLedger":
        """Goes on from a ledger in which every sample has counted in full. Its open leases still do."""
        progress, budget = ledger.progress(), ledger.budget
        effective = EffectiveProgress(ledger.samples, pass_start=(ledger.epoch, progress.epoch_start[0]))
        if isinstance(ledger, IndexedLedger):
            progress = replace(progress, pending=merged([*ledger.pending, (ledger.epoch_end, _ENDLESS)]))
        successor = effective_ledger(budget, replace(progress, effective=effective))
        successor.leased = successor._leased_worth = ledger.leased
        successor._leases = [_Step(ledger.leased, ledger.leased)]
        return successor

    @property
    def raw_samples(self) -> int:
        return self._effective.raw_samples

    @property
    def position(self) -> int:
        return self.samples + self._leased_worth

    @property
    def has_more(self) -> bool:
        return self._left > 0

    @property
    def dealable(self) -> int:
        return int(min(count(self.pending), self._left))

    @property
    @abstractmethod
    def _left(self) -> float:
        """The effective samples that this epoch has yet to deal."""

    def lease(self, samples: int) -> list[Span]:
        """An epoch's last step has a whole batch too, but counts only what the epoch lacks."""
        spans = super().lease(samples)
        exact = count(spans) * self.efficiency + self._rounding
        self._rounding = exact - round(exact)
        worth = int(min(round(exact), self._left))
        self._leases.append(_Step(count(spans), worth))
        self._leased_worth += worth
        return spans

    def give_back(self, spans: list[Span]) -> None:
        super().give_back(spans)
        self._leases, returned = _split(self._leases, self.leased)
        self._leased_worth -= sum(step.worth for step in returned)

    def _count_committed(self, samples: int) -> int:
        committed, self._leases = _split(self._leases, samples)
        worth = sum(step.worth for step in committed)
        self._leased_worth -= worth
        self._effective = replace(self._effective, raw_samples=self.raw_samples + samples)
        return worth

    def progress(self) -> Progress:
        return replace(super().progress(), effective=self._effective)


class _EffectiveIndexedLedger(EffectiveLedger, IndexedLedger):
    """Positions still count from the epoch's `offset`, so they go beyond its size."""

    def __init__(self, budget: Budget, progress: Progress) -> None:
        IndexedLedger.__init__(self, budget, progress)
        EffectiveLedger.__init__(self, progress)

    @property
    def _left(self) -> float:
        return self.epoch_end - self._dealt

    def next_epoch(self) -> None:
        pending, size = self.pending, self.epoch_size
        super().next_epoch()
        self.pending = [(start - size, end - size) for start, end in pending]

    def _next_step(self, size: int) -> tuple[list[Span], list[Span]]:
        """Workers cut a step into runs of `grain` samples, so a pass's short last run must come last."""
        budget = self.budget
        if budget.grain == 1:
            return super()._next_step(size)
        whole: list[Span] = []
        short: list[Span] = []
        rest = self.pending
        for _ in range(-(-size // budget.grain)):
            in_pass = budget.dataset_size - (budget.offset(self.epoch) + rest[0][0]) % budget.dataset_size
            run, rest = cut(rest, min(budget.grain, in_pass))
            (short if in_pass < budget.grain else whole).extend(run)
        return merged(whole) + short, rest


class _EffectiveShardLedger(EffectiveLedger, ShardLedger):
    """Without `steps_per_epoch`, an epoch is as long as the pass in which the batch was first raised.

    No sample counts more than one, so the reading comes to that pass's end before the epoch can.
    """

    def __init__(self, budget: Budget, progress: Progress, order: ShardOrder) -> None:
        ShardLedger.__init__(self, budget, progress, order)
        EffectiveLedger.__init__(self, progress)

    @property
    def epoch_size(self) -> int:
        return self._effective.pass_size or super().epoch_size

    @property
    def _passes_run_on(self) -> bool:
        return True

    @property
    def _least_samples(self) -> int:
        return self.position + self.has_more

    @property
    def _left(self) -> float:
        in_budget = super()._room() + count(self.pending)
        return min(in_budget, (self._effective.pass_size or math.inf) - self._dealt)

    def _room(self) -> float:
        return math.inf

    def prepare(self, steps: int, batch_size: int, workers: int) -> list[list[Span]]:
        to_scout = super().prepare(steps, batch_size, workers)
        if not (self.budget.steps_per_epoch or self._effective.pass_size):
            number, before = self._effective.pass_start
            in_pass = [span for span in self.pending if span[0] // PASS == number]
            if len(in_pass) < len(self.pending):
                size = self.raw_samples + self.leased + count(in_pass) - before
                self._effective = replace(self._effective, pass_size=size)
        return to_scout


def effective_ledger(budget: Budget, progress: Progress) -> EffectiveLedger:
    if isinstance(budget.order, ShardOrder):
        return _EffectiveShardLedger(budget, progress, budget.order)
    return _EffectiveIndexedLedger(budget, progress)
