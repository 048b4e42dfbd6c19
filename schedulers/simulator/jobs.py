"""Simulated jobs: how they train, and what they report of that to the scheduler."""

import itertools
import math
from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import replace

from shoal.schedulers.allocation.placement import PlacedBlocks
from shoal.schedulers.simulator.applications import GlobalStep, GpusByNode
from shoal.schedulers.simulator.workloads import Submission
from shoal.schedulers.snapshot import Block, Job, StepTiming

MAX_NOISE_SCALE = 1e6  # In base batches; some epochs of the profiles have no measurable gradient.


class SimulatedJob(ABC):
    """`submitted` is the job as it arrived. `report` adds only what a live job would have measured by now."""

    def __init__(self, submission: Submission, submitted: Job) -> None:
        self.submission, self.submitted = submission, submitted
        self.workers, self.moves, self.service_s = 0, 0, 0.0
        self.held_s = 0.0  # The time for which it has had workers.
        self.epoch_ended_at_s: list[float] = []
        self.finished_at_s: float | None = None
        self._blocks: list[tuple[Block, float]] = []  # Each with the time from which it trains.
        self._block_ids = itertools.count()

    @abstractmethod
    def report(self, now_s: float) -> Job: ...

    @abstractmethod
    def quiet_until_s(self, now_s: float) -> float:
        """The first moment at which it could end or report anything new, if it is left as it is."""

    @abstractmethod
    def _train_between(self, from_s: float, to_s: float) -> None: ...

    def advance(self, from_s: float, to_s: float) -> None:
        """Trains on whichever blocks are ready."""
        self._train_between(from_s, to_s)
        self.service_s += self.workers * (to_s - from_s)
        self.held_s += (to_s if self.finished_at_s is None else self.finished_at_s) - from_s

    def move(self, placed: PlacedBlocks, now_s: float) -> bool:
        """Changes the job's blocks to the plan's, with the delays that costs. Returns whether any differ."""
        if not placed.start and len(placed.keep) == len(self._blocks):
            return False
        costs, keep = self.submitted.costs, {block.id for block in placed.keep}
        kept = [(block, at_s) for block, at_s in self._blocks if block.id in keep]
        self.moves += bool(self.service_s and placed.workers)
        delay_s = costs.start_s if kept or not self._blocks else costs.restart_s
        if len(kept) < len(self._blocks):
            kept = [(block, max(at_s, now_s + costs.retire_s)) for block, at_s in kept]
        new = [Block(str(next(self._block_ids)), layout, started_at_s=now_s) for layout in placed.start]
        self._hold(kept + [(block, now_s + delay_s) for block in new])
        return True

    def lose_node(self, node: str) -> None:
        kept = [(block, at_s) for block, at_s in self._blocks if node not in block.layout]
        if len(kept) < len(self._blocks):
            self._hold([] if self.submitted.costs.always_restarts else kept)

    def _hold(self, blocks: list[tuple[Block, float]]) -> None:
        self._blocks, self.workers = blocks, sum(block.workers for block, _ in blocks)

    def _reported_blocks(self, now_s: float) -> tuple[Block, ...]:
        return tuple(replace(block, starting=True) if at_s > now_s else block for block, at_s in self._blocks)


class RigidJob(SimulatedJob):
    """It takes a fixed time and reports nothing. If it is stopped, it starts over unless it is resumable."""

    def __init__(self, submission: Submission, submitted: Job, duration_s: float) -> None:
        super().__init__(submission, submitted)
        self._duration_s, self._done_s = duration_s, 0.0
        self._idle_report: Job | None = submitted  # Nothing changes while it waits.

    @property
    def ran_s(self) -> float:
        """What counts against its limit. Work that it has lost does not."""
        return self.held_s if self.submitted.resumable else self._done_s

    def report(self, now_s: float) -> Job:
        if self._idle_report:
            return self._idle_report
        blocks = self._reported_blocks(now_s)
        job = replace(self.submitted, blocks=blocks, service_s=self.service_s, ran_s=self.ran_s)
        self._idle_report = None if blocks else job
        return job

    def quiet_until_s(self, now_s: float) -> float:
        if not self._blocks:
            return math.inf
        return max(now_s, self._blocks[0][1]) + self._duration_s - self._done_s

    def _train_between(self, from_s: float, to_s: float) -> None:
        if (ends_at_s := self.quiet_until_s(from_s)) <= to_s:
            self.finished_at_s = ends_at_s
            self.epoch_ended_at_s = [ends_at_s] * len(self.submission.application.epoch_ends)
        self._done_s += max(0.0, to_s - max(from_s, self._blocks[0][1]))

    def _hold(self, blocks: list[tuple[Block, float]]) -> None:
        super()._hold(blocks)
        self._idle_report = None
        if not self.submitted.resumable:
            self._done_s = 0.0


class ProfiledJob(SimulatedJob):
    """It trains at its application's speed and statistical efficiency, and reports what it measures."""

    def __init__(self, submission: Submission, submitted: Job) -> None:
        super().__init__(submission, submitted)
        self.epoch, self.progress = 0, 0.0
        self.timings: dict[tuple[int, int, int, int], StepTiming] = {}
        self._app = submission.application
        self._batch = self._app.base_batch if submitted.batch_bounds else submission.batch
        self._noise_scale: float | None = None
        losses = self._app.run_at(submission.batch).loss.tolist()
        self._losses = tuple(
            zip((end * self._app.base_batch for end in self._app.epoch_ends), losses, strict=True)
        )

    def report(self, now_s: float) -> Job:
        blocks = self._reported_blocks(now_s)
        if not self.timings:
            return replace(self.submitted, blocks=blocks, service_s=self.service_s)
        base = self._app.base_batch
        return replace(
            self.submitted,
            blocks=blocks,
            service_s=self.service_s,
            budget_samples=len(self._app.epoch_ends) * self._app.epoch_ends[0] * base,
            done_samples=self.progress * base,
            base_batch=base,
            batch=self._batch,
            noise_scale=self._noise_scale,
            timings=self.submitted.timings + tuple(self.timings.values()),
            losses=self._losses[: self.epoch],
        )

    def quiet_until_s(self, now_s: float) -> float:
        return now_s

    def use_batch(self, batch: int | None) -> None:
        """Takes the batch that the scheduler has chosen, if any. Call it after `move`."""
        self._batch = max(batch or self._batch, self.workers * self.submitted.min_worker_batch)

    def _train_between(self, from_s: float, to_s: float) -> None:
        times_s = sorted({from_s, to_s, *(at_s for _, at_s in self._blocks if from_s < at_s < to_s)})
        for start_s, end_s in itertools.pairwise(times_s):
            ready = [block for block, at_s in self._blocks if at_s <= start_s]
            if ready and self.finished_at_s is None:
                self._train(ready, start_s, end_s)

    def _train(self, blocks: list[Block], now_s: float, until_s: float) -> None:
        app, placement = self._app, _placement(blocks)
        step = app.global_step(placement, self._batch)
        gains = app.gains(step.batch)
        while now_s < until_s and self.finished_at_s is None:
            self._measure(placement, len(blocks), step)
            rate, end = float(gains[self.epoch]) / step.step_s, app.epoch_ends[self.epoch]
            if self.progress + rate * (until_s - now_s) < end:
                self.progress += rate * (until_s - now_s)
                return
            now_s += round((end - self.progress) / rate)
            self.epoch, self.progress = self.epoch + 1, end
            self.epoch_ended_at_s.append(now_s)
            if self.epoch == len(app.epoch_ends):
                self.finished_at_s = now_s

    def _measure(self, placement: GpusByNode, blocks: int, step: GlobalStep) -> None:
        workers, nodes = sum(placement), len(placement)
        timing = StepTiming(workers, nodes, step.batch, step.step_s, step.sync_s, blocks)
        self.timings[workers, nodes, blocks, step.batch] = timing
        run = self._app.run_at(step.batch)
        variance, square = float(run.grad_var[self.epoch]), float(run.grad_sqr[self.epoch])
        self._noise_scale = self._app.base_batch * variance / max(square, variance / MAX_NOISE_SCALE)


def _placement(blocks: list[Block]) -> GpusByNode:
    by_node: Counter[str] = Counter()
    for block in blocks:
        by_node.update(block.layout)
    return tuple(by_node.values())
