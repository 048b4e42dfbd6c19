"""Lets the workers of a sharded block save or restore as one, so that one's failure is a failure of all."""

import pickle
from collections.abc import Callable
from functools import cached_property
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from shoal.storage.checkpoints import DamagedCheckpoint, MissingFile, NewerFormat

T = TypeVar("T")


class CheckpointsUnreachable(Exception):
    """This node cannot see checkpoints that exist. Starting afresh would lose the job's work."""


class ModelDiffers(RuntimeError):
    """A checkpoint's tensors have other names or shapes than the model's."""


_VERDICTS = (MissingFile, DamagedCheckpoint, NewerFormat, CheckpointsUnreachable, ModelDiffers, OSError)
"""The errors that callers tell apart. Any other becomes a `RuntimeError`."""


class Block(Protocol):
    rank: int
    size: int
    sharded: bool

    def host_group(self, purpose: str) -> Any: ...

    def wait(self, pending: Any) -> None: ...


class Peers:
    """The workers that share one copy of the model: a sharded block's, or else this worker alone.

    One thread uses it, and all of the workers make the same calls in the same order.
    """

    def __init__(self, block: Block, purpose: str) -> None:
        self.rank, self.size = (block.rank, block.size) if block.sharded else (0, 1)
        self._block, self._purpose = block, purpose

    def each(self, action: Callable[[], T]) -> list[T]:
        """Returns every worker's result, by rank. If any fails, all raise the first one's error."""
        if self.size == 1:
            return [action()]
        own_error = None
        try:
            content = pickle.dumps((action(), None, ""))
        except Exception as error:
            kind = next((kind for kind in _VERDICTS if isinstance(error, kind)), RuntimeError)
            own_error, content = error, pickle.dumps((None, kind, str(error) or repr(error)))
        outcomes = [pickle.loads(one.numpy().data) for one in self._gather(content)]
        for rank, (_, kind, text) in enumerate(outcomes):
            if kind:
                everywhere = all(outcome[1:] == (kind, text) for outcome in outcomes)
                raise kind(text if everywhere else f"{text} (on worker {rank})") from own_error
        return [result for result, _, _ in outcomes]

    def first(self, action: Callable[[], T]) -> T:
        """Only the first worker acts, and all get its result or its error."""
        result: T = self.each(lambda: None if self.rank else action())[0]  # type: ignore[assignment]
        return result

    def own(self, action: Callable[[], T]) -> T:
        """Returns this worker's result, which is not sent to the others, once all have succeeded."""
        results: list[T] = []
        self.each(lambda: results.append(action()))
        return results[0]

    def _gather(self, content: bytes) -> list[Tensor]:
        sizes = [int(size) for size in self._gather_alike(torch.tensor([len(content)], device="cpu"))]
        padded = torch.frombuffer(bytearray(content.ljust(max(sizes))), dtype=torch.uint8)
        return [one[:size] for one, size in zip(self._gather_alike(padded), sizes, strict=True)]

    def _gather_alike(self, own: Tensor) -> list[Tensor]:
        gathered = [torch.empty_like(own) for _ in range(self.size)]
        self._block.wait(self._group.allgather([gathered], [own]))
        return gathered

    @cached_property
    def _group(self) -> Any:
        return self._block.host_group(self._purpose)
