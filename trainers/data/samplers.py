"""Draws each pass's order from the script's own sampler, so that every worker gets the same."""

import random
import zlib
from collections.abc import Callable, Iterable, Iterator, Sized
from itertools import islice
from typing import Any

from shoal.trainers.seeds import preserving_random_state, seed_all

_KEPT_ITEMS = 1 << 16
"""Earlier passes are kept up to this size, because a lost block's samples may lie in them."""


class SamplerPasses:
    """A sampler draws from the global generators, which are seeded here, or follows `set_epoch`.

    One that has a generator or other state of its own is taken through every earlier pass first.
    """

    def __init__(self, sampler: Iterable[Any], name: str, dataset_size: int) -> None:
        if not isinstance(sampler, Iterable) or isinstance(sampler, Iterator):
            raise TypeError(
                f"{name} must be a sampler or a list, that can be gone through once in each epoch"
            )
        self._samplers = [sampler, getattr(sampler, "sampler", None)]  # A batch sampler may wrap another.
        if any(getattr(one, "num_replicas", 1) > 1 for one in self._samplers):
            raise TypeError(f"The loop shares each batch among the workers, so {name} must have one replica")
        self._sampler, self._name = sampler, name
        self._longest = None if isinstance(sampler, Sized) else 10 * dataset_size + 1000
        self._passes: dict[tuple[int, int], list[Any]] = {}
        self._drawn = 0
        self.typical = self._draw(0, 0)
        """What one pass looks like."""
        self._has_state = _checksum(self.typical) != _checksum(self._draw(0, 0))
        self.announce: Callable[[int, int], object] = lambda number, checksum: None
        """Called with each pass's number and checksum."""

    def order(self, seed: int, number: int) -> list[Any]:
        if (seed, number) not in self._passes:
            for earlier in range(self._drawn, number) if self._has_state else ():
                self._draw(seed, earlier)
            while len(self._passes) > 1 and sum(map(len, self._passes.values())) > _KEPT_ITEMS:
                del self._passes[next(iter(self._passes))]
            self._passes[seed, number], self._drawn = self._draw(seed, number), number + 1
            self.announce(number, _checksum(self._passes[seed, number]))
        return self._passes[seed, number]

    def _draw(self, seed: int, number: int) -> list[Any]:
        for sampler in self._samplers:
            if set_epoch := getattr(sampler, "set_epoch", None):
                set_epoch(number)
        with preserving_random_state():
            seed_all(random.Random(f"{seed} {number}").getrandbits(32))
            items = [_plain(item) for item in islice(self._sampler, self._longest)]
        if len(items) == self._longest:
            raise ValueError(
                f"{self._name} does not seem to end. Give it a __len__, and end it after one pass"
            )
        return [item for item in items if item != []]


def _plain(item: Any) -> Any:
    """An index or a batch of them, without NumPy's or torch's types. A sampler may reuse its list."""
    if isinstance(item, int):
        return item
    if isinstance(item, list | range):
        return [_plain(one) for one in item]
    return item.tolist() if hasattr(item, "tolist") else item


def _checksum(items: list[Any]) -> int:
    return zlib.crc32(repr(items).encode())
