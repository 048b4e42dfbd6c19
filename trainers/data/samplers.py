"""Draws each pass's order from the script's own sampler, so that every worker gets the same."""

import random
import zlib
from collections.abc import Callable, Iterable, Iterator, Sized
from copy import copy, deepcopy
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shoal.trainers.seeds import preserving_random_state, seed_all

_KEPT_ITEMS = 1 << 16
"""Earlier passes are kept up to this size, because a lost block's samples may lie in them."""
_LONGEST_PASS = 10**8
_STATE = (
    list,
    dict,
    set,
    np.ndarray,
    Tensor,
    torch.Generator,
    random.Random,
    np.random.Generator,
    np.random.RandomState,
)
_SHORTEN = "Have it end after one pass over the data. For a long run, give the Loop steps and steps_per_epoch"


class SamplerPasses:
    """A sampler draws from the global generators, which are seeded here, or follows `set_epoch`.

    One that has a generator or other state of its own is taken through every earlier pass first.
    """

    def __init__(self, sampler: Iterable[Any], name: str, dataset: Sized) -> None:
        if not isinstance(sampler, Iterable) or isinstance(sampler, Iterator):
            raise TypeError(
                f"{name} must be a sampler or a list, that can be gone through once in each epoch"
            )
        if any(getattr(one, "num_replicas", 1) > 1 for one in nested_samplers(sampler)):
            raise TypeError(f"The loop shares each batch among the workers, so {name} must have one replica")
        if (length := len(sampler) if isinstance(sampler, Sized) else 0) > _LONGEST_PASS:
            raise ValueError(f"{name} may give at most {_LONGEST_PASS:,} items in a pass. {_SHORTEN}")
        self._sampler, self._name = sampler, name
        self._endless = max(2 * length, 10 * len(dataset)) + 1000
        self._passes: dict[tuple[int, int], list[Any]] = {}
        self._drawn = 0
        trial = _with_own_state(sampler, dataset)
        self.typical = self._draw(trial, 0, 0)
        """What one pass looks like."""
        self._has_state = self.typical != self._draw(trial, 0, 0)
        self.announce: Callable[[int, int], object] = lambda number, checksum: None
        """Called with each pass's number and checksum."""

    def order(self, seed: int, number: int) -> list[Any]:
        if (seed, number) not in self._passes:
            for each in range(min(self._drawn, number) if self._has_state else number, number + 1):
                while len(self._passes) > 1 and sum(map(len, self._passes.values())) > _KEPT_ITEMS:
                    del self._passes[next(iter(self._passes))]
                self._passes[seed, each] = self._draw(self._sampler, seed, each)
            self._drawn = max(self._drawn, number + 1)
            self.announce(number, zlib.crc32(repr(self._passes[seed, number]).encode()))
        return self._passes[seed, number]

    def _draw(self, sampler: Iterable[Any], seed: int, number: int) -> list[Any]:
        self._set_epoch(sampler, number)
        with preserving_random_state():
            seed_all(random.Random(f"{seed} {number}").getrandbits(32))
            items = [plain_indices(item) for item in islice(sampler, self._endless)]
        self._check_end(items)
        return [item for item in items if item != []]

    def _set_epoch(self, sampler: Iterable[Any], number: int) -> None:
        for one in nested_samplers(sampler):
            if set_epoch := getattr(one, "set_epoch", None):
                set_epoch(number)

    def _check_end(self, items: list[Any]) -> None:
        if len(items) == self._endless:
            raise ValueError(f"{self._name} does not seem to end. {_SHORTEN}")


def nested_samplers(sampler: Any) -> list[Any]:
    """The sampler, and any that it wraps, as a batch sampler does."""
    return [] if sampler is None else [sampler, *nested_samplers(getattr(sampler, "sampler", None))]


def _with_own_state(sampler: Any, dataset: Sized) -> Any:
    """A copy that can be tried out and leave the sampler as it is. A deep copy would take its data sets."""
    trial = copy(sampler)
    attributes = getattr(trial, "__dict__", {})
    for name, value in attributes.items():
        if name == "sampler":
            attributes[name] = _with_own_state(value, dataset)
        elif isinstance(value, _STATE) and value is not dataset:
            attributes[name] = value.detach().clone() if isinstance(value, Tensor) else deepcopy(value)
    return trial


def plain_indices(item: Any) -> Any:
    """An index or a batch of them, without NumPy's or torch's types. A sampler may reuse its list."""
    if isinstance(item, int):
        return item
    if isinstance(item, list | range):
        return [plain_indices(one) for one in item]
    return item.tolist() if hasattr(item, "tolist") else item
