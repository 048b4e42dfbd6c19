"""How the workers of each block share the traffic between blocks.

Worker r of a block of n carries the r-th of n equal shares of whatever its block sends. Where blocks differ
in size, so do their shares, and a *lane* is a stretch that lies within one share of every block. Its
carriers, one in each block, sum it with each other. In a sharded job, a lane is all that one rank holds.
"""

from fractions import Fraction
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from shoal.protocol.messages import Membership


class Lane(NamedTuple):
    number: int
    start: Fraction
    stop: Fraction

    def carrier(self, block_size: int) -> int:
        return int(self.start * block_size)


def lanes_of(membership: Membership) -> tuple[Lane, ...]:
    return _lanes(frozenset(membership.blocks.values()))


@cache
def _lanes(sizes: frozenset[int]) -> tuple[Lane, ...]:
    cuts = sorted({Fraction(rank, size) for size in sizes for rank in range(size + 1)})
    return tuple(Lane(number, *ends) for number, ends in enumerate(pairwise(cuts)))
