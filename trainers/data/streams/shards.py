"""A stream of samples that comes in shards, whose lengths are unknown until they have been read."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import copy
from numbers import Integral
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from shoal.trainers.data.streams import hugging_face
from shoal.trainers.data.streams.files import ShardFiles
from shoal.trainers.data.streams.paths import list_shards, shard_name


class Shards(IterableDataset[Any]):
    """A data set that is read file by file. `read(path)` yields a shard's samples, the same each time.

    `paths` is a list, or one folder, pattern or `s3://` prefix. Paths are sorted, and shards of any other
    kind, such as numbers, keep their order. For a shard on S3, `read` gets the path of a local copy.

    A `Loop` reads `interleave` shards at once, and shuffles each through a buffer of `buffer` samples.
    Iterating yields every sample, unshuffled. The processes of a `DataLoader` divide the shards.
    """

    def __init__(
        self, paths: Any, read: Callable[[Any], Iterable[Any]], *, buffer: int = 1000, interleave: int = 8
    ) -> None:
        if not callable(read):
            raise TypeError(
                f"`read` must be a function that yields a shard's samples, not a {type(read).__name__}"
            )
        for name, value in {"buffer": buffer, "interleave": interleave}.items():
            if not isinstance(value, Integral) or value < 1:
                raise ValueError(f"{name} must be a whole number, at least 1, not {value!r}")
        self.paths = list_shards(paths)
        self.read, self.buffer, self.interleave = read, int(buffer), int(interleave)

    def __iter__(self) -> Iterator[Any]:
        indices = range(len(self.paths))
        if loader := get_worker_info():
            indices = indices[loader.id :: loader.num_workers]
        files = ShardFiles(self.paths)
        for place, index in enumerate(indices):
            files.fetch_ahead(indices[place + 1 : place + 2])
            yield from self.shard(index)

    def shard(self, index: int) -> Iterator[Any]:
        """One shard's samples, unshuffled."""
        with ShardFiles(self.paths).local(index) as path:
            yield from self.samples_of(index, path)

    def samples_of(self, index: int, local_path: Any, pass_number: int | None = None) -> Iterator[Any]:
        """The same, for a caller that has fetched the shard."""
        try:
            samples = self._read_in_pass(local_path, pass_number)
            # Iterating over any of these would yield keys, letters or columns.
            if samples is None or isinstance(samples, Mapping | str | bytes) or hasattr(samples, "columns"):
                raise TypeError(f"`read` must yield samples, and it returned a {type(samples).__name__}")
            yield from samples
        except Exception as error:
            raise RuntimeError(
                f"Reading {self.describe(index)} failed with {type(error).__name__}: {error}"
            ) from error

    def describe(self, index: int) -> str:
        return f"the shard {shard_name(self.paths[index])}"

    def _read_in_pass(self, path: Any, pass_number: int | None) -> Iterable[Any]:
        return self.read(path)


class DatasetShards(Shards):
    """The shards of an iterable data set, which have only numbers."""

    def describe(self, index: int) -> str:
        return f"shard {index} of the data set" if len(self.paths) > 1 else "the data set"


class _OneShard(DatasetShards):
    """Each reading has a copy of the data set, since some keep their place in an attribute.

    The copy's `set_epoch` follows the pass. The script's own calls would change a pass that is under way.
    """

    def __init__(self, dataset: IterableDataset[Any]) -> None:
        self._dataset = copy(dataset)
        super().__init__([0], lambda path: self._read_in_pass(path, None))

    def _read_in_pass(self, path: Any, pass_number: int | None) -> Iterable[Any]:
        dataset = copy(self._dataset)
        if pass_number is not None and (set_epoch := getattr(dataset, "set_epoch", None)):
            set_epoch(pass_number)
        return iter(dataset)


def as_shards(dataset: Any) -> Shards | None:
    """The data set as shards, or None if it is not a stream."""
    if isinstance(dataset, Shards):
        return dataset
    if hugging_face.is_stream(dataset):
        count, read = hugging_face.split(dataset)
        return DatasetShards(range(count), read)
    if isinstance(dataset, IterableDataset):
        return _OneShard(dataset)
    return None
