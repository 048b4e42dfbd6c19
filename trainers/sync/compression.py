"""Compressors: ways to sum a flat vector of deltas over all blocks in fewer bytes.

A new compressor is a subclass of `Compressor`, an entry in `compressor_for`, and a name in the spec's
`Compression`. Its `sum` is called again for the same round if a block is lost.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from shoal.sync_spec import Compression, Sync
from shoal.trainers.sync.layout import scatter
from shoal.trainers.sync.precision import sum_in_16_bits
from shoal.trainers.sync.transport import Transport

_BUCKET = 512
"""How many values share a scale, so that a layer of small deltas is not drowned by one of large ones."""


class Compressor(ABC):
    feedback = False
    """Whether what it leaves out must be added to the next round's delta. If unbiased, it need not."""

    random: torch.Generator
    """Seeded for each round and block. The global generator is the script's, which draws meanwhile."""

    @abstractmethod
    def sum(self, values: Tensor, transport: Transport) -> tuple[Tensor, Tensor]:
        """Returns the sum of what all blocks sent, and this block's `values` as they were sent.

        Without feedback nothing reads the second, which may then be the values as they came.
        """


def compressor_for(
    name: Compression, sync: Sync, shapes: list[torch.Size], device: torch.device
) -> Compressor:
    """A compressor for a vector on this device that is made of tensors of these shapes."""
    makers: dict[str, Callable[[], Compressor]] = {
        "bf16": Bf16,
        "qsgd8": lambda: Qsgd(bits=8),
        "qsgd4": lambda: Qsgd(bits=4),
        "terngrad": lambda: TernGrad(shapes),
        "onebit": OneBit,
        "topk": lambda: TopK(sync.density),
        "powersgd": lambda: PowerSgd(shapes, sync.rank, device),
    }
    compressor = makers[name]()
    compressor.random = torch.Generator(device)
    return compressor


class Bf16(Compressor):
    def sum(self, values: Tensor, transport: Transport) -> tuple[Tensor, Tensor]:
        return sum_in_16_bits(values, torch.bfloat16, transport), values


class PackedCompressor(Compressor):
    """Sends a code that cannot be summed as it is, so every block unpacks every other block's bytes."""

    @abstractmethod
    def pack(self, values: Tensor) -> Tensor: ...

    @abstractmethod
    def unpack(self, packed: Tensor, size: int) -> Tensor: ...

    def sum(self, values: Tensor, transport: Transport) -> tuple[Tensor, Tensor]:
        packed, total, own = self.pack(values.float()), None, values
        for piece in transport.all_gather(packed):
            decoded = self.unpack(piece.to(values.device), len(values)).to(values.dtype)
            if piece is packed and self.feedback:
                own = decoded.clone()
            total = decoded if total is None else total.add_(decoded)
        assert total is not None
        return total, own

    def _round(self, buckets: Tensor, steps: Tensor, levels: int) -> Tensor:
        """Rounds values within ±`levels` steps at random, without bias, to codes from 0 to twice `levels`.

        Drawing a float for each value would take a CPU longer than all the rest. So each value gets a random
        byte, and its bucket a random fraction that fills the gaps between bytes.
        """
        words = torch.empty(buckets.numel() // 8, dtype=torch.int64, device=buckets.device)
        noise = words.random_(-(2**63), None, generator=self.random).view(torch.uint8).view(buckets.shape)
        fractions = torch.rand(len(buckets), 1, generator=self.random, device=buckets.device)
        codes = noise.float()
        torch.add(fractions.div_(256).add_(levels), codes, alpha=1 / 256, out=codes)
        codes.addcdiv_(buckets, steps)
        # A CPU gets from floats to bytes three times as fast by way of 16 bits.
        return codes.nan_to_num_(levels).clamp_(0, 2 * levels).short().byte().flatten()


class Qsgd(PackedCompressor):
    """Rounds at random to evenly spaced levels, up to the largest magnitude in the bucket."""

    def __init__(self, bits: int) -> None:
        self._bits, self._levels = bits, 2 ** (bits - 1) - 1

    def pack(self, values: Tensor) -> Tensor:
        buckets = _bucketed(values)
        steps = buckets.amax(dim=1).maximum(buckets.amin(dim=1).neg_()).div_(self._levels)
        codes = self._round(buckets, steps[:, None], self._levels)
        return _join(steps, _pack_bits(codes[: len(values)], self._bits))

    def unpack(self, packed: Tensor, size: int) -> Tensor:
        steps, codes = _split(packed, math.ceil(size / _BUCKET))
        levels = _bucketed(_unpack_bits(codes, self._bits)[:size]).float().sub_(self._levels)
        return levels.mul_(steps[:, None]).flatten()[:size]


class TernGrad(PackedCompressor):
    """Clips each tensor at 2.5 times its root mean square, and rounds at random to ± that or to 0."""

    def __init__(self, shapes: list[torch.Size]) -> None:
        self._sizes = [shape.numel() for shape in shapes if shape.numel()]

    def pack(self, values: Tensor) -> Tensor:
        pieces = values.split_with_sizes(self._sizes)
        scales = torch.stack(
            [piece.abs().max().minimum(2.5 * piece.square().mean().sqrt()) for piece in pieces]
        )
        scaled = torch.cat([piece / scale for piece, scale in zip(pieces, scales, strict=True)])
        codes = self._round(_bucketed(scaled.clamp_(-1, 1)), scales.new_ones(1), 1)
        return _join(scales, _pack_bits(codes[: len(values)], 2))

    def unpack(self, packed: Tensor, size: int) -> Tensor:
        scales, codes = _split(packed, len(self._sizes))
        values = _unpack_bits(codes, 2)[:size].float().sub_(1)
        torch._foreach_mul_(values.split_with_sizes(self._sizes), scales.unbind())
        return values


class OneBit(PackedCompressor):
    """Sends signs, and for each bucket the mean of its values of each sign."""

    feedback = True

    def pack(self, values: Tensor) -> Tensor:
        buckets = _bucketed(values)
        positive = buckets > 0
        highs = positive.sum(dim=1)
        lows = _BUCKET - highs
        lows[-1] -= buckets.numel() - len(values)  # The padding.
        sums = torch.stack([buckets.clamp(max=0).sum(dim=1), buckets.clamp(min=0).sum(dim=1)], dim=1)
        means = sums / torch.stack([lows, highs], dim=1).clamp_(min=1)
        return _join(means, _pack_bits(positive.flatten()[: len(values)].to(torch.uint8), 1))

    def unpack(self, packed: Tensor, size: int) -> Tensor:
        means, codes = _split(packed, 2 * math.ceil(size / _BUCKET))
        signs = _bucketed(_unpack_bits(codes, 1)[:size]).long()
        return means.view(-1, 2).gather(1, signs).flatten()[:size]


class TopK(PackedCompressor):
    """Sends the values of the largest magnitude, and where they are."""

    feedback = True

    def __init__(self, density: float) -> None:
        self._density = density

    def pack(self, values: Tensor) -> Tensor:
        places = values.abs().topk(math.ceil(self._density * len(values)), sorted=False).indices
        return _join(values[places], places.to(_index_type(len(values))).view(torch.uint8))

    def unpack(self, packed: Tensor, size: int) -> Tensor:
        values, places = _split(packed, math.ceil(self._density * size))
        return values.new_zeros(size).index_put_((places.clone().view(_index_type(size)),), values)


class PowerSgd(Compressor):
    """Sends each matrix as two thin factors, from one step of power iteration that starts at the last result.

    Tensors that this would not shrink go as they are.
    """

    feedback = True

    def __init__(self, shapes: list[torch.Size], rank: int, device: torch.device) -> None:
        self._shapes = shapes
        same_everywhere = torch.Generator().manual_seed(0)
        self._right = {
            index: torch.randn(shape[1:].numel(), rank, generator=same_everywhere, device="cpu").to(device)
            for index, shape in enumerate(shapes)
            if len(shape) > 1 and 2 * rank * (shape[0] + shape[1:].numel()) < shape.numel()
        }

    def sum(self, values: Tensor, transport: Transport) -> tuple[Tensor, Tensor]:
        total, own = values.clone(), values.clone()
        sizes = [shape.numel() for shape in self._shapes]
        totals, owns = total.split_with_sizes(sizes), own.split_with_sizes(sizes)
        matrices = {index: owns[index].view(self._shapes[index][0], -1) for index in self._right}
        lefts = [matrix @ self._right[index].to(matrix.dtype) for index, matrix in matrices.items()]
        _all_reduce_together(
            lefts + [piece for index, piece in enumerate(totals) if index not in matrices], transport
        )

        lefts = [torch.linalg.qr(left).Q for left in lefts]
        rights = [matrix.T @ left for matrix, left in zip(matrices.values(), lefts, strict=True)]
        for matrix, left, right in zip(matrices.values(), lefts, rights, strict=True):
            torch.mm(left, right.T, out=matrix)
        _all_reduce_together(rights, transport)
        for index, left, right in zip(matrices, lefts, rights, strict=True):
            torch.mm(left, right.T, out=totals[index].view(len(left), -1))
            # From a column of zeros the iteration would never get away.
            self._right[index] = right.where(right.any(dim=0), self._right[index])
        return total, own


def _all_reduce_together(tensors: list[Tensor], transport: Transport) -> None:
    if tensors:
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        transport.all_reduce(flat)
        scatter(flat, tensors)


def _bucketed(values: Tensor) -> Tensor:
    return pad(values, (0, -len(values) % _BUCKET)).view(-1, _BUCKET)


def _index_type(size: int) -> torch.dtype:
    return torch.int32 if size < 2**31 else torch.int64


def _join(floats: Tensor, rest: Tensor) -> Tensor:
    return torch.cat([floats.flatten().view(torch.uint8), rest])


def _split(packed: Tensor, floats: int) -> tuple[Tensor, Tensor]:
    return packed[: 4 * floats].view(torch.float32), packed[4 * floats :]


def _pack_bits(codes: Tensor, bits: int) -> Tensor:
    """A byte holds codes that lie far apart, so that whole rows are shifted at once."""
    if bits == 8:
        return codes
    rows = pad(codes, (0, -len(codes) % (8 // bits))).view(8 // bits, -1)
    packed = rows[0].clone()
    for index in range(1, len(rows)):
        packed |= rows[index] << index * bits
    return packed


def _unpack_bits(packed: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return packed
    return torch.cat([(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)])
