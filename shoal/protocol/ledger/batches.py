"""The ledger for a batch sampler. A step is one of its batches, whatever that batch's size."""

import math
from dataclasses import replace
from itertools import takewhile

from shoal.protocol.ledger.stream import StreamLedger
from shoal.protocol.progress import BatchOrder, Budget, Progress, Span
from shoal.protocol.spans import PASS, SEGMENT, count, cut, segment_of


class BatchLedger(StreamLedger):
    def __init__(self, budget: Budget, progress: Progress | None, order: BatchOrder) -> None:
        super().__init__(budget, progress)
        self._order = order
        self._ends: dict[int, int] = {}
        """The end of each scouted batch, by its first position. An empty one is past the end of its pass."""

    @property
    def dealt_step(self) -> int:
        return self._steps_before + self._stream.queued - len(self._pending_batches)

    def note_scouted(self, asked: list[Span], reached: list[int]) -> None:
        self._ends |= {start: end for (start, _), end in zip(asked, reached, strict=True)}

    @property
    def _pending_batches(self) -> list[int]:
        return sorted({segment_of(start) for start, _ in self.pending})

    @property
    def _most_epochs(self) -> int:
        """Batches differ in size, so a budget of samples does not fix the number of epochs."""
        return 0 if self.budget.unit == "samples" else super()._most_epochs

    @property
    def _expected_total(self) -> int:
        budget = self.budget
        if budget.unit == "steps":
            return budget.length * budget.dataset_size // self._order.batches
        return budget.samples

    def _room(self) -> float:
        if self._room_for_batches() <= 0:
            return 0
        return super()._room() if self.budget.unit == "samples" else math.inf

    def _room_for_batches(self) -> float:
        """How many more batches this epoch may queue."""
        budget = self.budget
        left = budget.length - self._steps_before if budget.unit == "steps" else math.inf
        return min(left, budget.steps_per_epoch or math.inf) - self._stream.queued

    def _carry_over(self) -> None:
        kept = self._pending_batches[: int(min(len(self.pending), self._room_for_batches()))]
        self.pending = [span for span in self.pending if segment_of(span[0]) in kept]
        self._stream = replace(self._stream, queued=len(kept))

    def _step_size(self, wanted: int) -> int:
        """What a lost block leaves of a batch is a step of its own, since batches may differ in shape."""
        batch = segment_of(self.pending[0][0])
        return count(list(takewhile(lambda span: segment_of(span[0]) == batch, self.pending)))

    def _holds_more_than(self, steps: int, batch_size: int) -> bool:
        return len(self._pending_batches) > steps

    def _queue_step(self) -> bool:
        start = self._stream.unopened
        if (end := self._ends.pop(start, None)) is None:
            return False
        if end > start:
            self.pending += cut([(start, end)], int(min(self._room(), end - start)))[0]
            self._stream = replace(self._stream, unopened=start + SEGMENT, queued=self._stream.queued + 1)
        elif start % PASS == 0:
            self._fail_as_empty()
        elif self.budget.steps_per_epoch:
            self._stream = replace(self._stream, unopened=(start // PASS + 1) * PASS)
        else:
            self._pass_over = True
        return True

    def _to_scout(self, steps: int, workers: int) -> list[list[Span]]:
        """Every worker has the whole sampler, so one is asked."""
        self._ends.clear()
        starts = [self._stream.unopened + step * SEGMENT for step in range(steps)]
        return [[(start, start + SEGMENT - 1) for start in starts]] + [[] for _ in range(workers - 1)]

    def _fail_as_empty(self) -> None:
        self.failure = "The batch sampler gave no batches"
