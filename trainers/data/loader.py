"""Turns positions into a collated batch on the worker's device."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from copy import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import default_collate

from shoal.protocol.progress import ShardOrder
from shoal.trainers.data.prefetch import Prefetcher
from shoal.trainers.data.source import SampleSource
from shoal.trainers.seeds import Purpose, Seeds, seed_all


class _Load(NamedTuple):
    """All that decides a batch, since the loader processes know nothing of the job."""

    places: list[Any]
    seed: int
    kept: slice | None = None


class BatchLoader:
    def __init__(
        self,
        source: SampleSource,
        collate: Callable[[list[Any]], Any] | None,
        seeds: Seeds,
        device: torch.device,
        processes: int,
        part_of: Callable[[int], slice] = slice,
    ) -> None:
        """`part_of` takes the number of samples in a pass, and gives those that this worker loads."""
        self._part_of = part_of
        self._source = source
        self._collate = collate or default_collate
        self._seeds = seeds
        self._device = device
        self._is_stream = is_stream = isinstance(source.order, ShardOrder)
        self._may_draw = collate is not None or not is_stream  # A shard has generators of its own.
        ahead = processes and not is_stream
        self._prefetcher = Prefetcher(self._load, processes, pin=device.type == "cuda") if ahead else None

    def fetch(self, offset: int, positions: list[int], guesses: Iterator[list[int]]) -> Any:
        """`guesses` starts with these positions, and goes on with those of the batches likely to follow."""

        def load_of(positions: list[int]) -> _Load:
            positions = [offset + position for position in positions] if offset else positions
            own = positions[part := self._part_of(len(positions))]
            seed, order = self._seeds.of(Purpose.LOADING, own[0]), self._seeds.order
            # A shard holds its samples until they are read.
            if self._is_stream and len(own) < len(positions):
                return _Load(self._source.locate(order, positions), seed, part)
            return _Load(self._source.locate(order, own), seed)

        if self._prefetcher:
            return self._on_device(self._prefetcher.get(load_of(positions), map(load_of, guesses)))
        if self._may_draw:
            first = positions[self._part_of(len(positions))][0]
            self._seeds.use(Purpose.LOADING, offset + first)  # A data set may draw on the GPU.
        return self._on_device(self._samples(load_of(positions)))

    def _on_device(self, batch: Any) -> Any:
        return batch if self._device.type == "cpu" else to_device(batch, self._device)

    def _load(self, load: _Load) -> Any:
        """Runs in a loader process."""
        seed_all(load.seed)
        return self._samples(load)

    def _samples(self, load: _Load) -> Any:
        samples = self._source.read(load.places)
        return self._collate(samples[load.kept] if load.kept else samples)


def to_device(batch: Any, device: torch.device) -> Any:
    match batch:
        case Tensor():
            return batch.to(device, non_blocking=True)
        case Mapping():
            moved = copy(batch) if isinstance(batch, MutableMapping) else {}
            moved.update({key: to_device(value, device) for key, value in batch.items()})
            return moved
        case tuple() if hasattr(batch, "_fields"):
            return type(batch)(*(to_device(item, device) for item in batch))
        case list() | tuple():
            return type(batch)(to_device(item, device) for item in batch)
    return batch.to(device) if hasattr(batch, "to") else batch
