"""The source of samples: what a position in the ledger means.

The coordinator deals only positions. A new kind of data is a class here, a case in `source_for`, and perhaps
a form of the ledger.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from shoal.protocol.progress import BatchOrder, ShardOrder, SiteOrder, Span
from shoal.protocol.spans import PASS, SEGMENT, segment_of
from shoal.trainers.data.fingerprint import DatasetFingerprint
from shoal.trainers.data.samplers import SamplerPasses
from shoal.trainers.data.shuffle import Shuffle
from shoal.trainers.data.streams.reader import ShardReader, ShardSpan
from shoal.trainers.data.streams.shards import Shards, as_shards

_shuffle = lru_cache(2)(Shuffle)
_WINDOW = 1024


@lru_cache(4)
def _window(length: int, seed: int, epoch: int, number: int) -> list[int]:
    """A part of an epoch's order. Looking it up takes little longer than one small batch does."""
    places = np.arange(number * _WINDOW, min(length, (number + 1) * _WINDOW))
    return list(_shuffle(length, seed, epoch)[places].tolist())


class SampleSource(ABC):
    """Every process must find the same sample at the same position. `seed` is that of the job's order."""

    size = 0
    """The samples in a pass, if they can be told without reading them."""
    batch_size: int
    order: ShardOrder | BatchOrder | SiteOrder | None = None
    sampler: SamplerPasses | None = None
    loader_batch: Callable[[int], int] | None = None
    """Tells by position which batch of a script's own loader a sample is in. A forward pass keeps to one."""

    @abstractmethod
    def locate(self, seed: int, positions: Sequence[int]) -> list[Any]:
        """What `read` needs for these positions, which count from the job's start."""

    @abstractmethod
    def read(self, places: list[Any]) -> Any:
        """The samples, not yet collated. This may run in a loader process."""

    @abstractmethod
    def fingerprint(self) -> Any:
        """The state that a newcomer compares with the job's, to find out whether it has the same data."""

    def scout(self, seed: int, spans: list[Span], still_open: list[int]) -> list[int]:
        """For each span of a stream: its end, or else the end of its shard or batch."""
        return [end for _, end in spans]

    def batches_after(self, seed: int, position: int) -> Iterable[Span]:
        """The pass's later batches, if a batch sampler decides them."""
        return ()


class _Indexed(SampleSource):
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def read(self, places: list[Any]) -> Any:
        return samples_at(self._dataset, places)

    def fingerprint(self) -> Any:
        return DatasetFingerprint(self._dataset)


class OrderedDataset(_Indexed):
    """A data set that is read by index: shuffled, as it lies, or in a sampler's order, pass after pass."""

    def __init__(
        self, dataset: Any, batch_size: int, sampler: SamplerPasses | None, *, shuffle: bool, drop_last: bool
    ) -> None:
        super().__init__(dataset)
        self.batch_size, self.sampler, self._shuffle = batch_size, sampler, shuffle
        self._length = len(sampler.typical if sampler else dataset)
        self.size = self._length - (self._length % batch_size if drop_last else 0)
        if not self._length:
            raise ValueError("The sampler gives no samples")
        if not self.size:
            raise ValueError(f"drop_last leaves nothing of {self._length} samples at a batch of {batch_size}")

    def locate(self, seed: int, positions: Sequence[int]) -> list[Any]:
        indices = []
        for number, within in groupby(positions, lambda position: position // self.size):
            indices += self._indices(seed, number, [position % self.size for position in within])
        return indices

    def _indices(self, seed: int, number: int, places: list[int]) -> list[Any]:
        if self.sampler is None:
            if not self._shuffle:
                return places
            return [_window(self._length, seed, number, at // _WINDOW)[at % _WINDOW] for at in places]
        if len(order := self.sampler.order(seed, number)) != self._length:
            raise ValueError(
                f"The sampler gave {len(order)} samples in pass {number}, and {self._length} at first. "
                "If the number is meant to change, wrap it in a BatchSampler and pass that as batch_sampler"
            )
        return [order[place] for place in places]


class SampledBatches(_Indexed):
    """A data set whose batches a batch sampler decides."""

    sampler: SamplerPasses

    def __init__(self, dataset: Any, sampler: SamplerPasses) -> None:
        super().__init__(dataset)
        if not sampler.typical or not all(isinstance(batch, list | tuple) for batch in sampler.typical):
            raise ValueError("batch_sampler must give one or more batches, each a list of indices")
        self.sampler, self.order = sampler, BatchOrder(len(sampler.typical))
        self.size = sum(map(len, sampler.typical))
        self.batch_size = round(self.size / len(sampler.typical))

    def locate(self, seed: int, positions: Sequence[int]) -> list[Any]:
        batch = self._batch(seed, positions[0])
        return [batch[position % SEGMENT] for position in positions]

    def scout(self, seed: int, spans: list[Span], still_open: list[int]) -> list[int]:
        return [start + len(self._batch(seed, start)) for start, _ in spans]

    def batches_after(self, seed: int, position: int) -> Iterator[Span]:
        start = segment_of(position) + SEGMENT
        while batch := self._batch(seed, start):
            yield start, start + len(batch)
            start += SEGMENT

    def _batch(self, seed: int, position: int) -> Sequence[Any]:
        batches, place = self.sampler.order(seed, position // PASS), position % PASS // SEGMENT
        return list(batches[place]) if place < len(batches) else []


class ShardStream(SampleSource):
    """Shards that are read from start to end. Its reader has processes of its own."""

    def __init__(
        self, shards: Shards, batch_size: int, processes: int, *, shuffle: bool, drop_last: bool
    ) -> None:
        interleave = min(shards.interleave, len(shards.paths), batch_size) if shuffle else 1
        self.batch_size, self.order = batch_size, ShardOrder(len(shards.paths), interleave, drop_last)
        self._reader = ShardReader(shards, shuffle=shuffle, processes=processes, interleave=interleave)

    def locate(self, seed: int, positions: Sequence[int]) -> list[Any]:
        spans, start, end = [], positions[0], positions[0]
        for position in positions:
            if position != end:
                spans.append(_in_shard((start, end)))
                start = position
            end = position + 1
        return [seed, [*spans, _in_shard((start, end))]]

    def read(self, places: list[Any]) -> Any:
        return self._reader.take(*places)

    def fingerprint(self) -> Any:
        return self._reader.fingerprint()

    def scout(self, seed: int, spans: list[Span], still_open: list[int]) -> list[int]:
        kept = {_in_shard((start, start))[:2] for start in still_open + [start for start, _ in spans]}
        offsets = self._reader.scout(seed, list(map(_in_shard, spans)), kept)
        return [segment_of(start) + offset for (start, _), offset in zip(spans, offsets, strict=True)]


def _in_shard(span: Span) -> ShardSpan:
    (number, within), length = divmod(span[0], PASS), span[1] - span[0]
    place, offset = divmod(within, SEGMENT)
    return ShardSpan(number, place, offset, offset + length)


def source_for(
    dataset: Any,
    batch_size: int | None,
    *,
    sampler: Iterable[Any] | None = None,
    batch_sampler: Iterable[Sequence[Any]] | None = None,
    shuffle: bool | None = None,
    drop_last: bool = False,
    processes: int = 0,
) -> SampleSource:
    """The arguments mean what they do to a `DataLoader`, but the default is to shuffle."""
    shards = as_shards(dataset)
    if shards is None:
        check_dataset(dataset)
    elif sampler is not None or batch_sampler is not None:
        raise ValueError("A stream has no indices, so it can have neither sampler nor batch_sampler")
    if batch_sampler is not None:
        if sampler is not None or shuffle or drop_last:
            raise ValueError("batch_sampler decides the batches, so leave out sampler, shuffle and drop_last")
        return SampledBatches(dataset, SamplerPasses(batch_sampler, "batch_sampler", dataset))
    if batch_size is None:
        raise TypeError("Give batch_size, or else a batch_sampler")
    if sampler is not None and shuffle:
        raise ValueError("sampler decides the order, so leave out shuffle")
    shuffle = shuffle is None or shuffle
    if shards is not None:
        return ShardStream(shards, batch_size, processes, shuffle=shuffle, drop_last=drop_last)
    passes = None if sampler is None else SamplerPasses(sampler, "sampler", dataset)
    return OrderedDataset(dataset, batch_size, passes, shuffle=shuffle, drop_last=drop_last)


def check_dataset(dataset: Any) -> None:
    if isinstance(dataset, DataLoader):
        raise TypeError(
            "Pass the data set, not a DataLoader: the loop deals the samples and makes the batches"
        )
    indexable = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if isinstance(dataset, IterableDataset) or not indexable:
        raise TypeError(
            "The loop needs a data set with __len__ and __getitem__, Shards or an IterableDataset, "
            f"not a {type(dataset).__name__}"
        )
    if not len(dataset):
        raise ValueError("The data set is empty")


def samples_at(dataset: Any, indices: list[int]) -> Any:
    fetch_many = getattr(dataset, "__getitems__", None)
    return fetch_many(indices) if fetch_many else [dataset[index] for index in indices]
