"""The ledger for a stream of shards, whose lengths are found by reading them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from shoal.protocol.ledger.stream import StreamLedger
from shoal.protocol.progress import Budget, Progress, ShardOrder, Span, StreamProgress
from shoal.protocol.spans import PASS, SEGMENT, count, cut, segment_of, share


class _Batch(NamedTuple):
    spans: list[Span]
    after: StreamProgress
    """Where the stream stands once the batch has been taken."""


def _next_batch(stream: StreamProgress, ends: Mapping[int, int], order: ShardOrder, size: int) -> _Batch:
    """Takes an equal part of a batch from each open shard. It is short only at the end of the pass.

    When a shard ends, the next takes its place in the batch, so a worker's part comes from the same places
    step after step. A shard whose end is not in `ends` is taken to go on. Checkpoints depend on this order.
    Shards and their ends are given as positions, which `spans.py` explains.
    """
    unopened, shards, samples = stream.unopened, stream.measured_shards, stream.measured_samples

    def open_next() -> Span | None:
        nonlocal unopened
        if unopened % PASS == order.shards * SEGMENT:
            return None
        unopened += SEGMENT
        return unopened - SEGMENT, unopened - 1

    places: list[Span | None] = list(stream.open) or [open_next() for _ in range(order.interleave)]
    taken: list[list[Span]] = [[] for _ in places]
    while size and (active := [index for index, place in enumerate(places) if place]):
        each, extra = divmod(size, len(active))
        for number, index in enumerate(active):
            wanted = each + (number < extra)
            while wanted and (place := places[index]):
                start, end = place[0], ends.get(segment_of(place[0]), place[1])
                if got := min(wanted, end - start):
                    taken[index].append((start, start + got))
                    wanted, size = wanted - got, size - got
                places[index] = open_next() if wanted else (start + got, end)
                if wanted and start < PASS:
                    shards, samples = shards + 1, samples + end % SEGMENT
    still_open = [place for place in places if place]
    after = replace(
        stream, unopened=unopened, open=still_open, measured_shards=shards, measured_samples=samples
    )
    return _Batch([span for spans in taken for span in spans], after)


class ShardLedger(StreamLedger):
    """It holds a few spans for each open shard, however long the stream is."""

    def __init__(self, budget: Budget, progress: Progress | None, order: ShardOrder) -> None:
        super().__init__(budget, progress)
        self._order = order
        self._reached: dict[int, int] = {}
        """For each shard, by its first position: the position up to which it is known to go."""
        self._ends: dict[int, int] = {}
        """The same, for those that are known to end there."""
        for start, end in self._stream.open:
            if end % SEGMENT != SEGMENT - 1:
                self.note_scouted([(start, end + 1)], [end])

    @property
    def epoch_size(self) -> int:
        """Until a pass is over, it is estimated from the shards that have ended."""
        stream, batch_size = self._stream, self.budget.batch_size
        if self.budget.steps_per_epoch or not stream.measured_shards:
            return self.budget.epoch_size
        size = stream.measured_samples * self._order.shards // stream.measured_shards
        if self._order.drop_last:
            size -= size % batch_size
        return size if self.epoch else max(size, self._least_samples)

    @property
    def open_segments(self) -> list[int]:
        known = {segment_of(start) for start, _ in self.pending + self._stream.open}
        return sorted(known | {shard for shard in self._reached if shard >= self._stream.unopened})

    def note_scouted(self, asked: list[Span], reached: list[int]) -> None:
        for (start, end), position in zip(asked, reached, strict=True):
            shard = segment_of(start)
            self._reached[shard] = max(position, self._reached.get(shard, shard))
            if position < end:
                self._ends[shard] = position

    @property
    def _expected_total(self) -> int:
        return self.budget.samples or self.budget.length * self.epoch_size

    def _room(self) -> float:
        if not self.budget.steps_per_epoch:
            return super()._room()
        size = min(self.epoch_size, self.budget.samples - self.epoch * self.epoch_size)
        return max(size, 0) - self._dealt - count(self.pending)

    def _requeued(self, spans: list[Span]) -> list[Span]:
        return spans + self.pending

    def _holds_more_than(self, steps: int, batch_size: int) -> bool:
        return count(self.pending) > steps * (batch_size + self.budget.batch_norm)

    def _queue_step(self) -> bool:
        spans, after = self._upcoming()
        if any(end > self._reached.get(segment_of(start), 0) for start, end in spans):
            return False
        short = count(spans) < self.budget.batch_size
        if short and self._passes_run_on:
            self._fail_as_empty()
        if not (short and self._order.drop_last):
            self.pending += cut(spans, int(min(self._room(), self.budget.batch_size)))[0]
        self._stream, self._pass_over = after, short
        if len(self._reached) > len(after.open):
            self._forget_closed_shards()
        return True

    def _upcoming(self) -> _Batch:
        """The next batch. If passes run on, it goes on into the next one, if there is data at all."""
        size = self.budget.batch_size
        spans, after = _next_batch(self._stream, self._ends, self._order, size)
        while self._passes_run_on and count(spans) < size:
            spans = [] if self._order.drop_last else spans
            fresh = replace(after, unopened=(after.unopened // PASS + 1) * PASS)
            more, after = _next_batch(fresh, self._ends, self._order, size - count(spans))
            spans += more
            if count(more) < (size if self._order.drop_last else 1):
                break
        return _Batch(spans, after)

    def _to_scout(self, steps: int, workers: int) -> list[list[Span]]:
        """Each worker scouts the shards that its part of the next batch would come from."""
        spans, after = self._upcoming()
        ahead = steps * -(-self.budget.batch_size // max(1, len(after.open)))
        wanted: dict[int, Span] = {}
        for start, end in sorted(self.pending + spans):
            first = wanted.get(shard := segment_of(start), (start, end))[0]
            wanted[shard] = (first, end + ahead)
        # Samples that were given back have shifted the steps against the batches.
        head, tail = cut(spans, -count(self.pending) % self.budget.batch_size)
        parts = share(tail + head, workers)
        return [
            [wanted[shard] for shard in sorted({segment_of(start) for start, _ in part})] for part in parts
        ]

    def _forget_closed_shards(self) -> None:
        stream = self._stream
        still_open = {segment_of(start) for start, _ in stream.open}
        for shard in [one for one in self._reached if one < stream.unopened and one not in still_open]:
            del self._reached[shard]
            self._ends.pop(shard, None)

    def _fail_as_empty(self) -> None:
        too_few = "has fewer samples than one batch, and drop_last is set"
        self.failure = f"The stream {too_few if self._order.drop_last else 'is empty: no shard has a sample'}"
