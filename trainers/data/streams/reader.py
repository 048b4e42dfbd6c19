"""Turns positions in a stream of shards into samples. Every process gets the same ones."""

import gc
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from shoal.trainers.data.streams.files import ShardFiles
from shoal.trainers.data.streams.fingerprint import ShardsFingerprint
from shoal.trainers.data.streams.open_shard import OpenShard
from shoal.trainers.data.streams.order import Visit
from shoal.trainers.data.streams.paths import is_on_s3
from shoal.trainers.data.streams.processes import ReadingProcess
from shoal.trainers.data.streams.shards import Shards
from shoal.trainers.data.streams.stream import LocalStream, Reading, Stream

_OBJECTS_PER_COLLECTION = 20_000


class ShardSpan(NamedTuple):
    pass_number: int
    place: int
    """The shard's place in that pass's order of shards."""
    start: int
    """With `end`, offsets in the shard's shuffled order."""
    end: int


class ShardReader:
    """With `processes` it forks, so it must be made before the worker has any thread or socket.

    `interleave` is the number of shards that the ledger keeps open, if that is fewer than the script allows.
    """

    def __init__(
        self, shards: Shards, *, shuffle: bool, processes: int, interleave: int | None = None
    ) -> None:
        self._interleave = interleave or shards.interleave
        self._shards, self._shuffle = shards, shuffle
        self._opener = _Opener(shards, shuffle, processes)
        self._reads_ahead = processes > 0
        self._open: dict[tuple[int, int, int], OpenShard] = {}
        self._guessed: set[Visit] = set()
        """The shards that were opened ahead, and that nobody has asked for yet."""

    def scout(self, seed: int, spans: list[ShardSpan], still_open: Collection[tuple[int, int]]) -> list[int]:
        """Reads and holds these samples, and returns where each span ends: early, if its shard does.

        `still_open` has the pass and place of every shard that may yet be read. The others are closed.
        """
        visits = [Visit(seed, span.pass_number, span.place) for span in spans]
        self._close_all_but({*visits, *(Visit(seed, *shard) for shard in still_open)})
        self._guessed.difference_update(visits)
        self._opener.fetch_ahead([visit for visit in dict.fromkeys(visits) if visit not in self._open])
        in_order = sorted(zip(visits, spans, strict=True))
        if self._reads_ahead:
            for visit, span in in_order:
                self._shard(visit).ask(span.start, span.end)
        with _collecting_garbage_seldom():
            ends = {span: self._shard(visit).hold(span.start, span.end) for visit, span in in_order}
        if self._reads_ahead:
            self._read_ahead(in_order)
        return [ends[span] for span in spans]

    def take(self, seed: int, spans: list[ShardSpan]) -> list[Any]:
        """The samples of these spans, in order. They need not have been scouted."""
        samples = []
        for pass_number, place, start, end in spans:
            shard = self._open.get((seed, pass_number, place)) or self._shard(Visit(seed, pass_number, place))
            samples += shard.take(start, end)
        return samples

    def fingerprint(self) -> ShardsFingerprint:
        return ShardsFingerprint(self._shards, self._shuffle)

    def _shard(self, visit: Visit) -> OpenShard:
        if visit not in self._open:
            name = self._shards.describe(self._opener.index_of(visit))
            self._open[visit] = OpenShard(name, partial(self._opener.open, visit))
            self._opener.fetch_ahead(self._likely_successors(visit))
        return self._open[visit]

    def _likely_successors(self, visit: Visit) -> list[Visit]:
        """Shards of one length end in the order in which they began, and each is replaced by the next."""
        place = visit.place + self._interleave
        return [visit._replace(place=place)] if place < len(self._shards.paths) else []

    def _read_ahead(self, scouted: list[tuple[Visit, ShardSpan]]) -> None:
        """Guesses that the next two scouts will each go as far again."""
        ranges: dict[Visit, tuple[int, int]] = {}
        for visit, span in scouted:
            ranges[visit] = ranges.get(visit, (span.start,))[0], span.end
        for ahead in (1, 2):
            for visit, (start, end) in ranges.items():
                self._open[visit].ask(end, end + ahead * (end - start))
        # While a buffer empties, its process has nothing to read, and can fill the next shard's.
        for visit in [visit for visit in ranges if self._open[visit].file_is_read]:
            for successor in self._likely_successors(visit):
                if successor not in self._open and self._opener.is_at_hand(successor):
                    self._shard(successor).ask(0, 1)
                    self._guessed.add(successor)

    def _close_all_but(self, wanted: set[Visit]) -> None:
        newest = max(wanted, default=None)
        self._guessed = {visit for visit in self._guessed if newest and visit > newest}
        for key in self._open.keys() - wanted - self._guessed:
            self._open.pop(key).close()


@contextmanager
def _collecting_garbage_seldom() -> Iterator[None]:
    """Samples that pile up would make Python search all of torch's objects for garbage, again and again."""
    if not 0 < (usual := gc.get_threshold()[0]) < _OBJECTS_PER_COLLECTION:
        yield  # The script has seen to it, or another thread has.
        return
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    try:
        yield
    finally:
        gc.set_threshold(usual)


class _Opener:
    """Finds a visit's shard, fetches it, and starts a stream here or in the least busy loader process."""

    def __init__(self, shards: Shards, shuffle: bool, processes: int) -> None:
        self._shards, self._shuffle = shards, shuffle
        self._processes = [ReadingProcess(shards) for _ in range(processes)]
        self._files = ShardFiles(shards.paths)

    def index_of(self, visit: Visit) -> int:
        return visit.shuffled_index(len(self._shards.paths)) if self._shuffle else visit.place

    def fetch_ahead(self, visits: list[Visit]) -> None:
        self._files.fetch_ahead(map(self.index_of, visits))

    def is_at_hand(self, visit: Visit) -> bool:
        return not self._files.is_fetching(self.index_of(visit))

    def open(self, visit: Visit, in_use: ExitStack) -> Stream:
        index = self.index_of(visit)
        path = in_use.enter_context(self._files.local(index))
        reading = Reading(visit, self._shuffle, index, path if is_on_s3(self._shards.paths[index]) else None)
        if not self._processes:
            return LocalStream(self._shards, reading)
        return min(self._processes, key=lambda process: len(process.streams)).open(reading)
