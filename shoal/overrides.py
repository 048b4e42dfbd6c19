"""Writes values into a spec's document by dotted field name, for `--set` and for a search's trials."""

import copy
from collections.abc import Mapping
from typing import Any

from shoal.errors import Invalid
from shoal.search_spec import Dimension
from shoal.spec import JobSpec

FieldPath = tuple[str, ...]

_FLAT_MAPPINGS = (("labels",), ("workers", "node_labels"), ("search", "space"))
"""Sections in which a dot in a key is part of the key."""
_MOST_PARTS = 100
_PERIODS = {"sync.local_steps", "sync.block_rounds"}


def as_written(spec: JobSpec, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The document that `settings` go into: only what the spec's author wrote, so that defaults apply afresh.

    Where a setting clashes with the spec and can mean only one thing, the spec's field gives way.
    """
    data = spec.model_dump(mode="json", exclude_unset=True)
    if needs_default_periods(settings):
        data["sync"] = spec.sync.model_dump(mode="json")
    least = settings.get("workers.min")
    if isinstance(least, int | float) and spec.workers.min == spec.workers.max < least:
        data.get("workers", {}).pop("max", None)
    if spec.start_from and settings.keys() & {"start_from.job", "start_from.model"}:
        # `best` means something for another job too, but a checkpoint's own name does not.
        is_best = spec.start_from.checkpoint == "best" and "start_from.job" in settings
        data["start_from"] = {"checkpoint": "best"} if is_best else {}
    return data


def needs_default_periods(settings: Mapping[str, Any]) -> bool:
    """Whether the settings compress but give no periods. Exact training would refuse that."""
    compresses = settings.get("sync.compression", "none") != "none"
    adapts = str(settings.get("sync.auto")).lower() in ("true", "yes", "on") or settings.get("sync.qsr_alpha")
    return compresses and not adapts and all(settings.get(period, 1) == 1 for period in _PERIODS)


def without_implied_max(spec: JobSpec) -> dict[str, Any]:
    """A stored spec gives every field. This leaves out a `workers.max` that may only have followed `min`."""
    follows = spec.workers.min == spec.workers.max
    return spec.model_dump(exclude={"workers": {"max"}} if follows else None)


def original_of(stored: JobSpec, settings: Mapping[str, Any]) -> JobSpec:
    """A job's stored spec, without the defaults that a clone's `settings` replace."""
    data = without_implied_max(stored)
    if settings.keys() & _PERIODS and stored.sync.is_default:
        data["sync"] = {"balance": stored.sync.balance, "transport": stored.sync.transport}
    return JobSpec.model_validate(data)


def path_of(name: str, data: Any) -> FieldPath:
    """The keys that lead to a field of `data`. A key that is there already may have dots in it."""
    path: FieldPath = ()
    parts = name.split(".")
    if len(parts) > _MOST_PARTS:
        raise Invalid(f"the name of a field has at most {_MOST_PARTS} parts, unlike {name!r:.60}")
    while parts:
        length = 1
        if path in _FLAT_MAPPINGS:
            names_a_kind = path == ("search", "space") and parts[-1] in Dimension.model_fields
            length = max(1, len(parts) - names_a_kind)
        elif isinstance(data, dict) and parts[0] not in data:
            length = next((n for n in range(len(parts), 1, -1) if ".".join(parts[:n]) in data), 1)
        key, parts = ".".join(parts[:length]), parts[length:]
        path, data = (*path, key), data.get(key) if isinstance(data, dict) else None
    return path


def put(data: dict[str, Any], path: FieldPath, value: Any) -> None:
    """Sets a field, and adds the sections that lead to it."""
    name = ".".join(path)
    if not all(path):
        raise Invalid(f"{name!r} is not the name of a field")
    for section in path[:-1]:
        if data.get(section) is None:
            data[section] = {}
        if not isinstance(data := data[section], dict):
            raise Invalid(f"{name}: {section} has no fields")
    data[path[-1]] = copy.deepcopy(value)
