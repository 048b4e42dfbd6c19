"""The order of a stream's shards, and of the samples in each.

Checkpoints hold positions in these orders, so they must never change. Of NumPy's generators, only
`RandomState` promises that.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, islice, repeat
from typing import Any

import numpy as np

from shoal.trainers.data.shuffle import Shuffle

_DRAWS_AT_ONCE = 1024


def shard_at(count: int, seed: int, pass_number: int, place: int) -> int:
    """The index of the shard that a shuffled pass visits at this place."""
    return int(Shuffle(count, seed, pass_number)[[place]][0])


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
