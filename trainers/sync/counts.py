"""The few numbers that decide what is done with a sum of gradients."""

import math
import zlib
from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor

from shoal.protocol.messages import Trained
from shoal.trainers.step.tally import Tally

_SPARSE = 2.0**-20
"""What a sparse gradient adds to `users`, so that the sum stays below 1 unless some worker's is dense."""
_SCALARS = 4
_RATE_BITS = 32
_BALLOT = 4 + _RATE_BITS
_LARGEST_LOSS = 1e30
"""A sum of larger ones could overflow in fp32."""


class Ballot(NamedTuple):
    """What workers tell each other about a stint's step, in place of the coordinator's `Commit`."""

    ends: bool = False
    """Whether the stint ends here, and leaves the step to the coordinator."""
    loss_sum: float = 0
    loss_weight: float = 0
    rates: int = 0
    """A checksum of the learning rates. Where workers differ in them, the coordinator chooses."""

    @staticmethod
    def of(work: Trained, *, ends: bool) -> "Ballot":
        weight = 0 if work.loss is None else work.samples if work.weight is None else work.weight
        loss_sum, rates = (work.loss or 0) * weight, zlib.crc32(repr(work.rates).encode())
        return Ballot(ends, loss_sum, weight, rates) if abs(loss_sum) < _LARGEST_LOSS else Ballot(ends=True)

    @property
    def loss(self) -> float | None:
        return self.loss_sum / self.loss_weight if self.loss_weight else None

    def values(self) -> list[float]:
        bits = [self.rates >> bit & 1 for bit in range(_RATE_BITS)]
        return [self.ends, self.loss_sum, self.loss_weight, 1, *bits]

    @staticmethod
    def veto(packed: Tensor) -> None:
        packed[-_BALLOT] = 1

    @staticmethod
    def result(packed: Tensor) -> "Ballot":
        """From a sum of packed counts."""
        ends, loss_sum, loss_weight, voters, *bits = packed[-_BALLOT:].tolist()
        return Ballot(bool(ends) or not {0, voters}.issuperset(bits), loss_sum, loss_weight)


class Counts(NamedTuple):
    """Packed, they can be summed over workers. Each worker knows its own without asking the device."""

    tally: Tally
    finite: bool
    users: list[float]
    """For each parameter, how many workers have a gradient for it."""
    ballot: Ballot = Ballot()

    @staticmethod
    def size(optimizers: int, parameters: int) -> int:
        return _SCALARS + optimizers + parameters + _BALLOT

    @staticmethod
    def of(tally: Tally, finite: bool, parameters: list[Tensor], ballot: Ballot) -> "Counts":
        gradients = (parameter.grad for parameter in parameters)
        users = [0 if one is None else _SPARSE if one.is_sparse else 1 for one in gradients]
        return Counts(tally, finite, users, ballot)

    def pack(self, optimizers: int, slot: Tensor) -> Tensor:
        """A host tensor, from which a copy into the slot waits for nothing."""
        tally = self.tally
        scalars = [0 if self.finite else math.inf, tally.samples, tally.weight, tally.weighted]
        values = [*scalars, *(tally.optimizers[index] for index in range(optimizers)), *self.users]
        values += self.ballot.values()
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
            Tally(round(samples), weight, bool(weighted), given),
            math.isfinite(norm),
            rest[optimizers:-_BALLOT],
        )
