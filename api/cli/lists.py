"""Cuts a list short for a command's `--limit`."""

from collections.abc import Iterable
from itertools import islice
from typing import TypeVar

from shoal.api.cli.output import note

Item = TypeVar("Item")


def first_of(items: Iterable[Item], limit: int, noun: str) -> list[Item]:
    """The first items. If there are more, a remark says so."""
    found = list(islice(items, limit + 1))
    if len(found) > limit:
        note(f"There are more {noun} than these {limit:,}: raise --limit to see them.")
    return found[:limit]
