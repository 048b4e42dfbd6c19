"""Cuts an evaluation's data set into parts, which are what workers share: single batches, or whole shards.

A part has the same batches whoever reads it, so no result depends on the job's size.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from shoal.trainers.data.shards import Shards
from shoal.trainers.data.source import samples_at

_STEPS_THAT_KEEP_SHARDS_APART = {
    "ExamplesIterable",
    "ArrowExamplesIterable",
    "RebatchedArrowExamplesIterable",
    "FormattedExamplesIterable",
    "SelectColumnsIterable",
    "MappedExamplesIterable",
    "FilteredExamplesIterable",
}
"""The steps of a Hugging Face stream that give the same samples shard by shard as on the whole."""


@dataclass(frozen=True)
class BatchesByIndex:
    dataset: Any
    batch_size: int
    repeatable = True

    def __len__(self) -> int:
        return -(-len(self.dataset) // self.batch_size)

    @property
    def description(self) -> str:
        return f"{len(self.dataset)} samples in batches of {self.batch_size}"

    def read(self, index: int) -> Iterator[tuple[Any, int]]:
        """Yields each batch of a part, not yet collated, with its number of samples."""
        indices = list(range(len(self.dataset))[index * self.batch_size : (index + 1) * self.batch_size])
        yield samples_at(self.dataset, indices), len(indices)


@dataclass(frozen=True)
class WholeShards:
    shards: Sequence[Any]
    samples_of: Callable[[Any], Iterable[Any]]
    batch_size: int
    repeatable: bool = True
    """Whether a part can be read more than once."""

    def __len__(self) -> int:
        return len(self.shards)

    @property
    def description(self) -> str:
        return f"shards in batches of {self.batch_size}"

    def read(self, index: int) -> Iterator[tuple[Any, int]]:
        samples = iter(self.samples_of(self.shards[index]))
        while batch := list(islice(samples, self.batch_size)):
            yield batch, len(batch)


Parts = BatchesByIndex | WholeShards


def parts_of(dataset: Any, batch_size: int) -> Parts:
    if isinstance(dataset, DataLoader):
        raise TypeError("Pass the data set, not a DataLoader: evaluate makes the batches")
    if isinstance(dataset, Shards):
        return WholeShards(dataset.paths, dataset.read, batch_size)
    if _is_hugging_face_stream(dataset):
        if not _can_be_read_by_shard(dataset):
            return WholeShards([dataset], iter, batch_size)
        return WholeShards(range(dataset.num_shards), partial(dataset.shard, dataset.num_shards), batch_size)
    if isinstance(dataset, str | bytes):
        raise TypeError(f"evaluate takes a data set or an iterable of samples, not {dataset!r:.80}")
    if (
        hasattr(dataset, "__len__")
        and hasattr(dataset, "__getitem__")
        and not isinstance(dataset, IterableDataset)
    ):
        return BatchesByIndex(dataset, batch_size)
    if isinstance(dataset, Iterable):
        return WholeShards([dataset], iter, batch_size, repeatable=not isinstance(dataset, Iterator))
    raise TypeError(f"evaluate takes a data set or an iterable of samples, not a {type(dataset).__name__}")


def _is_hugging_face_stream(dataset: object) -> bool:
    return isinstance(dataset, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def _can_be_read_by_shard(stream: Any) -> bool:
    """After `take(100)`, for example, each shard would give some samples, and not the first 100 in all."""
    step = stream._ex_iterable
    while step is not None:
        spans_samples = getattr(step, "batched", False) or getattr(step, "with_indices", False)
        if spans_samples or type(step).__name__ not in _STEPS_THAT_KEEP_SHARDS_APART:
            return False
        step = getattr(step, "ex_iterable", None)
    return stream._distributed is None and not stream.epoch
