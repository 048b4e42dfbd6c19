"""Reads one shard forwards, in its shuffled order."""

import time
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple, Protocol

from shoal.trainers.data.streams.order import Visit, shuffled
from shoal.trainers.data.streams.shards import Shards
from shoal.trainers.seeds import RandomState, preserving_random_state, seed_all

_SHORTEST_READING_S = 0.01
"""Swapping the global generators takes as long as reading hundreds of small samples."""


class Reading(NamedTuple):
    """All that a stream needs to know, in whichever process it runs."""

    visit: Visit
    shuffle: bool
    shard_index: int
    local_path: str | None
    """The copy of a shard that is on S3."""


class Piece(NamedTuple):
    """Consecutive samples of a shard."""

    start: int
    end: int
    samples: list[Any]
    is_last: bool
    file_is_read: bool
    """`read` has ended, and any samples that remain are in the buffer."""


class Stream(Protocol):
    def ask(self, start: int, end: int) -> None:
        """Says which samples are wanted. Those before `start` may be skipped."""

    def next_piece(self) -> Piece: ...

    def close(self) -> None: ...


class LocalStream:
    """`read` has global generators of its own, as if it ran alone in a process that was seeded for it."""

    def __init__(self, shards: Shards, reading: Reading) -> None:
        buffer_seed, self._read_seed = reading.visit.seeds()
        self._samples = self._read_file(shards, reading)
        if reading.shuffle:
            self._samples = shuffled(self._samples, shards.buffer, buffer_seed)
        self.name = shards.describe(reading.shard_index)
        self._most_ahead = shards.buffer
        self._generators: RandomState | None = None
        self._start = self._end = self.position = 0
        self._file_is_read = False
        self._failure: Exception | None = None

    def ask(self, start: int, end: int) -> None:
        self._start, self._end = start, end

    def next_piece(self) -> Piece:
        if self._failure:  # A generator that has failed would seem to have ended.
            raise self._failure
        with preserving_random_state():
            if self._generators:
                self._generators.restore()
            else:
                seed_all(self._read_seed)
            piece = self._read_piece()
            self._generators = RandomState()
        self.position = piece.end
        return piece

    def close(self) -> None:
        self._samples = iter(())

    def _read_piece(self) -> Piece:
        start = self.position + _skip(self._samples, max(0, self._start - self.position))
        wanted, began_s = max(1, self._end - start), time.perf_counter()
        samples = list(islice(self._samples, wanted))
        spent_s = time.perf_counter() - began_s + 1e-9
        ahead = min(self._most_ahead, max(0, int(wanted * (_SHORTEST_READING_S / spent_s - 1))))
        samples += islice(self._samples, ahead)
        return Piece(start, start + len(samples), samples, len(samples) < wanted + ahead, self._file_is_read)

    def _read_file(self, shards: Shards, reading: Reading) -> Iterator[Any]:
        index = reading.shard_index
        try:
            yield from shards.samples_of(
                index, reading.local_path or shards.paths[index], reading.visit.pass_number
            )
        except Exception as error:
            self._failure = error
            raise
        self._file_is_read = True


def _skip(samples: Iterator[Any], count: int) -> int:
    """Returns how many there were."""
    last = deque(enumerate(islice(samples, count), start=1), maxlen=1)
    return last[0][0] if last else 0
