"""Short hashes of the parts of a worker's state, by which workers are compared."""

import hashlib

import torch
from torch import Tensor

from shoal.trainers.sharding.tensors import local
from shoal.trainers.state.encoding import Tree, encode

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def digests(parts: Tree, device: torch.device) -> dict[str, str]:
    """Tensors are summed where they lie, so a GPU is waited for once and copies nothing to the host.

    Of a DTensor only this worker's shard counts.
    """
    sums: list[Tensor] = []

    def summed(_path: str, tensor: Tensor) -> object:
        sums.extend(total.to(device) for total in _checksums(local(tensor)))
        return tensor.dtype, tensor.shape

    outlines, ends = {}, {}
    for name, part in parts.items():
        # Encoding twice also reaches the tensors that arrays have become.
        outlines[name], ends[name] = repr(encode(encode(part, name), name, summed)), len(sums)
    totals = torch.stack(sums).tolist() if sums else []
    found, start = {}, 0
    for name, outline in outlines.items():
        found[name] = hashlib.blake2b(
            f"{outline}{totals[start : ends[name]]}".encode(), digest_size=8
        ).hexdigest()
        start = ends[name]
    return found


def _checksums(tensor: Tensor) -> list[Tensor]:
    """Sums of the bits, which are exact on any device. The second also notices a shuffle."""
    if tensor.is_quantized:
        tensor = tensor.int_repr()
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor.to_dense()).reshape(-1)
    bits = flat.view(_INTEGERS[flat.element_size()])
    kind = torch.int64 if bits.dtype == torch.int64 else torch.int32
    return [part.sum(dtype=kind).long() for part in (bits, bits[::7])]
