"""How long a job's step takes at sizes and batches that it has not run, from those that it has.

For a batch M on k workers, with H steps between averages within a block and H·H_b between global ones:

    step = (compute(M/k)^γ + averaging^γ)^(1/γ)     as in Pollux, since the two partly overlap
    averaging = inside/H + between/(H·H_b)          `between` is paid only across blocks or nodes

`compute`, `inside` and `between` are interpolated between measurements rather than fitted, so that the model
agrees with whatever was measured and costs microseconds to build.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from shoal.schedulers.snapshot import StepTiming

Floats = NDArray[np.float64]

OVERLAP = 1.5  # γ: 1 is no overlap, infinity is perfect overlap.
# The part of compute that does not depend on the batch, until two batches are seen. Each guess is optimistic
# in the direction that it is used for, so that more workers and larger batches both get tried.
FIXED_WHEN_SMALLER = 0.1
FIXED_WHEN_LARGER = 0.35
AVERAGING_GROWTH = 0.2  # Beyond the sizes seen, averaging grows as workers to this power.
UNSEEN_LINK = 0.7  # Until measured, averaging between blocks costs this many times that inside one.
_FAR = 1e6  # Interpolating towards a point this far out continues a line.


def valid_timings(timings: Iterable[StepTiming]) -> tuple[StepTiming, ...]:
    """Drops impossible timings, and what earlier runs measured at sizes that this run has measured itself."""
    sane = [
        timing
        for timing in timings
        if 1e-9 < timing.step_s < 1e9
        and math.isfinite(timing.sync_s)
        and min(timing.workers, timing.batch, timing.local_steps, timing.block_rounds) >= 1
    ]
    fresh = {timing.workers for timing in sane if not timing.earlier_run}
    return tuple(timing for timing in sane if not (timing.earlier_run and timing.workers in fresh))


class SpeedModel:
    """Predicts a job's step times from one or more valid timings."""

    def __init__(self, timings: Sequence[StepTiming]) -> None:
        compute, inside, between = [], [], []
        for timing in timings:
            compute_s = timing.step_s - min(max(timing.sync_s, 0.0), 0.99 * timing.step_s)
            compute.append((timing.batch / timing.workers, compute_s))
            averaging_s = max(timing.step_s**OVERLAP - compute_s**OVERLAP, 0.0) ** (1 / OVERLAP)
            if timing.nodes > 1 or timing.blocks > 1:
                between.append((timing, averaging_s))
            elif timing.workers > 1:
                inside.append((timing.workers, averaging_s * timing.local_steps))

        samples, seconds = _means(compute)
        self._samples = [0.0, *samples, samples[-1] * _FAR]
        below_s = _fixed_compute_s(samples, seconds, FIXED_WHEN_SMALLER)
        above_s = _fixed_compute_s(samples, seconds, FIXED_WHEN_LARGER)
        self._compute_s = [below_s, *seconds, max(seconds[-1] - above_s, seconds[-1] / 2) * _FAR]
        self._inside = _means(inside)
        self._inside_s = self._inside[1][-1] if inside else 0.0
        self._between = _means(
            (t.workers, max(s * t.local_steps - self._inside_s, 0.0) * t.block_rounds) for t, s in between
        )

    def step_s(
        self, workers: Floats, batch: Floats, spread: NDArray[np.bool_], local_steps: int, block_rounds: int
    ) -> Floats:
        """Seconds per step, element by element. `spread` marks layouts of several blocks or nodes."""
        compute_s = np.interp(batch / workers, self._samples, self._compute_s)
        inside_s = _averaging_s(workers, *self._inside, unseen_s=0.0) * (workers > 1)
        between_s = _averaging_s(workers, *self._between, unseen_s=UNSEEN_LINK * self._inside_s)
        averaging_s = np.where(spread, self._inside_s + between_s / block_rounds, inside_s) / local_steps
        step_s: Floats = (compute_s**OVERLAP + averaging_s**OVERLAP) ** (1 / OVERLAP)
        return step_s


def _means(points: Iterable[tuple[float, float]]) -> tuple[list[float], list[float]]:
    """The distinct x in order, and the mean y at each."""
    groups = defaultdict(list)
    for x, y in points:
        groups[x].append(y)
    xs = sorted(groups)
    return xs, [fmean(groups[x]) for x in xs]


def _fixed_compute_s(samples: list[float], seconds: list[float], guess: float) -> float:
    """Compute time at zero samples, on the line through the smallest batch and a clearly larger one."""
    for larger, larger_s in zip(samples, seconds, strict=True):
        if larger >= 1.4 * samples[0]:
            slope = (larger_s - seconds[0]) / (larger - samples[0])
            return min(max(seconds[0] - slope * samples[0], 0.0), seconds[0])
    return guess * seconds[0]


def _averaging_s(workers: Floats, seen: list[float], seconds: list[float], unseen_s: float) -> Floats:
    if not seen:
        return np.full(workers.shape, unseen_s)
    beyond: Floats = np.maximum(workers / seen[-1], 1.0) ** AVERAGING_GROWTH
    return np.interp(workers, seen, seconds) * beyond


def statistical_efficiency(batch: Floats, base_batch: float, noise_scale: float) -> Floats:
    """E(M) = (φ + M0) / (φ + M): what a sample teaches at batch M, against one at the base batch M0.

    φ is the gradient noise scale (McCandlish et al., 2018).
    """
    return (noise_scale + base_batch) / (noise_scale + batch)
