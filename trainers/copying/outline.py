"""A worker's state without the contents of its tensors, which travel apart."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from torch import Tensor

from shoal.trainers.copying.pieces import Piece, Pieces, checksums, cut, is_dense, is_plain
from shoal.trainers.sharding.tensors import local, placed, placement_of
from shoal.trainers.state.encoding import Tree, encode, from_bytes, to_bytes
from shoal.trainers.step.model_state import memory_of

_APART = "shoal.apart"


@dataclass
class Outline:
    tree: Tree = field(default_factory=dict)
    """Each plain tensor's place in it is held by its path. The others are there in full."""
    tensors: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    """The dtype, shape and strides of each, and whether it is on a device."""
    checksums: dict[Piece, int] = field(default_factory=dict)
    """Of every piece, unless only a slice is offered."""
    bundles: list[list[Piece]] = field(default_factory=list)
    """A slice's pieces. Those of one bundle are to come from one worker."""

    @property
    def offered(self) -> list[Piece]:
        return [*self.checksums, *chain(*self.bundles)]

    def to_bytes(self) -> Tensor:
        return to_bytes(vars(self))

    @classmethod
    def from_bytes(cls, content: Tensor) -> "Outline":
        return cls(**from_bytes(content))

    def filled(self, tensors: dict[str, Tensor]) -> Tree:
        """The state, with these tensors at their paths."""

        def fill(value: Any) -> Any:
            match value:
                case (str(tag), path, placement) if tag == _APART:
                    return placed(tensors[path], placement)
                case dict():
                    return type(value)({key: fill(item) for key, item in value.items()})
                case list() | tuple() | set():
                    return type(value)(map(fill, value))
            return value

        tree: Tree = fill(self.tree)
        return tree


class CutState:
    """A captured state as an outline and pieces. The pieces are views of the state's own tensors."""

    def __init__(self, tree: Tree) -> None:
        self.outline = Outline()
        self.pieces: Pieces = {}
        self._paths: dict[Hashable, str] = {}
        self.outline.tree = encode(tree, "", self._set_apart)

    def with_checksums(self) -> Outline:
        self.outline.checksums = dict(zip(self.pieces, checksums(self.pieces.values()), strict=True))
        return self.outline

    def pieces_of(self, tensor: Tensor) -> list[Piece]:
        """None, unless the state holds this very tensor, in memory that can be written to in place."""
        path = self._paths.get(memory_of(shard := local(tensor).detach()))
        return list(cut(path, shard)) if path and is_dense(shard) else []

    def _set_apart(self, path: str, tensor: Tensor) -> object:
        if not is_plain(shard := local(tensor)):
            return tensor
        while path in self.outline.tensors:  # Two keys of a dict can print alike.
            path += "'"
        # Tied weights travel once.
        if (
            not shard.numel()
            or (path := self._paths.setdefault(memory_of(shard), path)) not in self.outline.tensors
        ):
            shard = shard if is_dense(shard) else shard.contiguous()
            self.outline.tensors[path] = shard.dtype, tuple(shard.shape), shard.stride(), not shard.is_cpu
            self.pieces |= cut(path, shard)
        return _APART, path, placement_of(tensor)
