"""Scales a spot-instance trace of Bamboo (uclasystem/bamboo) down to a few nodes and a few minutes."""

import csv
from dataclasses import dataclass
from itertools import count
from pathlib import Path


@dataclass(frozen=True)
class Change:
    """A node comes or goes. A place is a numbered slot, which holds one node at a time."""

    at_s: float
    place: int
    added: bool


@dataclass(frozen=True)
class Stretch:
    """A span of the trace, sped up. It starts with a node in every place."""

    changes: list[Change]
    duration_s: float
    speed_up: float


def regular_kills(places: int, removals: int, every_s: float) -> Stretch:
    """In place of a trace: the oldest node is removed in the middle of each period, and replaced at once."""
    changes = [
        Change((number + 0.5) * every_s, number % places, added)
        for number in range(removals)
        for added in (False, True)
    ]
    return Stretch(changes, removals * every_s, speed_up=1)


def read_changes(path: Path, places: int) -> list[Change]:
    """What happens in the first few places, when each node that the trace adds takes the first free one."""
    taken: dict[str, int] = {}
    changes = []
    with path.open(newline="", encoding="utf-8-sig") as file:
        for milliseconds, action, node in filter(None, csv.reader(file)):
            if action == "add":
                place = taken[node] = next(n for n in count() if n not in taken.values())
            else:
                place = taken.pop(node)
            if place < places:
                changes.append(Change(int(milliseconds) / 1000, place, action == "add"))
    return changes


def first_stretch(changes: list[Change], places: int, removals: int, every_s: float) -> Stretch:
    """The span that starts when every place is first filled, and holds at most this many removals."""
    filled: set[int] = set()
    for index, change in enumerate(changes):
        filled ^= {change.place}
        if len(filled) == places:
            start_s, later = change.at_s, changes[index + 1 :]
            break
    else:
        raise ValueError(f"the trace never has {places} nodes")
    removed_at = [change.at_s for change in later if not change.added]
    if len(removed_at) <= removals or removed_at[removals] == removed_at[0]:
        raise ValueError(f"the trace has no stretch of {removals} removals")
    within = [change for change in later if change.at_s < removed_at[removals]]
    duration_s = every_s * sum(not change.added for change in within)
    speed_up = (removed_at[removals] - start_s) / duration_s
    scaled = [Change((change.at_s - start_s) / speed_up, change.place, change.added) for change in within]
    return Stretch(scaled, duration_s, speed_up)
