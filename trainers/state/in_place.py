"""Loads a registered dict in place, so that the script's other names for its parts stay attached."""

from collections import defaultdict, deque
from collections.abc import Iterable
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shoal.trainers.sharding.tensors import local, placement_of


class InPlaceLoader:
    """Each old object is overwritten once at most, since the script may have had it in two places.

    `owned` tensors are never overwritten: at first, `{"best": model.state_dict()}` holds the model's own.
    """

    def __init__(self, owned: Iterable[Tensor]) -> None:
        self._taken: dict[int, object] = {_address(tensor): tensor for tensor in owned}

    def fill(self, old: dict[Any, Any], new: dict[Any, Any]) -> None:
        items = [(key, self.update(_counterpart(old, key), item)) for key, item in new.items()]
        old.clear()
        for key, item in items:  # A Counter's `update` would add.
            old[key] = item

    def update(self, old: Any, new: Any) -> Any:
        """Returns `old` with the value of `new`, or else `new`."""
        if isinstance(old, tuple) and isinstance(new, tuple) and len(old) == len(new):
            items = [self.update(*pair) for pair in zip(old, new, strict=True)]
            kind: Any = type(old if _fields(new) in (None, _fields(old)) else new)
            return kind._make(items) if hasattr(kind, "_make") else type(new)(items)
        if not _fits(old, new) or _address(old) in self._taken:
            return new.to(old.device) if isinstance(old, Tensor) and _on_cpu(new) and not old.is_cpu else new
        self._taken[_address(old)] = old
        match old:
            case Tensor():
                local(old).detach().copy_(local(new))
            case np.ndarray():
                old[...] = new
            case dict():
                self.fill(old, new)
            case set():
                old.clear()
                old.update(new)
            case _:
                olds = iter(list(old))
                old.clear()
                old.extend(self.update(next(olds, None), item) for item in new)
        return old


def _fits(old: Any, new: Any) -> bool:
    match old, new:
        case Tensor(), Tensor():
            dense = old.layout == new.layout == torch.strided and 0 not in old.stride()
            alike = (old.shape, old.dtype, placement_of(old)) == (new.shape, new.dtype, placement_of(new))
            return dense and alike and (new.is_cpu or not old.is_cpu)
        case np.ndarray(), np.ndarray():
            return bool(old.flags.writeable) and (old.shape, old.dtype) == (new.shape, new.dtype)
        case deque(), deque():
            return bool(old.maxlen == new.maxlen)
    return isinstance(new, dict | list | set) and isinstance(old, type(new))


def _counterpart(old: dict[Any, Any], key: Any) -> Any:
    """The old value for a key. A defaultdict makes one, which then has the script's nested factories."""
    makes_own = isinstance(old, defaultdict) and isinstance(old.default_factory, FunctionType)
    return old[key] if makes_own else old.get(key)


def _fields(value: tuple[Any, ...]) -> object:
    return getattr(value, "_fields", None)


def _on_cpu(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_cpu


def _address(value: Any) -> int:
    dense = isinstance(value, Tensor) and value.layout == torch.strided
    return local(value).data_ptr() if dense else id(value)
