"""The source of samples: what a position in the ledger means.

The coordinator deals only positions. A new kind of data is a class here, and a case in `source_for`.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Protocol

from torch.utils.data import DataLoader, IterableDataset

from shoal.trainers.data.fingerprint import DatasetFingerprint
from shoal.trainers.data.shuffle import Shuffle

_shuffle = lru_cache(1)(Shuffle)


class SampleSource(Protocol):
    def __len__(self) -> int:
        """The number of positions in an epoch."""

    def read(self, seed: int, epoch: int, positions: Sequence[int]) -> Any:
        """The samples at these positions, not yet collated. Every process must get the same ones."""

    def fingerprint(self) -> DatasetFingerprint:
        """What a newcomer compares with the job's, to find out whether it has the same data."""


class ShuffledDataset:
    """A data set that is read by index. A position is a place in the epoch's shuffled order."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self._size = dataset, len(dataset)

    def __len__(self) -> int:
        return self._size

    def read(self, seed: int, epoch: int, positions: Sequence[int]) -> Any:
        return samples_at(self._dataset, _shuffle(self._size, seed, epoch)[positions].tolist())

    def fingerprint(self) -> DatasetFingerprint:
        return DatasetFingerprint(self._dataset)


def source_for(dataset: Any) -> SampleSource:
    check_dataset(dataset)
    return ShuffledDataset(dataset)


def check_dataset(dataset: Any) -> None:
    if isinstance(dataset, DataLoader):
        raise TypeError(
            "Pass the data set, not a DataLoader: the loop deals the samples and makes the batches"
        )
    indexable = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if isinstance(dataset, IterableDataset) or not indexable:
        raise TypeError(
            f"The loop deals samples to workers by index, so it needs a data set with __len__ and "
            f"__getitem__, not a {type(dataset).__name__}"
        )
    if not len(dataset):
        raise ValueError("The data set is empty")


def samples_at(dataset: Any, indices: list[int]) -> Any:
    fetch_many = getattr(dataset, "__getitems__", None)
    return fetch_many(indices) if fetch_many else [dataset[index] for index in indices]
