"""Turns positions in a stream of shards into samples."""

from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any, NamedTuple

from shoal.trainers.data.shard_order import shard_at, shuffled
from shoal.trainers.data.shards import Shards


class ShardSpan(NamedTuple):
    pass_number: int
    place: int
    """The shard's place in that pass's order of shards."""
    start: int
    """With `end`, offsets in the shard's shuffled order."""
    end: int


class ShardsFingerprint:
    def __init__(self, shards: Shards) -> None:
        self._state = {"shards": len(shards.paths), "buffer": shards.buffer, "interleave": shards.interleave}

    def state_dict(self) -> dict[str, int]:
        return self._state

    def load_state_dict(self, state: dict[str, int]) -> None:
        if state != self._state:
            raise RuntimeError(f"This worker's shards are not the job's: {self._state}, not {state}")


class _OpenShard:
    def __init__(self, samples: Iterator[Any]) -> None:
        self.samples = samples
        self.first = 0
        self.held: list[Any] = []


class ShardReader:
    def __init__(self, shards: Shards, *, shuffle: bool, processes: int) -> None:
        self._shards, self._shuffle = shards, shuffle
        self._open: dict[tuple[int, int, int], _OpenShard] = {}

    def scout(self, seed: int, spans: list[ShardSpan], still_open: Collection[tuple[int, int]]) -> list[int]:
        """Reads these samples ahead, and returns where each span ends: early, if its shard does."""
        self._open = {key: shard for key, shard in self._open.items() if key[1:] in still_open}
        shards = [self._hold(seed, span) for span in spans]
        return [min(span.end, one.first + len(one.held)) for span, one in zip(spans, shards, strict=True)]

    def take(self, seed: int, spans: list[ShardSpan]) -> list[Any]:
        samples = []
        for span in spans:
            shard = self._hold(seed, span)
            if shard.first + len(shard.held) < span.end:
                raise RuntimeError("`read` must yield the same samples each time")
            samples += shard.held[span.start - shard.first : span.end - shard.first]
            del shard.held[: span.end - shard.first]
            shard.first = span.end
        return samples

    def fingerprint(self) -> ShardsFingerprint:
        return ShardsFingerprint(self._shards)

    def _hold(self, seed: int, span: ShardSpan) -> _OpenShard:
        key = (seed, span.pass_number, span.place)
        if key not in self._open or span.start < self._open[key].first:
            index = shard_at(len(self._shards.paths), *key) if self._shuffle else span.place
            samples = iter(self._shards.read(self._shards.paths[index]))
            if self._shuffle:
                samples = shuffled(samples, self._shards.buffer, hash(key) % 2**32)
            self._open[key] = _OpenShard(samples)
        shard = self._open[key]
        shard.held += islice(shard.samples, max(0, span.end - shard.first - len(shard.held)))
        return shard
