"""What a script's `score` function may return for a batch, and how the batches' values are combined."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, SupportsFloat

import numpy as np
import torch
from torch import Tensor

from shoal.trainers.sharding.tensors import whole
from shoal.trainers.state.encoding import Tree, decode, encode

_MOST_BYTES_ON_DEVICE = 64 << 20
"""Gathered tensors leave the GPU in lots of this size, because each move waits for the GPU."""


@dataclass(frozen=True)
class Mean:
    """A batch's mean over `weight` things, such as tokens. With a weight of 0 it is ignored, even if NaN."""

    value: SupportsFloat
    weight: SupportsFloat


@dataclass(frozen=True)
class Sum:
    """A number, or a tensor of a fixed shape, that is added up over the batches."""

    value: SupportsFloat


@dataclass(frozen=True)
class Gather:
    """A tensor or a list. Those of all batches are concatenated, in the data set's order."""

    values: Tensor | np.ndarray[Any, Any] | Sequence[Any]


Scorer = Callable[[Any], Mapping[str, SupportsFloat | Mean | Sum | Gather] | None]


class Totals:
    """The scores of consecutive batches. Tensors are added up where they are, with no wait for a GPU."""

    def __init__(self) -> None:
        self._samples = 0
        self._kinds: dict[str, str] = {}
        self._sums: dict[str, Tensor] = {}
        self._weights: dict[str, Tensor] = {}
        self._gathered: list[tuple[str, Any]] = []
        self._just_gathered: list[tuple[str, Any]] = []
        """These may still be on the GPU."""
        self._just_gathered_bytes = 0

    def add_batch(self, scores: object, samples: int) -> None:
        if scores is None and "torchmetrics" in sys.modules:  # It may do no more than update a metric.
            scores = {}
        if not isinstance(scores, Mapping):
            raise TypeError("score must return the batch's means by name, such as {'accuracy': 0.9}")
        self._samples += samples
        for name, score in scores.items():
            self._note_kind(
                name, type(score).__name__ if isinstance(score, Mean | Sum | Gather) else "number"
            )
            match score:
                case Mean(value, weight):
                    self._add_mean(name, _number(name, value), _number(name, weight))
                case Sum(value):
                    _add(self._sums, name, _summand(name, whole(value)))
                case Gather(values):
                    self._gather(name, whole(values))
                case _:
                    _add(self._sums, name, _number(name, score) * samples)

    def state(self) -> Tree:
        """What another worker needs to `merge` these totals."""
        self._move_gathered_to_cpu()
        return {
            "samples": self._samples,
            "kinds": self._kinds,
            "sums": {name: total.cpu() for name, total in self._sums.items()},
            "weights": {name: total.cpu() for name, total in self._weights.items()},
            "gathered": self._gathered,
        }

    def merge(self, state: Tree) -> None:
        """Adds the totals of the batches that come next in the data set."""
        self._samples += state["samples"]
        for name, kind in state["kinds"].items():
            self._note_kind(name, kind)
        for name, total in state["sums"].items():
            _add(self._sums, name, total)
        for name, total in state["weights"].items():
            _add(self._weights, name, total)
        self._gathered += state["gathered"]

    def results(self) -> dict[str, Any]:
        if not self._samples:
            raise ValueError("The data set is empty. If it is an iterator, it may have been used up.")
        self._move_gathered_to_cpu()
        return {name: self._result(name) for name in self._kinds}

    def _result(self, name: str) -> Any:
        match self._kinds[name]:
            case "Gather":
                return _concatenated(name, [decode(values) for of, values in self._gathered if of == name])
            case "Sum":
                return self._sums[name].cpu() if self._sums[name].ndim else self._sums[name].item()
            case "Mean":
                if not self._weights[name].isfinite():
                    raise ValueError(f"The score {name!r} has a weight that is negative or not finite")
                return (self._sums[name] / self._weights[name]).item()
        return self._sums[name].item() / self._samples

    def _note_kind(self, name: str, kind: str) -> None:
        if (earlier := self._kinds.setdefault(name, kind)) != kind:
            raise TypeError(f"The score {name!r} is a {earlier} in one batch, and a {kind} in another")

    def _add_mean(self, name: str, value: Tensor, weight: Tensor) -> None:
        if not value.is_cpu:
            weight = weight.to(value.device, non_blocking=True)
        _add(self._sums, name, torch.where(weight == 0, 0, value * weight))
        # To look at the weight now would wait for the GPU, so a bad one is marked and reported at the end.
        _add(self._weights, name, torch.where(weight < 0, torch.nan, weight))

    def _gather(self, name: str, values: object) -> None:
        if isinstance(values, np.ndarray):
            values = torch.from_numpy(values.copy()) if values.dtype.kind in "biufc" else values.tolist()
        if not (values.ndim if isinstance(values, Tensor) else isinstance(values, list | tuple)):
            raise TypeError(f"To gather {name!r}, give a list or a tensor with rows, not {values!r:.80}")
        try:
            self._just_gathered.append((name, encode(values, name, self._copy)))
        except TypeError as error:
            raise TypeError(
                f"To gather {name!r}, use tensors, arrays, numbers, strings, and lists or dicts of them"
            ) from error
        if self._just_gathered_bytes > _MOST_BYTES_ON_DEVICE:
            self._move_gathered_to_cpu()

    def _copy(self, _path: str, tensor: Tensor) -> Tensor:
        """The original may be overwritten by the next batch, or be a view of something much larger."""
        self._just_gathered_bytes += tensor.nbytes
        return tensor.clone()

    def _move_gathered_to_cpu(self) -> None:
        self._gathered += encode(self._just_gathered, "", lambda _, tensor: tensor.cpu())
        self._just_gathered, self._just_gathered_bytes = [], 0


def _number(name: str, value: Any) -> Tensor:
    value = whole(value)
    try:
        if isinstance(value, Tensor):
            return value.detach().reshape(()).double()
        return torch.tensor(float(value), dtype=torch.float64, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(
            f"The score {name!r} must be one number, not {value!r:.80}. Use Gather for each sample's values. "
            "For a metric of torchmetrics, update it in score and compute it after the evaluation."
        ) from None


def _summand(name: str, value: Any) -> Tensor:
    try:
        tensor = value.detach() if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
    except (TypeError, ValueError):
        raise TypeError(f"The sum {name!r} needs a number or a tensor, not {value!r:.80}") from None
    return tensor.to(torch.float64 if tensor.is_floating_point() else torch.int64, copy=True)


def _add(totals: dict[str, Tensor], name: str, value: Tensor) -> None:
    if name in totals and totals[name].shape != value.shape:
        raise ValueError(
            f"The sum {name!r} has the shape {tuple(totals[name].shape)} in one batch, and "
            f"{tuple(value.shape)} in another. For one number, give Sum(values.sum())."
        )
    totals[name] = totals[name] + value if name in totals else value


def _concatenated(name: str, batches: list[Any]) -> Tensor | list[Any]:
    shapes = {tuple(values.shape[1:]) if isinstance(values, Tensor) else "a list" for values in batches}
    if len(shapes) > 1:
        raise ValueError(
            f"The rows of {name!r} differ between batches: {' and '.join(sorted(map(str, shapes))[:2])}. "
            "To gather rows of different lengths, give Gather(list(values))."
        )
    return [value for values in batches for value in values] if "a list" in shapes else torch.cat(batches)
