"""What a job would achieve on k workers, from its step time, statistical efficiency E and work left W.

goodput G(k) = the greatest E(M)·M / step(k, M) over the batches M that it may use; time left T(k) = W / G(k).
"""

from bisect import bisect_left
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from shoal.schedulers.allocation.placement import largest_block
from shoal.schedulers.estimates.speed import Floats, SpeedModel, statistical_efficiency, valid_timings
from shoal.schedulers.estimates.work import work_left
from shoal.schedulers.snapshot import Job, StepTiming

PRIOR_WORK_S = 3600.0  # A job that has reported nothing is taken to need one worker for this long,
PRIOR_SERIAL = 0.1  # and to scale by Amdahl's law with this serial part.
BATCH_GAIN = 1.01  # A new batch must beat the present one by this much.
NOISE_AHEAD = 1.4  # The noise scale rises through training, so the last one measured is already too low.

# Samples per worker: round numbers, which GPUs run best. The same ones serve every size, so that what a job
# measures at one size holds at the others.
_WORKER_BATCHES = np.array(
    [1, 2, 4, 8, 16, 24, *(m * 2**n for n in range(40) for m in (32, 40, 48))], dtype=float
)


class _StepInputs(NamedTuple):
    """Everything that a job's step times depend on, as a key for the cache."""

    timings: tuple[StepTiming, ...]
    batches: tuple[int, int]  # The smallest and the largest.
    min_worker_batch: int
    periods: tuple[int, int]  # H and H_b.
    one_block: int  # The most workers that need no second block.
    spread_at: int  # A size at which the job lies in several blocks now, even if one could hold it.


class Forecast:
    """One job's forecast. `sizes` are those worth comparing; others are interpolated.

    A nominal time is T(k) with priors in place of whatever is unknown. Policies compare jobs by it.
    """

    def __init__(self, job: Job, per_node: int, most: int) -> None:
        self.job, self.per_node, self.work = job, per_node, work_left(job)
        self.timings, held = valid_timings(job.timings), job.workers
        most = max(job.min_workers, job.usable(min(job.most_workers, max(most, held))))
        # A sharded job is sized in blocks.
        least, most, in_one_node, now = (n // job.stride for n in (job.min_workers, most, per_node, held))
        self.sizes = _sizes(least, most, max(in_one_node, 1), now, job.stride)
        if self.timings:
            self._goodputs = self._tabulate(held)
        else:
            self._goodputs = [size / (1 + PRIOR_SERIAL * (size - 1)) for size in self.sizes]
        guessed = max(PRIOR_WORK_S, job.service_s) * self._goodputs[0] / job.min_workers
        self._work = self.work.samples if self.work and self.timings else guessed
        self.nominal_times_s = [self._work / goodput for goodput in self._goodputs]

    def goodput(self, workers: int) -> float:
        """Base-batch samples a second at the best batch; on an arbitrary scale until a timing is known."""
        i = bisect_left(self.sizes, workers)
        if i == len(self.sizes):
            return self._goodputs[-1]
        if i == 0:
            return self._goodputs[0] * workers / self.sizes[0]
        part = (self.sizes[i] - workers) / (self.sizes[i] - self.sizes[i - 1])
        return self._goodputs[i] * (1 - part) + self._goodputs[i - 1] * part

    def nominal_time_s(self, workers: int) -> float:
        return self._work / self.goodput(workers)

    def time_left_s(self, workers: int) -> float | None:
        """The time left to tell a user, or None where the nominal time rests on a prior."""
        if not (self.work and self.timings and workers):
            return None
        if self.job.discounts_samples:
            return self.nominal_time_s(workers)
        batch, step_s = self.best_step(workers)
        return self.work.samples / batch * step_s

    def batch(self, workers: int) -> int | None:
        """The batch to run at, if that is the scheduler's to choose."""
        return self.best_step(workers)[0] if workers and self.timings and self._adapts else None

    def best_step(self, workers: int) -> tuple[int, float]:
        """The batch with the best goodput at this size, and its step time. Needs a timing."""
        if workers not in self._best_steps:
            if workers in self.sizes:
                batches, steps_s = (table[self.sizes.index(workers)] for table in self._table)
            else:
                (batches,), (steps_s,) = _step_table(self._inputs, (workers,))
            goodputs = self._goodput(batches, steps_s)
            goodputs[batches == self._batch] *= BATCH_GAIN
            best = goodputs.argmax()
            self._best_steps[workers] = int(batches[best]), float(steps_s[best])
        return self._best_steps[workers]

    def _tabulate(self, held: int) -> list[float]:
        """Builds the table of step times, and returns the best goodput at each size."""
        job = self.job
        self._base_batch = job.base_batch if job.base_batch and job.base_batch > 0 else self.timings[-1].batch
        self._batch = job.batch if job.batch and job.batch > 0 else self._base_batch
        self._noise = job.noise_scale if job.noise_scale is not None and 0 <= job.noise_scale < 1e30 else None
        bounds = None if self._noise is None else job.batch_bounds
        self._adapts = bounds is not None
        self._inputs = _StepInputs(
            self.timings,
            bounds or (self._batch, self._batch),
            job.min_worker_batch,
            (max(job.local_steps, 1), max(job.block_rounds, 1)),
            min(largest_block(job, self.per_node), self.per_node) if job.elastic else self.per_node,
            held if len(job.blocks) > 1 else 0,
        )
        self._table = _step_table(self._inputs, self.sizes)
        self._best_steps: dict[int, tuple[int, float]] = {}
        goodputs: list[float] = self._goodput(*self._table).max(axis=1).tolist()
        return goodputs

    def _goodput(self, batches: Floats, steps_s: Floats) -> Floats:
        if self._noise is None:
            return batches / steps_s
        return (
            batches / steps_s * statistical_efficiency(batches, self._base_batch, NOISE_AHEAD * self._noise)
        )


@lru_cache(maxsize=4096)
def _sizes(least: int, most: int, per_node: int, held: int, times: int) -> tuple[int, ...]:
    """The sizes to compare: all up to just past one node, then whole nodes in ever larger strides.

    The other arguments count in units of `times` workers.
    """
    sizes = {least, most, held, *range(1, min(per_node + 1, most) + 1)}
    nodes = 2
    while nodes * per_node < most:
        sizes.add(nodes * per_node)
        nodes += 1 + nodes // 8
    return tuple(sorted(size * times for size in sizes if least <= size <= most))


@lru_cache(maxsize=16384)
def _step_table(inputs: _StepInputs, sizes: tuple[int, ...]) -> tuple[Floats, Floats]:
    """Batches and their step times, a row for each size."""
    workers, batches = _grid(sizes, *inputs.batches, inputs.min_worker_batch)
    spread = (workers > inputs.one_block) | (workers == inputs.spread_at)
    return batches, _model(inputs.timings).step_s(workers, batches, spread, *inputs.periods)


@lru_cache(maxsize=4096)
def _grid(sizes: tuple[int, ...], low: int, high: int, min_worker_batch: int) -> tuple[Floats, Floats]:
    """A column of sizes, and for each the batches that it could run at."""
    workers = np.array(sizes, dtype=float)[:, None]
    if low >= high:
        return workers, np.full(workers.shape, float(max(high, 1)))
    each = _WORKER_BATCHES[
        (low / (2 * sizes[-1]) < _WORKER_BATCHES) & (2 * high / sizes[0] > _WORKER_BATCHES)
    ]
    return workers, np.minimum(np.maximum(workers * np.maximum(each, min_worker_batch), low), high)


_model = lru_cache(maxsize=16384)(SpeedModel)
