"""The samples of one shard that a worker holds."""

from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from shoal.trainers.data.streams.stream import Piece, Stream


class OpenShard:
    """Gives any range of samples, though a stream only goes forwards: for an earlier one it starts again.

    `open_stream` puts whatever keeps the shard's file in the cache on the stack that it is given.
    """

    def __init__(self, name: str, open_stream: Callable[[ExitStack], Stream]) -> None:
        self._name, self._open_stream = name, open_stream
        self._file = ExitStack()
        self._length: int | None = None
        self._pieces: deque[Piece] = deque()
        self._open()

    def ask(self, start: int, end: int) -> None:
        """Lets a loader process begin on these samples."""
        if end > self._position and self._position != self._length:
            self._stream.ask(start, end)

    def hold(self, start: int, end: int) -> int:
        """Reads these samples, if they are not held yet. Returns `end`, or the length if that is less."""
        start = min(start, end - 1)  # Even an empty range has to find out whether the shard gets so far.
        while (missing := self._first_missing(max(0, start))) < self._within_length(end):
            if missing < self._position:
                self.close()
                self._open()
            else:
                self._stream.ask(missing, end)
                self._add(self._stream.next_piece())
        return self._within_length(end)

    def take(self, start: int, end: int) -> list[Any]:
        """Returns these samples, and lets go of them and of those before them."""
        pieces = self._pieces
        if pieces and (first := pieces[0]).start <= start and end < first.end:  # Nearly every step's case.
            return first.samples[start - first.start : end - first.start]
        if self.hold(start, end) < end:
            raise self._changed(f"has {self._length} samples, and earlier it had at least {end}")
        samples = []
        while pieces and (first := pieces[0]).start < end:
            samples += first.samples[max(0, start - first.start) : end - first.start]
            if first.end > end:
                break
            pieces.popleft()
        return samples

    def close(self) -> None:
        self._stream.close()
        self._file.close()
        self._pieces.clear()

    def _open(self) -> None:
        self._stream = self._open_stream(self._file)
        self._position = 0
        self.file_is_read = False

    def _add(self, piece: Piece) -> None:
        if piece.samples:
            self._pieces.append(piece)
        self._position, self.file_is_read = piece.end, piece.file_is_read
        if piece.file_is_read:
            self._file.close()
        if self._length is None:
            self._length = piece.end if piece.is_last else None
        elif piece.end > self._length or (piece.is_last and piece.end < self._length):
            raise self._changed(f"no longer has {self._length} samples")

    def _first_missing(self, offset: int) -> int:
        for piece in self._pieces:
            if piece.start <= offset < piece.end:
                offset = piece.end
        return offset

    def _within_length(self, end: int) -> int:
        return end if self._length is None else min(end, self._length)

    def _changed(self, how: str) -> RuntimeError:
        return RuntimeError(
            f"The data must be the same each time it is read, and on every node, but {self._name} {how}"
        )
