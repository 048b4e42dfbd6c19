"""A stream of samples that comes in shards, whose lengths are unknown until they have been read."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import IterableDataset


class Shards(IterableDataset[Any]):
    def __init__(
        self, paths: Any, read: Callable[[Any], Iterable[Any]], *, buffer: int = 1000, interleave: int = 8
    ) -> None:
        self.paths = [paths] if isinstance(paths, str) else sorted(paths)
        if not self.paths:
            raise ValueError("Shards was given no paths")
        self.read, self.buffer, self.interleave = read, buffer, interleave

    def __iter__(self) -> Iterator[Any]:
        for path in self.paths:
            yield from self.read(path)


def as_shards(dataset: Any) -> Shards | None:
    """The data set as shards, or None if it is not a stream."""
    if isinstance(dataset, Shards):
        return dataset
    return Shards([0], lambda _: dataset) if isinstance(dataset, IterableDataset) else None
