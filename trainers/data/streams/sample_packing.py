"""Turns a list of samples into bytes and back, for the way from a loader process to the worker.

Pickling a small tensor takes far longer than reading it, so those that are alike travel stacked.
"""

import io
import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


def pickled(message: object) -> bytes:
    file = io.BytesIO()
    _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(message)
    return file.getvalue()


class _Packed(NamedTuple):
    """Unpickling it gives `unpack(*arguments)`."""

    unpack: Callable[..., list[Any]]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.unpack, self.arguments


def packed(values: Sequence[Any]) -> Any:
    """What to pickle in the place of these values. It is unpickled as a list of them."""
    kind = type(values[0]) if _alike(values, type) else None
    if kind is tuple and values[0] and _alike(values, len):
        return _Packed(_tuples, tuple(map(packed, zip(*values, strict=True))))
    if kind is dict and values[0] and _alike(values, tuple):
        return _Packed(_dicts, (list(values[0]), packed([tuple(value.values()) for value in values])))
    if kind is Tensor and _alike(values, attrgetter("dtype")):
        with suppress(RuntimeError):  # They differ in shape.
            return _Packed(list, (torch.stack(tuple(values)),))
    if kind is np.ndarray and values[0].ndim and _alike(values, attrgetter("dtype", "shape")):
        return _Packed(list, (np.array(values, values[0].dtype),))
    return list(values)


def _alike(values: Sequence[Any], trait: Callable[[Any], Any]) -> bool:
    return len(set(map(trait, values))) == 1


def _tuples(*columns: list[Any]) -> list[Any]:
    return list(zip(*columns, strict=True))


def _dicts(keys: list[Any], rows: list[Any]) -> list[Any]:
    return [dict(zip(keys, row, strict=True)) for row in rows]


class _Pickler(pickle.Pickler):
    """torch's own way is slow, and would send the whole of a tensor with each of its views."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            return NotImplemented
        if type(value) is Tensor:
            with suppress(TypeError, RuntimeError):  # NumPy lacks some types, such as bfloat16.
                return torch.from_numpy, (value.numpy(),)
        if value.untyped_storage().nbytes() <= value.nbytes:
            return NotImplemented
        alone: Any = value.detach().clone()
        return alone.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
