"""The training loader as Lightning sees it, and its batches on their way to Lightning."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from shoal.trainers.lightning import internals


class TrainingLoader:
    """Has the length that the loader would have on each of `workers` ranks of DDP.

    From that Lightning works out `num_training_batches` and `estimated_stepping_batches`.
    """

    def __init__(self, loader: DataLoader[Any], workers: int) -> None:
        self.loader, self.workers = loader, workers

    def __len__(self) -> int:
        batches, rest = divmod(len(self.loader), self.workers)
        return batches + bool(rest and not getattr(self.loader.batch_sampler, "drop_last", False))

    def __iter__(self) -> Iterator[Any]:
        """A generator, so that Lightning's `iter` starts no process and draws no random number."""
        yield from self.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "loader"), name)


@dataclass
class HostBatch:
    """Keeps the session from moving a batch to the device, which is for Lightning's hooks to do."""

    content: Any

    def pin_memory(self) -> "HostBatch":
        return HostBatch(internals.pinned(self.content))


def collate_on_host(collate: Callable[[list[Any]], Any], samples: list[Any]) -> HostBatch:
    return HostBatch(collate(samples))
