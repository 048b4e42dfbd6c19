"""Loads an evaluation's batches, ahead of their turn if there are loader processes.

By the time of an evaluation the worker has threads, connections and perhaps CUDA, and must not fork. So the
processes are forked early, and are sent each data set as a pickle. Whatever they cannot load just as the
worker would, the worker loads itself.
"""

import io
import pickle
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from enum import Enum
from functools import partial
from itertools import count, cycle, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shoal.trainers.data.evaluation_parts import Parts
from shoal.trainers.data.loader_process import LoaderFailed, LoaderProcess
from shoal.trainers.seeds import Purpose, Seeds, seed_all

Collate = Callable[[list[Any]], Any]

_POSITIONS_PER_PART = 1_000_003
_LARGEST_PICKLE = 256 << 20
"""Each process gets a copy of the data set. One that is larger than this has its samples in memory."""


class Batch(NamedTuple):
    inputs: Any
    samples: int
    part: int
    number: int
    """Its place in its part."""

    @property
    def position(self) -> int:
        """Decides the random numbers that are drawn for the batch."""
        return _position(self.part, self.number)


class EvaluationLoader:
    def __init__(self, collate: Collate, seeds: Seeds, processes: int) -> None:
        self._collate, self._seeds = collate, seeds
        self._processes = [LoaderProcess(partial(_load_in_process, collate)) for _ in range(processes)]

    def batches(self, parts: Parts, indices: range) -> Generator[Batch, None, None]:
        """Yields the batches of these parts, in order."""
        index, done, failure = indices.start, 0, None
        if self._processes and parts.repeatable:
            try:
                with closing(self._load_ahead(parts, indices)) as batches:
                    for batch in batches:
                        index, done = batch.part, batch.number + 1
                        yield batch
                return
            except LoaderFailed as error:
                failure = str(error)
        # If the data set itself is at fault, its error is raised here, with its own traceback.
        yield from islice(self._load_here(parts, range(index, indices.stop)), done, None)
        if failure:
            warnings.warn(f"Evaluation batches are not loaded ahead: {failure}", stacklevel=1)

    def _load_here(self, parts: Parts, indices: range) -> Iterator[Batch]:
        for index in indices:
            yield from _load(parts, index, self._collate, partial(self._seeds.use, Purpose.EVALUATION))

    def _load_ahead(self, parts: Parts, indices: range) -> Generator[Batch, None, None]:
        pickled, processes = _pickled(parts), self._processes[: len(indices)]
        with ExitStack() as stack:
            streams = [
                stack.enter_context(process.running(pickled, indices[first :: len(processes)], self._seeds))
                for first, process in enumerate(processes)
            ]
            batches = (batch for _, stream in zip(indices, cycle(streams)) for batch in iter(stream, None))
            # The processes do not see what the script has changed since they were forked.
            first_batch = list(islice(self._load_here(parts, indices), 1))
            _check_same(first_batch, list(islice(batches, 1)))
            yield from first_batch
            yield from batches


def _load(parts: Parts, index: int, collate: Collate, seed: Callable[[int], None]) -> Iterator[Batch]:
    unread = parts.read(index)
    for number in count():
        seed(_position(index, number))
        if (read := next(unread, None)) is None:
            return
        samples, size = read
        yield Batch(collate(samples), size, index, number)


def _load_in_process(
    collate: Collate, pickled: bytes, indices: range, seeds: Seeds
) -> Iterator[Batch | None]:
    """Yields None after each part."""
    parts = pickle.loads(pickled)
    for index in indices:
        yield from _load(parts, index, collate, lambda at: seed_all(seeds.of(Purpose.EVALUATION, at)))
        yield None


def _position(part: int, number: int) -> int:
    return part * _POSITIONS_PER_PART + number


class _DatasetPickler(pickle.Pickler):
    """Gives up early on arrays that are too large to copy, or that a forked process cannot use."""

    array_bytes = 0

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, Tensor):
            if not value.is_cpu:
                raise ValueError("it holds tensors on a GPU")
            self.array_bytes += value.untyped_storage().nbytes()
        elif isinstance(value, np.ndarray):
            self.array_bytes += value.nbytes
        _check_size(self.array_bytes)
        return NotImplemented


class _BoundedBuffer(io.BytesIO):
    def write(self, content: Any) -> int:
        _check_size(self.tell() + len(content))
        return super().write(content)


def _check_size(size: int) -> None:
    if size > _LARGEST_PICKLE:
        raise ValueError(f"it holds more than {_LARGEST_PICKLE >> 20} MB in memory")


def _pickled(parts: Parts) -> bytes:
    buffer = _BoundedBuffer()
    try:
        _DatasetPickler(buffer, protocol=4).dump(parts)
    except Exception as error:
        raise LoaderFailed(f"the data set cannot be sent to the loader processes ({error})") from None
    return buffer.getvalue()


def _check_same(own: list[Batch], loaded_ahead: list[Batch]) -> None:
    with suppress(RuntimeError):  # Some batches cannot be compared, such as those with sparse tensors.
        if _same(own, loaded_ahead):
            return
    raise LoaderFailed("a loader process made a different first batch than the worker did")


def _same(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    match one:
        case Tensor():
            # The loader processes compute on one thread, which may round differently.
            alike = one.shape == other.shape and one.dtype == other.dtype and one.device == other.device
            if alike and one.is_floating_point():
                return torch.allclose(one, other, atol=1e-6, equal_nan=True)
            return alike and torch.equal(one, other)
        case np.ndarray():
            return np.array_equal(one, other, equal_nan=one.dtype.kind == "f")
        case Mapping():
            return _same(list(one.items()), list(other.items()))
        case list() | tuple():
            return len(one) == len(other) and all(map(_same, one, other))
    # The pickles of equal tensors differ, so an object that may hold some is compared by its attributes.
    if hasattr(one, "__dict__") and not callable(one) and not isinstance(one, Enum):
        return _same(vars(one), vars(other))
    return pickle.dumps(one) == pickle.dumps(other)
