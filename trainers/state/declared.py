"""The settings that a script has declared before its loop, such as its first learning rates.

Training changes some of them, and a restore overwrites them all. So only this record lets a job that
continues another tell what its author has changed from what training has.
"""

import json
import zlib
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from shoal.trainers.step.model_state import ModelWeights

Settings = dict[str, Any]

_FORMAT = 1
_MOST_NUMBERS = 100
"""Of each registered object, which may be as large as a replay buffer."""
_LARGEST_BUFFER = 4096
_USUAL_TYPES = (torch.bool, torch.int, torch.long, torch.half, torch.bfloat16, torch.float, torch.double)
_BATCH_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class Declared:
    """It is kept as text, which costs nothing to save and to send however many layers the model has."""

    def __init__(self) -> None:
        self._text: str | None = None

    def record(self, settings: Settings) -> None:
        self._text = json.dumps(settings)

    def state_dict(self) -> dict[str, Any]:
        return {"format": _FORMAT, "json": self._text}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("format") == _FORMAT:
            self._text = state["json"]


def read_declared(state: dict[str, Any]) -> Settings | None:
    """The settings in a `Declared`'s state, if it has any that this release can read."""
    return json.loads(state["json"]) if state.get("format") == _FORMAT and state["json"] else None


def of_optimizer(optimizer: Optimizer, schedules: Iterable[LRScheduler]) -> Settings:
    return {
        "kind": type(optimizer).__name__,
        "groups": [of_group(group) for group in optimizer.param_groups],
        "schedules": [{"kind": type(one).__name__, "state": plain(one.state_dict())} for one in schedules],
    }


def of_group(group: Mapping[str, Any]) -> Settings:
    return {name: plain(value) for name, value in group.items() if name not in ("params", "param_names")}


def of_buffers(weights: ModelWeights) -> Settings:
    """Checksums of the small buffers. Some are settings, such as the weights of a loss's classes."""
    return {
        name: zlib.crc32(repr(one.tolist()).encode())
        for name, one in weights.buffers().items()
        if type(one) is Tensor
        and one.layout == torch.strided
        and one.dtype in _USUAL_TYPES
        and not one.is_meta
        and one.numel() <= _LARGEST_BUFFER
        and not name.endswith(_BATCH_STATISTICS)
    }


def numbers_in(contents: Any) -> Settings:
    """The outermost numbers of a registered object's state, among which are its settings."""
    items = islice(contents.items(), _MOST_NUMBERS) if isinstance(contents, Mapping) else ()
    return {str(name): plain(value) for name, value in items if _is_numbers(value)}


def _is_numbers(value: Any) -> bool:
    items = value if isinstance(value, list | tuple) and len(value) <= _MOST_NUMBERS else [value]
    return all(isinstance(item, int | float) for item in items)


def plain(value: Any) -> Any:
    """The value as it comes back from JSON, in a form that is equal to itself."""
    match value:
        case Tensor() if value.numel() == 1:
            return plain(value.item())
        case np.generic():
            return plain(value.item())
        case float() if value != value:
            return "nan"
        case None | bool() | int() | float() | str():
            return value
        case Mapping():
            return {str(name): plain(item) for name, item in value.items()}
        case list() | tuple():
            return [plain(item) for item in value]
    return type(value).__name__
