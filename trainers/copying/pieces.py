"""Cuts a state's tensors into pieces, which are what is compared and sent."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

PIECE_ELEMENTS = 1 << 20

# torch's type stubs leave out the signatures of streams.
cuda: Any = torch.cuda

Piece = tuple[str, int]
"""The path of a tensor in the state, and the number of a piece of it."""
Pieces = dict[Piece, Tensor]
"""Each piece's bytes, in the memory of its tensor."""


def is_plain(tensor: Tensor) -> bool:
    """Whether its memory holds its values and nothing else is needed, unlike a sparse or a quantised one."""
    special = tensor.is_quantized or tensor.is_nested or tensor.is_meta or tensor.is_conj() or tensor.is_neg()
    return type(tensor) is Tensor and tensor.layout == torch.strided and not special


def is_dense(tensor: Tensor) -> bool:
    """Whether it fills one stretch of memory, in whatever order of its dimensions."""
    return tensor.permute(sorted(range(tensor.ndim), key=lambda dim: -tensor.stride()[dim])).is_contiguous()


def cut(path: str, tensor: Tensor) -> Pieces:
    """The tensor must be dense. Pieces count elements, so a parameter and its moments are cut alike."""
    if not tensor.numel():
        return {}
    content = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    parts = torch.split(content, PIECE_ELEMENTS * tensor.element_size())
    return {(path, number): part for number, part in enumerate(parts)}


def checksums(pieces: Iterable[Tensor]) -> list[int]:
    """Each is computed where its piece lies, with one wait for the device."""
    pieces = list(pieces)
    on_device = iter(weighted_sums([piece for piece in pieces if not piece.is_cpu]))
    return [xxh3_64_intdigest(piece.numpy().data) if piece.is_cpu else next(on_device) for piece in pieces]


def weighted_sums(pieces: list[Tensor]) -> list[int]:
    """Each word has a weight of its own. In a plain sum, rounding up here and down there would cancel."""
    if not pieces:
        return []
    words = [one.view(torch.int32) if not (len(one) | one.storage_offset()) % 4 else one for one in pieces]
    weights = torch.arange(1, max(map(len, words)) + 1, device=words[0].device).mul_(0x2545F4914F6CDD1D)
    weights.bitwise_xor_(weights >> 29).mul_(0x5851F42D4C957F2D).bitwise_or_(1)
    sums: list[int] = torch.stack([(one * weights[: len(one)]).sum() for one in words]).tolist()
    return sums


def finish_kernels(device: torch.device) -> None:
    """Call it before other threads use tensors that this one has been computing with."""
    if device.type == "cuda":
        cuda.current_stream(device).synchronize()


def own_stream(device: torch.device) -> AbstractContextManager[object]:
    """Keeps a thread's copies from queueing among the training's kernels."""
    if device.type != "cuda":
        return nullcontext()
    stream = _copying_stream(device)
    cuda.set_device(stream.device)  # Or leaving the stream would open a context on the first device.
    return cuda.stream(stream)  # type: ignore[no-any-return]


@cache
def _copying_stream(device: torch.device) -> Any:
    """torch deals out 32 streams of each priority in turn, and NCCL's have the ordinary one.

    So one new stream after another would come round to that of a collective which is waiting for the taker.
    """
    return cuda.Stream(device, priority=-1)
