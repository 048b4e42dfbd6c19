"""The few numbers that decide what is done with a sum of gradients."""

import math
from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor

from shoal.trainers.step.tally import Tally

_SPARSE = 2.0**-20
"""What a sparse gradient adds to `users`, so that the sum stays below 1 unless some worker's is dense."""
_SCALARS = 4


class Counts(NamedTuple):
    """Packed, they can be summed over workers. Each worker knows its own without asking the device."""

    tally: Tally
    finite: bool
    users: list[float]
    """For each parameter, how many workers have a gradient for it."""

    @staticmethod
    def size(optimizers: int, parameters: int) -> int:
        return _SCALARS + optimizers + parameters

    @staticmethod
    def of(tally: Tally, finite: bool, parameters: list[Tensor]) -> "Counts":
        gradients = (parameter.grad for parameter in parameters)
        return Counts(
            tally, finite, [0 if one is None else _SPARSE if one.is_sparse else 1 for one in gradients]
        )

    def pack(self, optimizers: int, slot: Tensor) -> Tensor:
        """A host tensor, from which a copy into the slot waits for nothing."""
        tally = self.tally
        scalars = [0 if self.finite else math.inf, tally.samples, tally.weight, tally.weighted]
        values = [*scalars, *(tally.optimizers[index] for index in range(optimizers)), *self.users]
        return torch.tensor(values, dtype=slot.dtype, device="cpu", pin_memory=slot.is_cuda)

    @staticmethod
    def note_norm(packed: Tensor, norm: Tensor) -> None:
        """Has the gradient count as finite if this is."""
        packed[0].copy_(norm)

    @staticmethod
    def unpack(packed: Tensor, optimizers: int) -> "Counts":
        norm, samples, weight, weighted, *rest = packed.tolist()
        given = Counter({index: round(own) for index, own in enumerate(rest[:optimizers]) if own})
        return Counts(
            Tally(round(samples), weight, bool(weighted), given), math.isfinite(norm), rest[optimizers:]
        )
