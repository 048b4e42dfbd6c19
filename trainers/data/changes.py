"""Warns if a script's hooks change its training loader in a way that the job's batches may not follow."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from shoal.trainers.data.samplers import nested_samplers

_DEEPEST = 6
_MOST_ITEMS = 32
"""A longer list holds samples, and not settings or transforms."""
_DRAWN_AHEAD = "The job draws its order of samples ahead. Have the sampler follow set_epoch instead"
_FORKED_ONCE = "Loader processes start only once, and do not see that. Set num_workers=0"


@contextmanager
def warning_of_changes(loader: DataLoader[Any], warn: Callable[[str], None]) -> Iterator[None]:
    """A framework starts its loader anew after the hooks between epochs, and so sees what they change.

    This notices attributes that are set, and not arrays that are changed in place.
    """
    before = _watched(loader)
    yield
    for (path, advice), value in _watched(loader).items():
        if (path, advice) not in before or _mark(before[path, advice]) != _mark(value):
            warn(f"A hook has changed the training loader's {path}. {advice}.")
            return


def _watched(loader: DataLoader[Any]) -> dict[tuple[str, str], Any]:
    found: dict[tuple[str, str], Any] = {}
    if isinstance(loader.dataset, IterableDataset):
        return {}
    if loader.num_workers and not loader.persistent_workers:
        for name in ("dataset", "collate_fn"):
            found |= {(path, _FORKED_ONCE): one for path, one in _within(name, getattr(loader, name))}
    samplers = nested_samplers(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)
    if not any(hasattr(one, "set_epoch") for one in samplers):
        found |= {(path, _DRAWN_AHEAD): one for path, one in _within("sampler", samplers[-1], loader.dataset)}
    return found


def _within(name: str, whole: Any, left_out: Any = None) -> Iterator[tuple[str, Any]]:
    queue, seen = [(name, whole, 0)], {id(left_out)}
    for path, part, depth in queue:
        yield path, part
        if depth < _DEEPEST and id(part) not in seen:
            seen.add(id(part))
            queue += [(path + step, inner, depth + 1) for step, inner in _parts(part)]


def _parts(whole: Any) -> list[tuple[str, Any]]:
    if isinstance(whole, list | tuple | dict):
        items = whole.items() if isinstance(whole, dict) else enumerate(whole)
        return [(f"[{key!r}]", item) for key, item in items] if len(whole) <= _MOST_ITEMS else []
    own = {} if isinstance(whole, type | ModuleType) else getattr(whole, "__dict__", {})
    # A data set may know its trainer, whose counts are always changing.
    return [(f".{name}", value) for name, value in own.items() if name.lstrip("_") != "trainer"]


def _mark(value: Any) -> object:
    return repr(value) if isinstance(value, int | float | str) else id(value)
