"""Cuts an evaluation's data set into parts, which are what workers share: single batches, or whole shards.

A part has the same batches whoever reads it, so no result depends on the job's size.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from shoal.trainers.data.source import samples_at
from shoal.trainers.data.streams import hugging_face
from shoal.trainers.data.streams.shards import Shards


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
        return WholeShards(range(len(dataset.paths)), dataset.shard, batch_size)
    if hugging_face.is_stream(dataset):
        if not hugging_face.splits_exactly(dataset):
            return WholeShards([dataset], iter, batch_size)
        return WholeShards(range(dataset.num_shards), partial(hugging_face.shard, dataset), batch_size)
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
