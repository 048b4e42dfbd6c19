"""A worker's encoded state as a sharded checkpoint holds it, where a tensor is known by its path."""

import hashlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from torch import Tensor

from shoal.trainers.sharding.tensors import is_distributed
from shoal.trainers.state.encoding import Tree, device_mark_of
from shoal.trainers.state.sharded.planning import own_box

Path = tuple[Hashable, ...]

REFERENCE = "shoal.shards"
"""Begins a tuple that stands for a tensor: its index's file, its key there, and its placements, or None."""
OWN_PART = "averager"
"""It is flat vectors over a worker's own shards, so every worker stores its own."""


def map_leaves(value: Any, change: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """Calls `change` on every value, outermost first, and goes into those for which it returns None."""
    if (changed := change(path, value)) is not None:
        return changed
    if mark := device_mark_of(value):  # A tensor has the same path whether or not it was on a GPU.
        return *mark, map_leaves(value[-1], change, path)
    if isinstance(value, dict):
        return type(value)({key: map_leaves(item, change, (*path, key)) for key, item in value.items()})
    if type(value) in (list, tuple, set):
        return type(value)(map_leaves(item, change, (*path, index)) for index, item in enumerate(value))
    return value


def leaves(tree: Any, kind: type) -> dict[Path, Any]:
    found: dict[Path, Any] = {}
    map_leaves(tree, lambda path, value: found.setdefault(path, value) if isinstance(value, kind) else None)
    return found


def key_of(path: Path) -> str:
    return "/".join(map(repr, path))


def optimizers_in(stepper: Tree) -> list[Tree]:
    return [stepper, *stepper.get("other_optimizers", [])]


def is_like_torchs(part: Tree) -> bool:
    """Whether one of `optimizers_in` has torch's state dict. A script's own wrapper may have any."""
    state = part["optimizer"]
    return "groups" in part and isinstance(state, dict) and {"state", "param_groups"} <= state.keys()


def key_optimizers_by_name(tree: Tree) -> None:
    """A parameter's index in its optimiser changes when a pipeline is cut elsewhere. Its name does not."""
    for state, names in _named_indices(tree):
        state["state"] = {names.get(index, index): own for index, own in state["state"].items()}


def key_optimizers_by_index(tree: Tree) -> None:
    for state, names in _named_indices(tree):
        indices = {name: index for index, name in names.items()}
        state["state"] = {indices.get(name, name): own for name, own in state["state"].items()}


def _named_indices(tree: Tree) -> Iterator[tuple[Tree, dict[int, str]]]:
    for part in filter(is_like_torchs, optimizers_in(tree["stepper"])):
        indices = [index for group in part["optimizer"]["param_groups"] for index in group["params"]]
        names = [name for group in part["groups"] for name in group]
        yield part["optimizer"], dict(zip(indices, names, strict=False))


def layout_of(model: Tree) -> str:
    """It is equal for workers that hold the same parts of the same tensors."""
    tensors = {name: value for name, value in model.items() if isinstance(value, Tensor)}
    boxes = [(name, own_box(one) if is_distributed(one) else one.shape) for name, one in tensors.items()]
    return hashlib.sha256(repr(boxes).encode()).hexdigest()


def model_name_in(path: Path, names: Any) -> str | None:
    """The model's tensor that a value belongs to, as `module.head.bias` in an average does to `head.bias`."""
    for key in path[1:]:
        parts = key.replace("_orig_mod.", "").split(".") if isinstance(key, str) else []
        for start in range(len(parts)):
            if (name := ".".join(parts[start:])) in names:
                return name
    return None


def without_partial(placements: Any) -> list[Any]:
    from torch.distributed.tensor import Replicate

    return [Replicate() if one.is_partial() else one for one in placements]
