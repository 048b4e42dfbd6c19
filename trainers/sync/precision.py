"""Sums values over all blocks with 16 bits of each on the wire."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from shoal.trainers.sync.transport import Transport

_FP16_ROOM = 2.0**15


def sum_in_16_bits(values: Tensor, dtype: torch.dtype, transport: Transport) -> Tensor:
    """Returns the sum in the values' own precision. Every block gets the same bits."""
    if dtype != torch.float16:
        return _sum_rounded(values.to(dtype), transport).to(values.dtype)
    # Values are weighted by samples or tokens, which can take them out of fp16's range.
    transport.all_reduce(bound := torch.linalg.vector_norm(values, torch.inf).view(1))
    bound = bound.clamp_(min=1e-30)
    scale = bound.frexp().mantissa / bound * _FP16_ROOM  # A power of two, which rounds nothing.
    return _sum_rounded((values * scale).to(dtype), transport).to(values.dtype).div_(scale)


def _sum_rounded(values: Tensor, transport: Transport) -> Tensor:
    """An all-reduce would round after each block's term, and lose those that are under 1/256 of the sum.

    So each block adds up one part in fp32, which is rounded once and passed round. That sends no more.
    """
    if transport.size == 2:
        transport.all_reduce(values)
        return values
    terms = transport.all_to_all(pad(values, (0, -len(values) % transport.size)))
    part = terms.view(transport.size, -1).sum(dim=0, dtype=torch.float32).to(values.dtype)
    return torch.cat([one.to(values.device) for one in transport.all_gather(part)])[: len(values)]
