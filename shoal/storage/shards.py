"""The tensors of a sharded checkpoint, which lie in pieces in the files of several workers.

Nothing here needs torch, so the server can join the pieces into one safetensors file as it sends it.
"""

import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any, BinaryIO, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, TypeAdapter

from shoal.storage.checkpoints import WEIGHTS_INDEX, CheckpointStore, DamagedCheckpoint, Manifest, MissingFile

ALIGNMENT = 8
"""Readers map a safetensors file into memory, so a tensor may need to begin at a multiple of this."""
_BAND_BYTES = 8 << 20


class Piece(NamedTuple):
    """A box within a tensor. Its bytes lie together in a file, row by row."""

    file: str
    start: int
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    sha256: str | None
    """None if only the whole file has a checksum."""


class StoredTensor(BaseModel):
    dtype: str
    """As safetensors names it."""
    item_bytes: int
    values_per_item: int = 1
    """Of a packed type, such as pairs of 4-bit floats, safetensors counts values, and torch items."""
    shape: tuple[int, ...]
    pieces: list[Piece]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.item_bytes


Index = dict[str, StoredTensor]
INDEX = TypeAdapter(Index)


def read_index(store: CheckpointStore, manifest: Manifest, file: str) -> Index:
    return INDEX.validate_json(store.get(manifest, file))


def safetensors_header(tensors: Index, metadata: dict[str, str]) -> bytes:
    """What precedes the bytes of these tensors, if they follow in this order."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"} | metadata}
    end = 0
    for name, tensor in tensors.items():
        shape = [*tensor.shape[:-1], *(last * tensor.values_per_item for last in tensor.shape[-1:])]
        header[name] = {"dtype": tensor.dtype, "shape": shape, "data_offsets": [end, end + tensor.nbytes]}
        end += tensor.nbytes
    return encode_header(header)


def encode_header(header: dict[str, Any]) -> bytes:
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % ALIGNMENT)
    return len(text).to_bytes(8, "little") + text


def rows_per_band(sizes: Sequence[int], item_bytes: int) -> int:
    """Tensors are read a band of rows at a time, so that a large one needs little memory."""
    return max(1, _BAND_BYTES // max(1, math.prod(sizes[1:]) * item_bytes))


class PieceFiles(ExitStack):
    """Opens each of a checkpoint's files when a piece first needs it, and keeps it open."""

    def __init__(self, store: CheckpointStore, manifest: Manifest) -> None:
        super().__init__()
        self._store, self._manifest = store, manifest
        self._open: dict[str, BinaryIO] = {}

    def __enter__(self) -> Self:
        return self

    def read(self, file: str, start: int, size: int) -> bytes:
        try:
            if file not in self._open:
                self._open[file] = self.enter_context(self._store.open(self._manifest, file))
        except FileNotFoundError as error:
            raise MissingFile(f"{file} is missing") from error
        source = self._open[file]
        # Seeking past the end is an OSError on S3, which would pass for an outage.
        if start + size > self._size_of(file):
            raise DamagedCheckpoint(f"{file} has been cut short")
        source.seek(start)
        return source.read(size)

    def _size_of(self, file: str) -> int:
        size: int = self._open[file].raw.size()  # type: ignore[attr-defined]
        return size


class PieceReader:
    """Reads a piece's rows in order, and checks its checksum as it reads the last."""

    def __init__(self, files: PieceFiles, piece: Piece, item_bytes: int, first_row: int = 0) -> None:
        self._files, self._piece, self._row = files, piece, first_row
        self._rows, *row_shape = piece.sizes or (1,)
        self._row_shape = [*row_shape, item_bytes]
        self._checksum = hashlib.sha256()

    def read(self, rows: int) -> NDArray[np.uint8]:
        """The array has one more dimension than the tensor, for each element's bytes."""
        piece, row_bytes = self._piece, math.prod(self._row_shape)
        content = self._files.read(piece.file, piece.start + self._row * row_bytes, rows * row_bytes)
        self._row += rows
        if piece.sha256:
            self._checksum.update(content)
            if self._row == self._rows and self._checksum.hexdigest() != piece.sha256:
                raise DamagedCheckpoint(f"a tensor in {piece.file} does not match its checksum")
        return np.frombuffer(content, np.uint8).reshape(rows, *self._row_shape)


def whole_weights(store: CheckpointStore, manifest: Manifest) -> tuple[int, Iterator[bytes]]:
    """The size and the bytes of the weights as one file. Damage is raised before the last of the bytes."""
    index, stored = read_index(store, manifest, WEIGHTS_INDEX), store.sizes(manifest.name)
    for file in sorted({piece.file for tensor in index.values() for piece in tensor.pieces}):
        if stored.get(file) != (manifest.shards or {})[file]:
            raise DamagedCheckpoint(f"{file} is missing, or has the wrong size")
    header = safetensors_header(index, {})

    def chunks() -> Iterator[bytes]:
        yield header
        with PieceFiles(store, manifest) as files:
            for tensor in index.values():
                yield from _joined(files, tensor)

    return len(header) + sum(tensor.nbytes for tensor in index.values()), chunks()


def _joined(files: PieceFiles, tensor: StoredTensor) -> Iterator[bytes]:
    rows, *row_shape = tensor.shape or (1,)
    readers = [PieceReader(files, piece, tensor.item_bytes) for piece in tensor.pieces]
    step = rows_per_band(tensor.shape, tensor.item_bytes)
    for top in range(0, rows if tensor.nbytes else 0, step):
        band = np.empty([min(step, rows - top), *row_shape, tensor.item_bytes], np.uint8)
        for piece, reader in zip(tensor.pieces, readers, strict=True):
            (first, *offsets), (count, *sizes) = piece.offsets or (0,), piece.sizes or (1,)
            start, stop = max(first, top), min(first + count, top + len(band))
            if start < stop:
                across = [slice(offset, offset + size) for offset, size in zip(offsets, sizes, strict=True)]
                band[slice(start - top, stop - top), *across] = reader.read(stop - start)
        yield band.tobytes()
