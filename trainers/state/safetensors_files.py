"""Writes a safetensors file whose frozen tensors are cut out, to be put back as it is read.

A safetensors file is the length of its header, in 8 bytes; the header, which is JSON and gives each tensor's
place; and the tensors' bytes, without gaps. The frozen tensors come first.
"""

import hashlib
import io
import json
import re
import tempfile
from collections.abc import Hashable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import safetensors.torch
import torch
from torch import Tensor

from shoal.storage.shards import Piece, StoredTensor, encode_header

_CHUNK_BYTES = 1 << 20
_USUAL_TYPES = r"bool|u?int(8|16|32|64)|b?float\d\w*|complex64"


def fits_safetensors(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and _holds_type(value.dtype)


def content_of(tensor: Tensor) -> memoryview:
    """The bytes of a contiguous tensor in host memory, without a copy."""
    return tensor.view(-1).view(torch.uint8).numpy().data if tensor.numel() else memoryview(b"")


def describe(dtype: torch.dtype, shape: Sequence[int], pieces: list[Piece]) -> StoredTensor:
    probe = _probe(dtype)
    return StoredTensor(
        dtype=probe["dtype"],
        item_bytes=dtype.itemsize,
        values_per_item=probe["shape"][0],
        shape=tuple(shape),
        pieces=pieces,
    )


@cache
def torch_type(name: str) -> torch.dtype:
    """The type that safetensors gives this name."""
    # torch warns when a tensor of one of its other types is made.
    usual = [getattr(torch, one) for one in dir(torch) if re.fullmatch(_USUAL_TYPES, one)]
    held = [one for one in usual if isinstance(one, torch.dtype) and _holds_type(one)]
    return next(one for one in held if _probe(one)["dtype"] == name)


def torch_shape(dtype: torch.dtype, shape: Sequence[int]) -> tuple[int, ...]:
    """The shape of a tensor to which a safetensors file gives this one."""
    return *shape[:-1], *(last // _probe(dtype)["shape"][0] for last in shape[-1:])


def write_whole(tensors: dict[str, Tensor], path: Path) -> None:
    safetensors.torch.save_file(tensors, path, metadata={"format": "pt"})


class PartWriter:
    """Remembers the checksum up to the end of the frozen tensors, which is the same from save to save."""

    def __init__(self) -> None:
        self._start: Hashable = None
        self._start_hash = hashlib.sha256()

    def write(self, own: dict[str, Tensor], frozen: dict[str, Tensor], identity: Hashable, path: Path) -> str:
        """Returns the checksum of the whole file. `identity` stands for the frozen tensors' values."""
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            write_whole(own, own_file := Path(folder, "own"))
            with own_file.open("rb") as source, path.open("wb") as target:
                header = _header_with(frozen, _read_header(source))
                checksum = self._hash_of_start(header, frozen, identity)
                target.write(header)
                while chunk := source.read(_CHUNK_BYTES):
                    checksum.update(chunk)
                    target.write(chunk)
        return checksum.hexdigest()

    def _hash_of_start(self, header: bytes, frozen: dict[str, Tensor], identity: Hashable) -> "hashlib._Hash":
        if self._start != (header, identity):
            checksum = hashlib.sha256(header)
            for tensor in frozen.values():
                checksum.update(content_of(tensor))
            self._start, self._start_hash = (header, identity), checksum
        return self._start_hash.copy()


def _header_with(frozen: dict[str, Tensor], own_header: dict[str, Any]) -> bytes:
    header, end = {"__metadata__": own_header.pop("__metadata__")}, 0
    for name, tensor in frozen.items():
        probe = _probe(tensor.dtype)  # For a packed type, the file counts several values in each element.
        shape = [*tensor.shape[:-1], tensor.shape[-1] * probe["shape"][0]]
        header[name] = {"dtype": probe["dtype"], "shape": shape, "data_offsets": [end, end + tensor.nbytes]}
        end += tensor.nbytes
    for name, entry in own_header.items():
        header[name] = entry | {"data_offsets": [end + offset for offset in entry["data_offsets"]]}
    return encode_header(header)


def _read_header(file: BinaryIO) -> dict[str, Any]:
    header: dict[str, Any] = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    return header


@cache
def _probe(dtype: torch.dtype) -> Any:
    """How safetensors describes one element of this type."""
    content = safetensors.torch.save({"probe": torch.empty(1, dtype=dtype, device="cpu")})
    return _read_header(io.BytesIO(content))["probe"]


@cache
def _holds_type(dtype: torch.dtype) -> bool:
    """safetensors cannot hold some types, such as complex128, and has no list of those that it can."""
    try:
        safetensors.torch.load(safetensors.torch.save({"probe": torch.empty(1, dtype=dtype, device="cpu")}))
    except Exception:
        return False
    return True
