"""Converts a script's values to plain data that `torch.load(weights_only=True)` accepts, and back."""

import io
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path, PurePath
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

Tree = dict[str, Any]
TensorMapper = Callable[[str, Tensor], Any]
"""Called with each tensor and its path. Returns what to put in the tensor's place, such as a copy."""

_TAG = "shoal.value"
"""Begins a tuple that stands for a value of another type. Being a tuple, that can still be a dict's key."""
_ATOMS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)
_DEEPEST_DEFAULT = 4
"""A defaultdict's default may be another, without end."""


def as_it_is(_path: str, tensor: Tensor) -> Tensor:
    return tensor


def noting_devices(keep: TensorMapper) -> TensorMapper:
    """Marks tensors that are on a device, where no module or optimiser will move them back to it."""
    return lambda path, tensor: keep(path, tensor) if tensor.is_cpu else (_TAG, "device", keep(path, tensor))


def device_mark_of(value: Any) -> tuple[str, str] | None:
    """What `noting_devices` has put before a tensor, if this is one of its tuples."""
    return (_TAG, "device") if _is_tagged(value, "device") else None


def _is_tagged(value: Any, kind: str) -> bool:
    return type(value) is tuple and all(type(one) is str for one in value[:2]) and value[:2] == (_TAG, kind)


def encode(value: Any, path: str, keep: TensorMapper = as_it_is, depth: int = 0) -> Any:
    if type(value) is bytes and not value:  # Its pickle calls `bytes`, which `weights_only` refuses.
        return _TAG, "empty bytes"
    if type(value) in _ATOMS:
        return value

    def each(items: Iterable[Any]) -> list[Any]:
        return [encode(item, f"{path}[{index}]", keep, depth) for index, item in enumerate(items)]

    match value:
        case Tensor():
            return keep(path, value.detach())
        case np.generic() if type(value.item()) in _ATOMS:
            return _TAG, "numpy scalar", value.dtype.str, value.item()
        case np.ndarray() if value.dtype.kind not in "OV":
            content = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
            return _TAG, "numpy array", value.dtype.str, value.shape, content
        case PurePath():
            return _TAG, "path", str(value)
        case dict():
            items = {
                encode(key, path): encode(item, f"{path}[{key!r}]", keep, depth)
                for key, item in value.items()
            }
            if isinstance(value, defaultdict):
                return _TAG, "defaultdict", items, _default_of(value, path, depth)
            return next(kind for kind in (Counter, OrderedDict, dict) if isinstance(value, kind))(items)
        case deque():
            return _TAG, "deque", each(value), value.maxlen
        case tuple() if hasattr(value, "_fields"):
            return _TAG, "namedtuple", type(value).__name__, value._fields, tuple(each(value))
        case frozenset():
            return _TAG, "frozenset", tuple(each(value))
        case list() | tuple() | set():
            return next(kind for kind in (list, tuple, set) if isinstance(value, kind))(each(value))
    raise TypeError(
        f"{path} is a {type(value).__name__}, which a checkpoint cannot hold: "
        "use tensors, arrays, numbers, strings, and lists, tuples, sets or dicts of them"
    )


def _default_of(mapping: defaultdict[Any, Any], path: str, depth: int) -> list[Any]:
    """A factory cannot be stored, but what it makes can. A method, such as a counter's, is not called."""
    factory = mapping.default_factory
    if depth == _DEEPEST_DEFAULT or not isinstance(factory, type | FunctionType | partial):
        return []
    try:
        return [encode(factory(), path, lambda _, tensor: tensor.clone(), depth + 1)]
    except TypeError:
        return []


def decode(value: Any, device: torch.device | None = None, *, copy: bool = True) -> Any:
    """Pass a device for a script's own values. Their tensors are then where the originals were, as copies
    unless `copy` is off."""
    if type(value) in _ATOMS:
        return value
    if isinstance(value, Tensor):
        return value.clone() if device and copy else value
    inner = partial(decode, device=device, copy=copy)
    if isinstance(value, dict):
        return type(value)({decode(key): inner(item) for key, item in value.items()})
    if not (isinstance(value, tuple) and value and isinstance(value[0], str) and value[0] == _TAG):
        return type(value)(inner(item) for item in value)
    match value[1:]:
        case "device", tensor:
            return tensor.to(device, copy=copy)
        case "numpy scalar", dtype, item:
            return np.dtype(dtype).type(item)
        case "numpy array", dtype, shape, content:
            return np.frombuffer(content.numpy().tobytes(), dtype).reshape(shape).copy()
        case ("empty bytes",):
            return b""
        case "path", text:
            return Path(text)
        case "defaultdict", items, default:
            return defaultdict(partial(decode, default[0], device) if default else None, inner(items))
        case "deque", items, longest:
            return deque(inner(items), longest)
        case "namedtuple", name, fields, items:
            return namedtuple(name, fields)(*inner(items))
        case "frozenset", items:
            return frozenset(decode(items))
    raise ValueError(f"The saved state holds a {value[1]}, which this release of Shoal cannot read")


def stored_apart(checksum: str, tensor: Tensor) -> tuple[Any, ...]:
    """Stands in a checkpoint's state for a frozen tensor, whose bytes are a file of their own."""
    return _TAG, "frozen", checksum, tensor.dtype, tensor.shape


def frozen_reference(value: Any) -> tuple[str, torch.dtype, torch.Size] | None:
    """The checksum, type and shape, if this stands for a tensor that is `stored_apart`."""
    return value[2:] if _is_tagged(value, "frozen") else None


def with_frozen(value: Any, read: Callable[[str], bytes]) -> Any:
    """Puts back the tensors that were `stored_apart`. `read` takes a checksum."""
    if reference := frozen_reference(value):
        checksum, dtype, shape = reference
        return torch.frombuffer(bytearray(read(checksum)), dtype=dtype).view(shape)
    match value:
        case dict():
            return type(value)({key: with_frozen(item, read) for key, item in value.items()})
        case list() | tuple() | set():
            return type(value)(with_frozen(item, read) for item in value)
    return value


def to_bytes(tree: Tree) -> Tensor:
    buffer = io.BytesIO()
    torch.save(tree, buffer)
    return torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)


def from_bytes(content: Tensor | bytes) -> Tree:
    source = io.BytesIO(content.numpy().data if isinstance(content, Tensor) else content)
    tree: Tree = torch.load(source, map_location="cpu", weights_only=True)
    return tree
