"""Keeps one copy of each frozen tensor, so that a save need not copy, hash or upload it again."""

import hashlib
import io
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cache, cached_property

import torch
from torch import Tensor

from shoal.storage.frozen import FrozenStore
from shoal.storage.shards import ALIGNMENT
from shoal.storage.stores import FileVersion
from shoal.trainers.state.safetensors_files import content_of, fits_safetensors
from shoal.trainers.step.model_state import memory_of

_LEAST_TENSOR_BYTES = 16 << 10
"""A smaller tensor is not worth a file, and a request, of its own."""
_LEAST_TOTAL_BYTES = 1 << 20
"""A model with less than this frozen keeps plain checkpoints."""
_ROW = 2048
_ROWS_AT_ONCE_ON_CPU, _ROWS_AT_ONCE_ON_GPU = 32, 4096


@dataclass(eq=False)
class FrozenCopy:
    """A frozen tensor's value, in host memory. It is never written to, so any thread may read it."""

    tensor: Tensor
    verified: FileVersion | None = None
    """The version of its stored file that is known to be intact."""

    @cached_property
    def checksum(self) -> str:
        return hashlib.sha256(content_of(self.tensor)).hexdigest()


class FrozenCopies:
    """A script may change a tensor that it does not train, such as a teacher's, so each is checked anew."""

    def __init__(self) -> None:
        self._fingerprints: dict[str, Hashable] = {}
        self._copies: dict[Hashable, FrozenCopy] = {}

    def refresh(self, frozen: dict[str, Tensor]) -> dict[Hashable, FrozenCopy]:
        """Returns the copies of the tensors that are to be stored apart, by `memory_of` the originals.

        One that has changed since the last call is left out, since it will probably change again.
        """
        large = {name: tensor for name, tensor in frozen.items() if _can_be_apart(tensor)}
        before, self._fingerprints = self._fingerprints, {name: fingerprint(large[name]) for name in large}
        steady = {name: now for name, now in self._fingerprints.items() if before.get(name, now) == now}
        distinct = {now: large[name] for name, now in steady.items()}
        if sum(tensor.nbytes for tensor in distinct.values()) < _LEAST_TOTAL_BYTES:
            self._copies = {}
            return {}
        self._copies = {
            now: self._copies.get(now) or FrozenCopy(tensor.to("cpu", copy=True).contiguous())
            for now, tensor in distinct.items()
        }
        return {memory_of(large[name]): self._copies[now] for name, now in steady.items()}


def ensure_stored(store: FrozenStore, copies: Iterable[FrozenCopy]) -> None:
    """Stores the tensors that are missing or damaged. A file that another worker wrote is read back once."""
    listing = store.listing()
    unverified = [one for one in copies if one.verified is None or one.verified != listing.get(one.checksum)]
    for copy in unverified:
        if not store.is_intact(copy.checksum):
            store.put(copy.checksum, io.BytesIO(content_of(copy.tensor)))
    if unverified:
        listing = store.listing()
        for copy in unverified:
            copy.verified = listing.get(copy.checksum)


def fingerprint(tensor: Tensor) -> Hashable:
    """Stands for a tensor's value. It is computed where the tensor lies, which needs no copy to the host.

    torch's own count of changes misses edits through `.data`, and a plain sum misses a shuffle or a change of
    signs. So each row of 32-bit words is summed with random 64-bit factors. A changed row keeps its sum with
    a probability of at most 2^-32.
    """
    flat = tensor.contiguous().view(-1)
    words = (flat.clone() if flat.data_ptr() % 4 else flat).view(torch.int32)
    factors, whole = _factors(tensor.device), len(words) - len(words) % _ROW
    at_once = _ROWS_AT_ONCE_ON_CPU if tensor.is_cpu else _ROWS_AT_ONCE_ON_GPU
    parts = [*torch.split(words[:whole].view(-1, _ROW), at_once), words[whole:].unsqueeze(0)]
    sums = torch.cat([part.long().mul_(factors[: part.shape[1]]).sum(dim=1) for part in parts])
    return tensor.dtype, tensor.shape, hashlib.blake2b(content_of(sums.cpu())).digest()


@cache
def _factors(device: torch.device) -> Tensor:
    random_bytes = bytearray(hashlib.shake_128(b"factors").digest(8 * _ROW))
    return torch.frombuffer(random_bytes, dtype=torch.int64).to(device)


def _can_be_apart(tensor: Tensor) -> bool:
    plain = type(tensor) is Tensor and fits_safetensors(tensor)
    return plain and tensor.nbytes >= _LEAST_TENSOR_BYTES and tensor.nbytes % ALIGNMENT == 0
