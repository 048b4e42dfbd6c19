"""Turns the `DataLoader` that a script gives a framework into what a `Session` needs."""

from bisect import bisect_right
from collections.abc import Callable, Sized
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, DataLoader

from shoal.protocol.spans import PASS, SEGMENT
from shoal.trainers.data.loader_passes import LoaderPasses
from shoal.trainers.data.source import (
    OrderedDataset,
    SampledBatches,
    SampleSource,
    check_dataset,
    source_for,
)
from shoal.trainers.data.streams.shards import as_shards


class Place(NamedTuple):
    """Where a sample lies for a stock trainer. Its batch is one of the loader's for each of `workers`."""

    batch: int
    """The batch's index in its pass."""
    batch_size: int
    step_size: int
    """The samples in all the batches that are accumulated with it."""


@dataclass(frozen=True)
class ScriptLoader:
    """All but `place` are a `Session`'s arguments of the same names."""

    source: SampleSource
    collate: Callable[[list[Any]], Any]
    loader_workers: int
    micro_batch: int | None
    place: Callable[[int], Place] | None
    """Takes a position that counts from the job's start. A stream has no places that are known ahead."""


def script_loader(
    loader: DataLoader[Any],
    *,
    workers: int = 1,
    accumulation: int = 1,
    most_batches: int | None = None,
    after_pass: Callable[[int], object] | None = None,
) -> ScriptLoader:
    """A step is `workers` × `accumulation` of the loader's batches, and no forward pass is more than one.

    Call this where the framework would first call `iter(loader)`, so that the order can be the same.

    Args:
        most_batches: How many of the loader's batches the framework takes in each pass, if it does not go
            on until the loader ends.
        after_pass: Called with a pass's number, to use up the random numbers that the framework would draw
            before the next pass, as for an evaluation's loader.
    """
    dataset, batches = loader.dataset, loader.batch_sampler
    collate: Callable[[list[Any]], Any] = loader.collate_fn
    if batches is None:  # Each of the data set's items is a whole batch.
        size, drop_last, collate = 1, False, lambda items: loader.collate_fn(items[0])
    elif isinstance(batches, BatchSampler) and type(batches).__iter__ is BatchSampler.__iter__:
        size, drop_last = batches.batch_size, batches.drop_last
    else:
        check_dataset(dataset)
        varied = _VariedBatches(loader, workers, accumulation, most_batches, after_pass)
        return ScriptLoader(varied, collate, loader.num_workers, None, varied.place)
    if as_shards(dataset) is not None:
        step = size * workers * accumulation
        stream = source_for(dataset, step, shuffle=False, drop_last=drop_last, processes=loader.num_workers)
        return ScriptLoader(stream, collate, loader.num_workers, size, None)
    check_dataset(dataset)

    def arrange(_: int, drawn: list[list[Any]]) -> list[Any]:
        return list(chain.from_iterable(drawn[: len(drawn) - len(drawn) % workers] if drop_last else drawn))

    passes = LoaderPasses(loader, arrange, most_batches=most_batches, after_pass=after_pass)
    if drop_last and not passes.typical and isinstance(dataset, Sized):
        raise ValueError(f"drop_last leaves nothing of {len(dataset)} samples at a batch of {size * workers}")
    even = _EvenBatches(dataset, passes, size, workers, accumulation)
    return ScriptLoader(even, collate, loader.num_workers, size, even.place)


class _DataAndOrder:
    """A newcomer checks that it has the job's data, and takes the job's order."""

    def __init__(self, fingerprint: Any, passes: Any) -> None:
        self._parts = {"samples": fingerprint, "order": passes}

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts.items():
            part.load_state_dict(state[name])


class _EvenBatches(OrderedDataset):
    """Every batch but a pass's last has the same size."""

    def __init__(
        self, dataset: Any, passes: LoaderPasses, size: int, workers: int, accumulation: int
    ) -> None:
        super().__init__(dataset, size * workers * accumulation, passes, shuffle=False, drop_last=False)
        self._joint_size = size * workers
        if self.batch_size > size:
            self.loader_batch = lambda position: position % self.size // size

    def fingerprint(self) -> Any:
        return _DataAndOrder(super().fingerprint(), self.sampler)

    def place(self, position: int) -> Place:
        within = position % self.size
        batch, step = within // self._joint_size, within // self.batch_size
        return Place(
            batch,
            min(self._joint_size, self.size - batch * self._joint_size),
            min(self.batch_size, self.size - step * self.batch_size),
        )


class _VariedBatches(SampledBatches):
    """A batch sampler's batches, joined into steps."""

    def __init__(
        self,
        loader: DataLoader[Any],
        workers: int,
        accumulation: int,
        most_batches: int | None,
        after_pass: Callable[[int], object] | None,
    ) -> None:
        self._workers, self._accumulation = workers, accumulation
        self._ends: dict[int, list[list[int]]] = {}
        """For each step of the latest passes, where its batches end."""
        passes = LoaderPasses(loader, self._join, most_batches=most_batches, after_pass=after_pass)
        super().__init__(loader.dataset, passes)
        self._ends.clear()
        self.loader_batch = self._loader_batch

    def fingerprint(self) -> Any:
        return _DataAndOrder(super().fingerprint(), self.sampler)

    def _loader_batch(self, position: int) -> int:
        return bisect_right(self._ends_at(position), position % SEGMENT)

    def place(self, position: int) -> Place:
        bounds, batch = [0, *self._ends_at(position)], self._loader_batch(position) // self._workers
        joint = bounds[batch * self._workers : (batch + 1) * self._workers + 1]
        return Place(
            position % PASS // SEGMENT * self._accumulation + batch, joint[-1] - joint[0], bounds[-1]
        )

    def _ends_at(self, position: int) -> list[int]:
        if (number := position // PASS) not in self._ends:
            self.sampler.order(0, number)
        return self._ends[number][position % PASS // SEGMENT]

    def _join(self, number: int, batches: list[list[Any]]) -> list[Any]:
        together = self._workers * self._accumulation
        steps = [batches[start : start + together] for start in range(0, len(batches), together)]
        self._ends[number] = [list(accumulate(map(len, step))) for step in steps]
        self._ends = {one: ends for one, ends in self._ends.items() if one >= number - 2}
        return [list(chain.from_iterable(step)) for step in steps]
