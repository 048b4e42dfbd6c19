"""Merges the states of the torchmetrics metrics that a `score` function updates on several workers.

The script does not name its metrics, so they are sought among the objects that `score` can reach. If it
touches one that was not found, or whose states cannot be merged, it is interrupted before that one changes.
Every use of torchmetrics' private names is in this file. Nothing here imports torchmetrics.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor

from shoal.trainers.engine.evaluation.reachable import reachable_from
from shoal.trainers.state.encoding import Tree, decode, encode, noting_devices

_TENSOR_REDUCTIONS = {"dim_zero_sum", "dim_zero_mean", "dim_zero_max", "dim_zero_min"}
_LIST_REDUCTIONS = {"dim_zero_cat", None}

_recorded: ContextVar[set[int] | None] = ContextVar("recorded", default=None)
"""While states are being recorded: the ids of the metrics that may be updated."""


class Unmergeable(BaseException):
    """Holds the name of a metric's class. It passes through `score`, which may catch any `Exception`."""


class MetricStates:
    def __init__(self, score: object) -> None:
        self._metrics: dict[str, Any] = {}
        self._collections: list[Any] = []
        if torchmetrics := sys.modules.get("torchmetrics"):
            _watch_attributes(torchmetrics.Metric)
            for path, found in reachable_from(score):
                if issubclass(type(found), torchmetrics.MetricCollection):
                    self._collections.append(found)
                elif issubclass(type(found), torchmetrics.Metric) and _mergeable(found):
                    self._metrics[path] = found

    @contextmanager
    def recording(self) -> Iterator[Tree]:
        """Yields a dict, which on exit holds what the body added to each metric. The metrics are restored."""
        added: Tree = {}
        with ExitStack() as stack:
            for metric in self._metrics.values():
                stack.enter_context(_with_attributes(metric, _fresh_state(metric)))
            for collection in self._collections:
                # It would treat metrics as one if they agree on its first batch, which differs by worker.
                stack.enter_context(_with_attributes(collection, {"_enable_compute_groups": False}))
            stack.callback(_recorded.reset, _recorded.set(set(map(id, self._metrics.values()))))
            yield added
            added.update({path: _state(one) for path, one in self._metrics.items() if one._update_count})

    def merge(self, recordings: list[Tree]) -> None:
        """Adds all workers' recordings, given in the data set's order, to what the metrics already hold."""
        for added in recordings:
            for path in added.keys() - self._metrics.keys():
                raise Unmergeable(added[path]["class"])
        for added in recordings:
            for path, state in added.items():
                _merge(self._metrics[path], state)


@contextmanager
def ending_sync(score: object) -> Iterator[None]:
    """A metric that the body updates holds all workers' samples, which `compute` must not add up again."""
    kind = getattr(sys.modules.get("torchmetrics"), "Metric", None)
    metrics = [one for _, one in reachable_from(score) if issubclass(type(one), kind)] if kind else []
    counts = [metric._update_count for metric in metrics]
    yield
    for metric, count in zip(metrics, counts, strict=True):
        if metric._update_count != count:
            metric.sync_on_compute = metric._to_sync = False


def mergeable_state(metric: Any) -> Tree | None:
    """What a metric has been given since it was reset, if `replace_state` can use that."""
    try:
        return _state(metric) if metric._update_count and _mergeable(metric) else None
    except Unmergeable:
        return None


def replace_state(metric: Any, states: list[Tree]) -> None:
    """Leaves the metric as if it had been given all that lies behind these states, and nothing else."""
    for name, value in _fresh_state(metric).items():
        setattr(metric, name, value)
    for state in states:
        _merge(metric, state)


def _reduction(metric: Any, name: str) -> str | None:
    function = metric._reductions[name]
    return None if function is None else getattr(function, "__name__", "")


def _mergeable(metric: Any) -> bool:
    for name, default in metric._defaults.items():
        reductions = _TENSOR_REDUCTIONS if isinstance(default, Tensor) else _LIST_REDUCTIONS
        if _reduction(metric, name) not in reductions or not isinstance(getattr(metric, name), type(default)):
            return False
    # A script's own metric may collect values in an attribute that it has not declared as a state.
    undeclared = vars(metric).keys() - metric._defaults.keys() - _bookkeeping()
    return type(metric).__module__.startswith("torchmetrics.") or not any(
        isinstance(getattr(metric, name), Tensor | list | dict | set) for name in undeclared
    )


def _fresh_state(metric: Any) -> dict[str, Any]:
    """A metric's own `reset` may keep some states, and it empties lists in place."""
    states: dict[str, Any] = {
        name: default.to(getattr(metric, name).device, copy=True) if isinstance(default, Tensor) else []
        for name, default in metric._defaults.items()
    }
    return states | {"_update_count": 0, "_computed": None}


def _state(metric: Any) -> Tree:
    to_cpu = noting_devices(lambda _, tensor: tensor.to("cpu", copy=True))
    try:
        states = encode({name: getattr(metric, name) for name in metric._defaults}, "", to_cpu)
    except TypeError:
        raise Unmergeable(type(metric).__name__) from None
    # Some metrics, such as FID, note their input's type in `update` and need it in `compute`.
    dtypes = {name: value for name, value in vars(metric).items() if isinstance(value, torch.dtype)}
    return {
        "class": type(metric).__name__,
        "updates": metric._update_count,
        "states": states,
        "dtypes": dtypes,
    }


def _merge(metric: Any, added: Tree) -> None:
    updates = metric._update_count + added["updates"]
    for name, new in decode(added["states"], metric.device).items():
        old = getattr(metric, name)
        match _reduction(metric, name):
            case "dim_zero_sum":
                merged = old + (new - metric._defaults[name].to(new.device))
            case "dim_zero_mean":
                merged = old + (new - old) * (added["updates"] / updates) if metric._update_count else new
            case "dim_zero_max":
                merged = torch.maximum(old, new)
            case "dim_zero_min":
                merged = torch.minimum(old, new)
            case _:
                merged = [*old, *new]
        setattr(metric, name, merged)
    vars(metric).update(added["dtypes"], _update_count=updates, _computed=None)


@contextmanager
def _with_attributes(target: Any, values: dict[str, Any]) -> Iterator[None]:
    before = {name: getattr(target, name) for name in values}
    for name, value in values.items():
        setattr(target, name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(target, name, value)


@cache
def _bookkeeping() -> frozenset[str]:
    """The names of the attributes that every metric has."""
    return frozenset(vars(sys.modules["torchmetrics"].SumMetric()))


@cache
def _watch_attributes(metric_class: Any) -> None:
    """torchmetrics has no hook for updates, but each update begins by setting an attribute of the metric."""
    set_attribute, bookkeeping = metric_class.__setattr__, _bookkeeping()

    def set_if_recorded(metric: Any, name: str, value: object) -> None:
        if (recorded := _recorded.get()) is not None and not (
            id(metric) in recorded
            and (name in metric._defaults or name in bookkeeping or isinstance(value, torch.dtype))
        ):
            raise Unmergeable(type(metric).__name__)
        set_attribute(metric, name, value)

    metric_class.__setattr__ = set_if_recorded
