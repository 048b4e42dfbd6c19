"""The order of a stream's shards, and of the samples in each.

Checkpoints hold positions in these orders, so they must never change. Of NumPy's generators, only
`RandomState` promises that.
"""

import hashlib
from collections.abc import Iterable, Iterator
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

import numpy as np

from shoal.trainers.data.shuffle import Shuffle

_DRAWS_AT_ONCE = 1024


class Visit(NamedTuple):
    """One reading of a shard: the one at this place in this pass."""

    seed: int
    pass_number: int
    place: int

    def shuffled_index(self, count: int) -> int:
        """Which of `count` shards it is, if the shards are shuffled."""
        return int(Shuffle(count, self.seed, self.pass_number)[[self.place]][0])

    def seeds(self) -> tuple[int, int]:
        """One for the buffer, and one for the global generators that `read` may draw from."""
        digest = hashlib.blake2b(b"%d %d %d" % self, digest_size=8).digest()
        return int.from_bytes(digest[:4]), int.from_bytes(digest[4:])


def shuffled(samples: Iterable[Any], buffer: int, seed: int) -> Iterator[Any]:
    """Each new sample takes the place of a random one in the buffer, which is yielded."""
    random = np.random.RandomState([seed])
    samples = iter(samples)
    held = list(islice(samples, buffer))
    draws = (random.randint(buffer, size=count, dtype=np.int64).tolist() for count in repeat(_DRAWS_AT_ONCE))
    for sample, slot in zip(samples, chain.from_iterable(draws), strict=False):
        yield held[slot]
        held[slot] = sample
    yield from [held[slot] for slot in random.permutation(len(held)).tolist()]
