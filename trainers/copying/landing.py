"""Finds the memory in which another worker's state is to land: this worker's own tensors, where they fit."""

import math
from bisect import bisect
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shoal.trainers.copying.outline import Outline
from shoal.trainers.copying.pieces import PIECE_ELEMENTS, Piece, Pieces, checksums, cut, is_dense, is_plain
from shoal.trainers.sharding.tensors import local, placement_of
from shoal.trainers.state.encoding import Tree, encode
from shoal.trainers.state.worker_state import WorkerState
from shoal.trainers.step.model_state import memory_of

_CPU = torch.device("cpu")


class Landing:
    """Once the `missing` pieces have been filled, `tree` is the outline's state.

    A tensor that this worker lacks, such as a new optimiser's moment, is made where it will stay. Unless
    `in_place`, none of the worker's tensors is written to, and those that differ land in host memory.
    Pieces that are `kept` stay as they are, if they are still the worker's own.
    """

    def __init__(
        self, outline: Outline, state: WorkerState, *, in_place: bool = True, kept: Pieces | None = None
    ) -> None:
        self.outline = outline
        self.pieces: Pieces = {}
        self._tensors: dict[str, Tensor] = {}
        own, guarded = _own_tensors(state)
        fitting = {path: own[path] for path, kind in outline.tensors.items() if _fits(own.get(path), *kind)}
        for path, tensor in fitting.items():
            self._use(path, tensor)
        same = {piece for piece, one in (kept or {}).items() if _is_same_memory(self.pieces.get(piece), one)}
        same |= self._same_as_outlines(
            [one for one in outline.checksums if one in self.pieces and one not in same]
        )
        differing = {path for path, _ in self.pieces.keys() - same}
        for path, (dtype, shape, strides, on_device) in outline.tensors.items():
            if path not in fitting or (path in differing and (path in guarded or not in_place)):
                device = state.device if on_device and in_place and path not in own else _CPU
                self._use(path, tensor := _zeros(dtype, shape, strides, device))
                same -= cut(path, tensor).keys()
        self.missing = [piece for piece in outline.offered if piece not in same]

    @property
    def tree(self) -> Tree:
        return self.outline.filled(self._tensors)

    def _use(self, path: str, tensor: Tensor) -> None:
        self._tensors[path] = tensor
        self.pieces |= cut(path, tensor)

    def _same_as_outlines(self, pieces: Collection[Piece]) -> set[Piece]:
        own = checksums(self.pieces[piece] for piece in pieces)
        return {piece for piece, one in zip(pieces, own, strict=True) if one == self.outline.checksums[piece]}


def _zeros(dtype: torch.dtype, shape: Any, strides: Any, device: torch.device) -> Tensor:
    """A follower's steps read a tensor before all its pieces have come."""
    if device != _CPU or (size := math.prod(shape)) < PIECE_ELEMENTS:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device).zero_()
    # NumPy leaves it to the system to clear each page when it is first used, and so not all in one round.
    return torch.from_numpy(np.zeros(size * dtype.itemsize, np.uint8)).view(dtype).as_strided(shape, strides)


def _is_same_memory(own: Tensor | None, other: Tensor) -> bool:
    return own is not None and memory_of(own) == memory_of(other)


def _fits(own: Tensor | None, dtype: torch.dtype, shape: Any, strides: Any, on_device: bool) -> bool:
    if own is None or (own.dtype, tuple(own.shape), own.is_cpu) != (dtype, shape, not on_device):
        return False
    return all(size < 2 or a == b for size, a, b in zip(shape, own.stride(), strides, strict=True))


def _own_tensors(state: WorkerState) -> tuple[dict[str, Tensor], set[str]]:
    """The worker's tensors by their paths, and the paths of those that must not be written to.

    Memory belongs to the first path that shows it. Dicts come last, because `{"best": model.state_dict()}`
    holds the model's own tensors until the script replaces them.
    """
    found: dict[str, Tensor] = {}
    guarded: set[str] = set()
    taken: defaultdict[torch.device, list[tuple[int, int]]] = defaultdict(list)

    def note(path: str, tensor: Tensor) -> None:
        placement_of(tensor)  # This makes its mesh known.
        if not (is_plain(shard := local(tensor)) and is_dense(shard)) or shard.is_inference():
            return
        spans, span = taken[shard.device], (shard.data_ptr(), shard.data_ptr() + shard.nbytes)
        at = bisect(spans, span)
        if all(end <= span[0] or span[1] <= start for start, end in spans[max(at - 1, 0) : at + 1]):
            spans.insert(at, span)
            found[path] = shard

    tree = state.capture()
    registered = tree.pop("registered")
    encode(tree, "", note)
    for name in sorted(registered, key=lambda name: isinstance(state.registered[name], dict)):
        before = set(found)
        encode({"registered": {name: registered[name]}}, "", note)
        if not state.loads_in_place(name):
            guarded |= found.keys() - before
    return found, guarded
