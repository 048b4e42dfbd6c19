"""Cuts a replica's samples for a step into micro-batches, one for each forward pass."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from shoal.protocol import messages as m
from shoal.protocol.progress import Budget, Span
from shoal.protocol.spans import share_batch
from shoal.trainers.sharding.replica import WHOLE, Replica

LaterBatches = Callable[[int], Iterable[Span]]
"""Gives a batch sampler's batches that follow the one at a position."""


def positions_in(spans: list[Span]) -> list[int]:
    return [position for start, end in spans for position in range(start, end)]


class MicroBatcher:
    def __init__(
        self,
        budget: Budget,
        micro_batch: int | None,
        loader_batch: Callable[[int], int] | None = None,
        replica: Replica = WHOLE,
    ) -> None:
        self._replica = replica
        self._budget = budget
        self._micro_batch = micro_batch
        self._loader_batch = loader_batch

    def cut(self, positions: list[int], order: m.Train, *, halves: bool = False) -> list[list[int]]:
        """`halves` asks for at least two micro-batches, which measuring the gradient's noise needs."""
        if self._loader_batch is None:
            return self._cut_evenly(positions, order, halves=halves)
        runs: list[list[int]] = []
        for _, within in itertools.groupby(positions, self._loader_batch):
            run = list(within)
            lone = runs and 1 in (len(run), len(runs[-1])) and self._micro_batch != 1
            # One worker has whole batches, as a stock trainer does. A part of one may be a lone sample.
            if lone and self._budget.batch_norm and order.membership.replicas > 1:
                runs[-1] += run
            else:
                runs.append(run)
        parts = self._replica.parts
        # The samples of a short last batch weigh more in a mean for each batch, so no part may mix the two.
        apart = [runs.pop()] if parts > 1 and runs and self._is_in_short_batch(runs[-1][0]) else []
        runs = [list(itertools.chain(*runs[start : start + parts])) for start in range(0, len(runs), parts)]
        runs += apart
        return [part for run in runs for part in self._cut_evenly(run, order, halves=halves and not runs[1:])]

    def own_part(self, samples: int) -> slice:
        """This worker's part of a pass. It may be empty."""
        parts, budget = self._replica.parts, self._budget
        if parts == 1:
            return slice(0, samples)
        roomy = budget.batch_size >= 2 * parts and (self._micro_batch or budget.batch_size) > 2
        own = share_batch([(0, samples)], parts, budget, roomy=roomy)[self._replica.part]
        return slice(*own[0]) if own else slice(0, 0)

    def loaded_part(self, samples: int) -> slice:
        """A worker with no part still takes the pass, because the others' collectives wait for it."""
        own = self.own_part(samples)
        return own if own.stop else slice(0, min(2, self._micro_batch or 2))

    def _is_in_short_batch(self, position: int) -> bool:
        size, micro_batch = self._budget.dataset_size, self._micro_batch
        return micro_batch is not None and position % size >= size - size % micro_batch

    def _cut_evenly(self, positions: list[int], order: m.Train, *, halves: bool) -> list[list[int]]:
        half = -(-len(positions) // 2) if halves else None
        asked = self._micro_batch and self._micro_batch * self._replica.parts
        known_to_fit = order.plan.largest_pass and order.plan.largest_pass * self._replica.workers
        limits = [len(positions), asked, known_to_fit, half]
        grain = self._budget.grain
        size = max(min(filter(None, limits), default=1) // grain, 1) * grain
        if self._budget.batch_norm_1d and self._micro_batch != 1:
            size = max(size, 2)
        parts = [positions[start : start + size] for start in range(0, len(positions), size)]
        if self._budget.batch_norm and size > 1 and len(parts) > 1 and len(parts[-1]) == 1:
            last = parts[-2] + parts[-1]  # BatchNorm cannot train on a lone sample.
            parts[-2:] = [last[:-2], last[-2:]] if size > 2 else [last]
        return parts

    def predict(self, first: list[int], order: m.Train, later: LaterBatches) -> Iterator[list[int]]:
        """Yields a micro-batch, and then those that will follow it in its epoch unless the job changes."""
        yield first
        parts = self._shared(order, later) if self._budget.order else self._repeated(first[0], order)
        yield from (part for part in parts if part[0] > first[0])

    def _repeated(self, position: int, order: m.Train) -> Iterator[list[int]]:
        size = self._budget.epoch_size
        end = (position // size + 1) * size  # With effective samples, positions go beyond the epoch's size.
        for shift in itertools.count(0, max(1, sum(order.sizes))):
            for spans in order.steps:
                for part in self.cut([position + shift for position in positions_in(spans)], order):
                    if part[-1] >= end:
                        return
                    yield part

    def _shared(self, order: m.Train, later: LaterBatches) -> Iterator[list[int]]:
        for spans in order.steps:
            yield from self.cut(positions_in(spans), order)
        workers = order.membership.replicas
        order = replace(order, plan=replace(order.plan, largest_pass=None))
        for batch in later(max(start for spans in order.steps for start, _ in spans)):
            parts = share_batch([batch], workers, self._budget, roomy=order.plan.batch_size >= 2 * workers)
            yield from self.cut(positions_in(parts[order.worker]), order)
