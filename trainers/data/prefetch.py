"""Loads batches in other processes, before they are needed."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

Key = TypeVar("Key")


class _Loads(Dataset[Any], Generic[Key]):
    def __init__(self, load: Callable[[Key], Any]) -> None:
        self._load = load

    def __getitem__(self, key: Key | None) -> Any:
        return None if key is None else self._load(key)


def _unchanged(batch: Any) -> Any:
    return batch


class Prefetcher(Generic[Key]):
    """One endless `DataLoader`, fed with guessed keys. A resize wastes a few, and restarts no process."""

    def __init__(self, load: Callable[[Key], Any], processes: int, *, pin: bool) -> None:
        self._guesses: Iterator[Key] = iter(())
        self._asked: deque[Key | None] = deque()
        loader = DataLoader(
            _Loads(load),
            batch_size=None,
            sampler=self._keys(),
            num_workers=processes,
            collate_fn=_unchanged,
            pin_memory=pin,
            generator=torch.Generator(),  # Or it would use up one of the script's own numbers.
        )
        self._batches = iter(loader)

    def get(self, key: Key, guesses: Iterator[Key]) -> Any:
        """`guesses` starts with this key. It is used only if the earlier guesses were wrong."""
        if key not in self._asked:
            self._guesses = guesses
        while True:
            batch = next(self._batches)
            if self._asked.popleft() == key:
                return batch

    def _keys(self) -> Iterator[Key | None]:
        while True:
            self._asked.append(next(self._guesses, None))
            yield self._asked[-1]
