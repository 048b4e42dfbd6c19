"""Where each of a model's tensors lies in the one flat vector that workers exchange."""

import zlib
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from fractions import Fraction
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn

from shoal.trainers.sharding.tensors import local
from shoal.trainers.sync.counts import Counts

_FIRST_BUCKET_BYTES, _BUCKET_BYTES = 1 << 20, 25 << 20  # As in DDP: a small one starts the sending early.


class VectorParts(NamedTuple):
    """Views of a flat vector. Sums of vectors are meaningful, so one all-reduce carries everything."""

    floats: Tensor
    """The deltas of floating buffers, such as BatchNorm's statistics, times the samples."""
    integers: Tensor
    """The other buffers, a byte to an element. Only one worker fills them in, so the sum is a copy."""
    samples: Tensor
    counts: Tensor
    """With gradients: what else lies behind them. See `counts.py`."""
    probe: Tensor
    """With deltas: what `AdamCorrection` compares between workers. It is empty where that is not in use."""
    parameters: Tensor
    """Deltas times the samples behind them, or gradients times their weight."""


class Bucket(NamedTuple):
    """Parameters whose gradients are summed in one collective."""

    indices: range
    span: slice


class Piece(NamedTuple):
    """As much of the vector as goes between blocks at once, which bounds the memory that sending takes."""

    span: slice
    shapes: list[torch.Size]
    """Those of the parameters in it, of which it may hold only some rows."""


class Rows(NamedTuple):
    """The part of a parameter that lies in some span of the vector."""

    parameter: Tensor
    rows: slice | None
    """None if that is all of it."""

    def of(self, alike: Tensor) -> Tensor:
        """A view of the same rows of the parameter, or of a tensor of its shape."""
        return local(alike) if self.rows is None else local(alike)[self.rows]


def views(vector: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    pieces = vector.split_with_sizes([tensor.numel() for tensor in tensors])
    return [piece.view(tensor.shape) for piece, tensor in zip(pieces, tensors, strict=True)]


@torch.no_grad()
def gather(vector: Tensor, tensors: list[Tensor]) -> Tensor:
    if tensors:
        torch._foreach_copy_(views(vector, tensors), tensors)
    return vector


@torch.no_grad()
def scatter(vector: Tensor, tensors: list[Tensor]) -> None:
    if tensors:
        torch._foreach_copy_(tensors, views(vector, tensors))


def in_pieces(*alike: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Goes through tensors of one shape some rows at a time, so that temporaries stay small."""
    if (count := -(-alike[0].nbytes // _BUCKET_BYTES)) <= 1:
        return iter([alike])
    return zip(*(one.chunk(count) for one in alike), strict=True)


class VectorLayout:
    """Covers the parameters that are being trained and the buffers that a state dict holds, each once.

    Of a sharded tensor it covers this worker's shard.
    """

    def __init__(
        self,
        model: nn.Module,
        parameters: list[Tensor],
        device: torch.device,
        optimizers: int = 1,
        probe: int = 0,
    ) -> None:
        self.parameters = parameters
        stored = model.state_dict().keys()
        names = [(name.rpartition("."), buffer) for name, buffer in model.named_buffers() if name in stored]
        # A module may replace a buffer instead of updating it, so they are looked up each time.
        slots = [(model.get_submodule(owner), name, buffer) for (owner, _, name), buffer in names]
        self._floats = [(module, name) for module, name, buffer in slots if buffer.is_floating_point()]
        self._integers = [(module, name) for module, name, buffer in slots if not buffer.is_floating_point()]
        self.has_buffers = bool(slots)
        self._known_slots: deque[tuple[Tensor, list[Tensor]]] = deque(maxlen=2)
        if any(parameter.is_complex() for parameter in parameters):
            raise TypeError("complex parameters cannot be averaged: store them with torch.view_as_real")
        double = any(tensor.dtype == torch.float64 for tensor in parameters + self.floats)
        self.dtype = torch.float64 if double else torch.float32
        self.device = device
        self._shapes = [weight.shape for weight in self.weights]
        self._sizes = [
            sum(buffer.numel() for buffer in self.floats),
            sum(buffer.nbytes for buffer in self.integers),
            1,
            Counts.size(optimizers, len(parameters)),
            probe,
            sum(shape.numel() for shape in self._shapes),
        ]
        self.whole = slice(0, sum(self._sizes))
        self.integers_span = slice(self._sizes[0], sum(self._sizes[:2]))
        self.counts_span = slice(sum(self._sizes[:3]), sum(self._sizes[:4]))
        self.head = slice(0, sum(self._sizes[:-1]))
        """The span of the vector that holds everything but the parameters."""
        self._starts = list(accumulate((shape.numel() for shape in self._shapes), initial=self.head.stop))
        self._precisions = [one.dtype if one.element_size() == 2 else self.dtype for one in parameters]
        self._all_wide = set(self._precisions) <= {self.dtype}
        names_of = {id(parameter): name for name, parameter in model.named_parameters()}
        held = [(names_of.get(id(one)), one.shape, one.dtype) for one in parameters]
        self.digest = zlib.crc32(repr([self._sizes, held]).encode())
        """Workers can sum their vectors only if they agree on this."""
        self.buckets = self._cut_buckets()
        """The buckets come in the order of the backward pass. The last also holds the head."""

    def _cut_buckets(self) -> list[Bucket]:
        buckets: list[Bucket] = []
        stop, end = len(self.parameters), sum(self._sizes)
        start = end
        for index in range(stop - 1, 0, -1):
            start -= self._shapes[index].numel()
            if (end - start) * self.dtype.itemsize >= (_BUCKET_BYTES if buckets else _FIRST_BUCKET_BYTES):
                buckets.append(Bucket(range(index, stop), slice(start, end)))
                stop, end = index, start
        return [*buckets, Bucket(range(stop), slice(0, end))]

    def cut(self, span: slice, start: Fraction, stop: Fraction) -> slice:
        """What lies between two fractions of a span, in whole rows. The head goes with the first part."""
        inner = self.past_head(span)
        size = inner.stop - inner.start
        first, last = (
            self._row_start(inner.start + size * f.numerator // f.denominator) for f in (start, stop)
        )
        return slice(first if start else span.start, last)

    def past_head(self, span: slice) -> slice:
        return slice(max(span.start, self.head.stop), span.stop)

    def pieces(self, span: slice) -> Iterator[Piece]:
        size = span.stop - span.start
        count = -(-size * self.dtype.itemsize // _BUCKET_BYTES)
        for index in range(count):
            part = self.cut(span, Fraction(index, count), Fraction(index + 1, count))
            if part.start < part.stop:
                yield Piece(part, [self._rows(*one) for one in self._parameters_in(part)])

    def _row_start(self, offset: int) -> int:
        index = bisect_right(self._starts, offset) - 1
        if index == len(self._shapes):
            return offset
        return offset - (offset - self._starts[index]) % self._shapes[index][1:].numel()

    def by_precision(self, span: slice) -> dict[torch.dtype, list[slice]]:
        """The span's parts, by the precision that they go between blocks in: a 16-bit parameter's own."""
        if self._all_wide:
            return {self.dtype: [span]}
        runs = {self.dtype: [self.head]} if span.start < self.head.stop else {}
        for index, part in self._parameters_in(span):
            same = runs.setdefault(self._precisions[index], [])
            start = same.pop().start if same and same[-1].stop == part.start else part.start
            same.append(slice(start, part.stop))
        return runs

    def _parameters_in(self, span: slice) -> Iterator[tuple[int, slice]]:
        for index in range(max(0, bisect_right(self._starts, span.start) - 1), len(self._shapes)):
            start, stop = max(span.start, self._starts[index]), min(span.stop, self._starts[index + 1])
            if start >= span.stop:
                return
            if start < stop:
                yield index, slice(start, stop)

    def _rows(self, index: int, span: slice) -> torch.Size:
        row = self._shapes[index][1:]
        return torch.Size([(span.stop - span.start) // row.numel(), *row])

    @property
    def weights(self) -> list[Tensor]:
        """The parameters' own memory. It is looked up each time, because FSDP may replace a shard."""
        return [local(parameter) for parameter in self.parameters]

    def rows_in(self, span: slice) -> list[Rows]:
        found = []
        for index, part in self._parameters_in(span):
            shape, start, rows = self._shapes[index], self._starts[index], None
            if part.stop - part.start < shape.numel():
                row = shape[1:].numel()
                rows = slice((part.start - start) // row, (part.stop - start) // row)
            found.append(Rows(self.parameters[index], rows))
        return found

    # Buffers are averaged between two optimisers' turns, when the script may hold a graph that uses them.
    # Autograd would refuse that graph if it noticed the write, which it does not through `data`.

    @property
    def floats(self) -> list[Tensor]:
        return [local(getattr(module, name)).data for module, name in self._floats]

    @property
    def integers(self) -> list[Tensor]:
        return [local(getattr(module, name)).data for module, name in self._integers]

    def empty(self) -> Tensor:
        return torch.empty(sum(self._sizes), dtype=self.dtype, device=self.device)

    def flatten(self, tensors: list[Tensor]) -> Tensor:
        size = sum(tensor.numel() for tensor in tensors)
        return gather(torch.empty(size, dtype=self.dtype, device=self.device), tensors)

    def split(self, vector: Tensor) -> VectorParts:
        return VectorParts(*vector.split_with_sizes(self._sizes))

    def gather_integers(self, part: Tensor) -> None:
        if self._integers:
            part.copy_(torch.cat([buffer.reshape(-1).view(torch.uint8) for buffer in self.integers]))

    def scatter_integers(self, part: Tensor) -> None:
        buffers = self.integers
        pieces = part.split_with_sizes([buffer.nbytes for buffer in buffers])
        for buffer, piece in zip(buffers, pieces, strict=True):
            buffer.copy_(piece.to(torch.uint8).view(buffer.dtype).view(buffer.shape))

    def _slots(self, vector: Tensor) -> list[Tensor]:
        """Each parameter's view of the vector. Making them in each step would cost as much as the copies."""
        for known, slots in self._known_slots:
            if known is vector:
                return slots
        self._known_slots.append((vector, views(vector[self.head.stop :], self.weights)))
        return self._known_slots[-1][1]

    @torch.no_grad()
    def gather_gradients(self, vector: Tensor, bucket: Bucket, scale: float) -> None:
        slots = self._slots(vector)
        for index in bucket.indices:
            if (gradient := self.parameters[index].grad) is None:
                slots[index].zero_()
            elif gradient.dtype == self.dtype and not gradient.is_sparse:
                torch.mul(local(gradient), scale, out=slots[index])
            else:
                slots[index].copy_(local(gradient).to_dense()).mul_(scale)

    def scatter_gradients(self, vector: Tensor, users: list[float], scale: float) -> None:
        """A parameter that no worker used keeps no gradient, so the optimiser skips it as it would alone."""
        for slot, parameter, used in zip(self._slots(vector), self.parameters, users, strict=True):
            if 0 < used < 1:
                parameter.grad = (slot * scale).to(parameter.dtype).to_sparse(1)
            elif used:
                if (gradient := parameter.grad) is None or gradient.is_sparse:
                    gradient = parameter.grad = torch.empty_like(parameter)
                torch.mul(slot, scale, out=local(gradient))
