"""Cuts a worker's samples for a step into micro-batches, one for each forward pass."""

import itertools
from collections.abc import Iterator

from shoal.protocol import messages as m
from shoal.protocol.progress import Budget, Span


def positions_in(spans: list[Span]) -> list[int]:
    return [position for start, end in spans for position in range(start, end)]


class MicroBatcher:
    def __init__(self, budget: Budget, micro_batch: int | None) -> None:
        self._budget = budget
        self._micro_batch = micro_batch

    def cut(self, positions: list[int], order: m.Train, *, halves: bool = False) -> list[list[int]]:
        """`halves` asks for at least two micro-batches, which measuring the gradient's noise needs."""
        half = -(-len(positions) // 2) if halves else None
        limits = [len(positions), self._micro_batch, order.plan.largest_pass, half]
        size = min(filter(None, limits), default=1)
        if self._budget.batch_norm_1d and self._micro_batch != 1:
            size = max(size, 2)
        parts = [positions[start : start + size] for start in range(0, len(positions), size)]
        if self._budget.batch_norm and size > 1 and len(parts) > 1 and len(parts[-1]) == 1:
            last = parts[-2] + parts[-1]  # BatchNorm cannot train on a lone sample.
            parts[-2:] = [last[:-2], last[-2:]] if size > 2 else [last]
        return parts

    def predict(self, first: list[int], order: m.Train) -> Iterator[list[int]]:
        """Yields a micro-batch, and then those that will follow it in its epoch unless the job changes."""
        yield first
        for shift in itertools.count(0, max(1, order.positions[-1] - order.positions[0])):
            for spans in order.steps:
                for part in self.cut([position + shift for position in positions_in(spans)], order):
                    if part[-1] >= self._budget.dataset_size:
                        return
                    if part[0] > first[0]:
                        yield part
