"""Splits a Hugging Face `IterableDataset` into its shards, where that leaves its samples as they are."""

import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

_SPLITTABLE = {
    "ArrowExamplesIterable",
    "BufferShuffledExamplesIterable",
    "ExamplesIterable",
    "FilteredExamplesIterable",
    "FormattedExamplesIterable",
    "InterleavedShardsExamplesIterable",
    "MappedExamplesIterable",
    "RebatchedArrowExamplesIterable",
    "SelectColumnsIterable",
    "VerticallyConcatenatedMultiSourcesExamplesIterable",
}
"""The stages that treat each shard alike. Others do not: once split, `skip(1000)` skips a few samples of
every shard, and so would train on what `take(1000)` had set aside for validation."""


def is_stream(dataset: Any) -> bool:
    datasets = sys.modules.get("datasets")  # A script's own module may have this name too.
    return isinstance(dataset, getattr(datasets, "IterableDataset", ()))


def split(dataset: Any) -> tuple[int, Callable[[int], Iterable[Any]]]:
    """The number of shards, and the function that reads one."""
    if getattr(dataset, "_distributed", None):
        raise ValueError("Pass the whole data set, without split_dataset_by_node: the loop deals the samples")
    if _can_split(dataset):
        return dataset.num_shards, partial(shard, dataset)
    if (count := dataset.num_shards) > 1:
        warnings.warn(
            f"This data set's {count} shards are read as one, so every worker reads all of them. After take, "
            "skip, repeat, interleave_datasets or with_indices, splitting it would change its samples",
            stacklevel=2,
        )
    # This makes a new data set, whose order does not follow the script's calls of `set_epoch`.
    return 1, lambda _: dataset.skip(0)


def splits_exactly(dataset: Any) -> bool:
    """Whether its shards hold just the samples of the whole. A batched `map` may join those of two shards."""
    batched = any(getattr(stage, "batched", False) for stage in _stages(dataset))
    return _can_split(dataset) and not (batched or dataset.epoch or getattr(dataset, "_distributed", None))


def shard(dataset: Any, index: int) -> Any:
    part = dataset.shard(dataset.num_shards, index)
    # `shuffle` adds a stage that mixes shards. With only one it changes no sample, but it runs the earlier
    # stages on a thread, and it sleeps for five seconds at the end of a Parquet file.
    for stage in _stages(part):
        if _kind(getattr(stage, "ex_iterable", None)) == "InterleavedShardsExamplesIterable":
            stage.ex_iterable = stage.ex_iterable.ex_iterable
    return part


def _can_split(dataset: Any) -> bool:
    stages = _stages(dataset)
    return all(_kind(stage) in _SPLITTABLE and not getattr(stage, "with_indices", False) for stage in stages)


def _stages(dataset: Any) -> Iterator[Any]:
    """These are private names. If they change, the stages are unknown, and the data set is read as one."""
    waiting: list[Any] = [getattr(dataset, "_ex_iterable", None)]
    while waiting:
        yield (stage := waiting.pop())
        waiting += (
            [stage.ex_iterable] if hasattr(stage, "ex_iterable") else getattr(stage, "ex_iterables", [])
        )


def _kind(stage: Any) -> str:
    return type(stage).__name__
