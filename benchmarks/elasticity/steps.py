"""Reads the log of steps that the training scripts write. Every contender is measured by this log alone."""

import json
import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from statistics import median

ROUND = 8
"""Steps between global averages: Shoal's default of 2 × 4, and what torchft is given."""


@dataclass(frozen=True)
class Step:
    at: float
    node: str
    pid: int
    samples: list[int]
    peak_mb: float = 0
    """The most memory that the worker has held since its last step, or since it started."""


class StepLog:
    """Follows the file to which the workers append."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "steps.jsonl"
        self._path.touch()
        self._offset = 0
        self._steps: list[Step] = []

    def read(self, since: float = -math.inf) -> list[Step]:
        with self._path.open("rb") as file:
            file.seek(self._offset)
            whole_lines = [line for line in file if line.endswith(b"\n")]
        self._offset += sum(map(len, whole_lines))
        self._steps += [Step(**json.loads(line)) for line in whole_lines]
        return [step for step in self._steps if step.at >= since]


def nodes_with(steps: list[Step], rounds: int) -> set[str]:
    """The nodes that have at least this many rounds among `steps`."""
    return {node for node, count in Counter(step.node for step in steps).items() if count >= rounds * ROUND}


def pause_s(steps: list[Step], survivors: set[str], event_at: float) -> float:
    """The longest that a survivor took over a round's worth of steps, less a normal round.

    Any `ROUND` steps in a row hold one global average, so its cost cancels, while stalls that follow each
    other add up. A normal round is the median of the survivor's last few before the event.
    """
    pauses = [
        max(took for end, took in _rounds(steps, node) if end >= event_at) - round_s(steps, node, event_at)
        for node in survivors
    ]
    return max(0, *pauses)


def round_s(steps: list[Step], node: str, before: float) -> float:
    """A normal round on this node."""
    return median([took for end, took in _rounds(steps, node) if end < before][-3 * ROUND :])


def _rounds(steps: list[Step], node: str) -> list[tuple[float, float]]:
    """When each round's worth of steps ended, and how long it took."""
    times = [step.at for step in steps if step.node == node]
    return [(end, end - start) for start, end in zip(times, times[ROUND:], strict=False)]


def usual_gap_s(steps: list[Step], sample_s: float) -> float:
    """What a step takes beyond its sleep. It is the median, which leaves out averages and pauses."""
    latest: dict[int, float] = {}
    gaps = []
    for step in steps:
        if step.pid in latest:
            gaps.append(step.at - latest[step.pid] - sample_s * len(step.samples))
        latest[step.pid] = step.at
    return median(gaps)


def extra_memory_mb(steps: list[Step], event_at: float) -> float:
    """The most that any worker has held since the event, beyond the most that it holds in normal rounds.

    Those are its last two before the event. For a newcomer they are its latest.
    """
    extras = []
    for pid in {step.pid for step in steps if step.at >= event_at}:
        before = [step.peak_mb for step in steps if step.pid == pid and step.at < event_at]
        since = [step.peak_mb for step in steps if step.pid == pid and step.at >= event_at]
        extras.append(max(since) - max((before or since)[-2 * ROUND :]))
    return max(0, *extras)


def distinct_samples(steps: list[Step]) -> int:
    return len({sample for step in steps for sample in step.samples})


def repeated_samples(steps: list[Step]) -> int:
    return sum(len(step.samples) for step in steps) - distinct_samples(steps)
