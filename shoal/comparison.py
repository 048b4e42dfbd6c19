"""Finds the settings that differ between job specs."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shoal.spec import JobSpec


def differences(specs: Sequence[JobSpec]) -> dict[str, list[str | None]]:
    """Each setting that differs, with its value in each spec, or None where a spec lacks it."""
    settings = [dict(_flatten(spec.model_dump(exclude={"name"}, exclude_none=True))) for spec in specs]
    table = {path: [own.get(path) for own in settings] for path in sorted(set().union(*settings))}
    return {path: values for path, values in table.items() if len(set(values)) > 1}


def _flatten(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
