"""Draws a `DataLoader`'s batches of indices, pass after pass, as one process would that trained on them."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, RandomSampler

from shoal.trainers.data.samplers import SamplerPasses, nested_samplers, plain_indices

Arrange = Callable[[int, list[list[Any]]], list[Any]]
"""Turns a pass's number and its batches of indices into what a source of samples looks up."""


def draw_base_seed(loader: DataLoader[Any], *, again: bool) -> None:
    """Uses up the random number that `iter(loader)` would. Persistent workers need one only at first."""
    if not (again and loader.persistent_workers and loader.num_workers):
        torch.empty((), dtype=torch.int64).random_(generator=loader.generator)


class LoaderPasses(SamplerPasses):
    """The generators begin as they are now, and nothing but the loader and `after_pass` moves them on.

    So the order is a stock trainer's if its training draws nothing else from them. Their first states are
    part of the job's state, so workers agree even if their scripts were seeded differently.
    """

    def __init__(
        self,
        loader: DataLoader[Any],
        arrange: Arrange,
        *,
        most_batches: int | None,
        after_pass: Callable[[int], object] | None,
    ) -> None:
        sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self._loader, self._arrange, self._after_pass = loader, arrange, after_pass
        self._most_batches = most_batches
        owners = [loader, *nested_samplers(sampler)]
        self._generators = [torch.default_generator] + [
            one for owner in owners if isinstance(one := getattr(owner, "generator", None), torch.Generator)
        ]
        self._states = {0: self._random_state()}
        """The generators before the first pass, and before the latest ones."""
        super().__init__(sampler, "The DataLoader's sampler", loader.dataset)  # type: ignore[arg-type]
        self._states = {0: self._states[0]}

    def order(self, seed: int, number: int) -> list[Any]:
        """The script's generators decide the order, so the job's seed has no part in it."""
        return super().order(0, number)

    def state_dict(self) -> dict[str, Any]:
        return self._states[0]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not self._passes:  # Otherwise this worker has had the job's state before.
            self._states = {0: state}

    def _draw(self, sampler: Iterable[Any], seed: int, number: int) -> list[Any]:
        # The seed of a plain shuffle is drawn with its first index, so the rest need not be listed.
        innermost = nested_samplers(sampler)[-1]
        plain = type(innermost) is RandomSampler and innermost.generator is None
        for earlier in range(max(one for one in self._states if one <= number), number):
            self._batches(sampler, earlier, 1 if plain else self._most_batches)
        batches = self._batches(sampler, number, self._most_batches)
        if self._loader.batch_sampler is None:
            return self._arrange(number, [[plain_indices(index)] for index in batches])
        return self._arrange(number, [list(plain_indices(batch)) for batch in batches if len(batch)])

    def _batches(self, sampler: Iterable[Any], number: int, most: int | None) -> list[Any]:
        loader = self._loader
        self._set_epoch(sampler, number)
        with self._generators_of(number):
            draw_base_seed(loader, again=number > 0)
            # A loader's processes are given batches ahead, which may take the sampler to its end.
            ahead = loader.num_workers * (loader.prefetch_factor or 0)
            wanted = self._endless if most is None else most + ahead
            batches = [list(one) if isinstance(one, list) else one for one in islice(sampler, wanted)]
            if self._after_pass:
                self._after_pass(number)
        if most is None:
            self._check_end(batches)
        return batches[:most]

    @contextmanager
    def _generators_of(self, number: int) -> Iterator[None]:
        scripts = self._random_state()
        self._use(self._states[number])
        try:
            yield
            self._states[number + 1] = self._random_state()
            if number > 2:
                self._states.pop(number - 2, None)
        finally:
            self._use(scripts)

    def _random_state(self) -> dict[str, Any]:
        torchs = [generator.get_state() for generator in self._generators]
        return {"torch": torchs, "numpy": np.random.get_state(), "python": random.getstate()}

    def _use(self, state: dict[str, Any]) -> None:
        for generator, own in zip(self._generators, state["torch"], strict=True):
            generator.set_state(own.clone())
        np.random.set_state(state["numpy"])
        random.setstate(state["python"])
