"""A simulated job: how it trains, and what it reports of that to the scheduler."""

import itertools
from collections import Counter
from dataclasses import replace

from shoal.schedulers.plan import JobPlan
from shoal.schedulers.simulator.applications import GlobalStep, GpusByNode
from shoal.schedulers.simulator.workloads import Submission
from shoal.schedulers.snapshot import Block, Job, StepTiming

MAX_NOISE_SCALE = 1e6  # In base batches; some epochs of the profiles have no measurable gradient.


class SimulatedJob:
    """`submitted` is the job as it arrived. `report` adds only what a live job would have measured by now."""

    def __init__(self, submission: Submission, submitted: Job) -> None:
        self.submission, self.submitted = submission, submitted
        self.epoch, self.progress, self.service_s, self.moves = 0, 0.0, 0.0, 0
        self.epoch_ended_at_s: list[float] = []
        self.finished_at_s: float | None = None
        self.timings: dict[tuple[int, int, int, int], StepTiming] = {}
        self._app = submission.application
        self._batch = self._app.base_batch if submitted.batch_bounds else submission.batch
        self._blocks: list[tuple[Block, float]] = []  # Each with the time from which it trains.
        self._block_ids = itertools.count()
        self._noise_scale: float | None = None
        losses = self._app.run_at(submission.batch).loss.tolist()
        self._losses = tuple(
            zip((end * self._app.base_batch for end in self._app.epoch_ends), losses, strict=True)
        )

    @property
    def workers(self) -> int:
        return sum(block.workers for block, _ in self._blocks)

    def report(self, now_s: float) -> Job:
        blocks = tuple(Block(block.id, block.layout, at_s > now_s) for block, at_s in self._blocks)
        if not self.timings or self.submission.rigid:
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

    def apply_plan(self, plan: JobPlan, now_s: float) -> None:
        """Changes the job's blocks and batch to the plan's, with the delays that the move costs."""
        self._batch = plan.batch or self._batch
        if not plan.start and len(plan.keep) == len(self._blocks):
            return
        costs, kept = self.submitted.costs, [(b, at_s) for b, at_s in self._blocks if b.id in plan.keep]
        self.moves += bool(self.service_s and plan.workers)
        delay_s = costs.start_s if kept or not self._blocks else costs.restart_s
        if len(kept) < len(self._blocks):
            kept = [(block, max(at_s, now_s + costs.retire_s)) for block, at_s in kept]
        new = [(Block(str(next(self._block_ids)), layout), now_s + delay_s) for layout in plan.start]
        self._blocks = kept + new
        if self.submitted.batch_bounds:
            self._batch = max(self._batch, plan.workers * self.submitted.min_worker_batch)

    def lose_node(self, node: str) -> None:
        kept = [(block, at_s) for block, at_s in self._blocks if node not in block.layout]
        if len(kept) < len(self._blocks):
            self._blocks = [] if self.submitted.costs.always_restarts else kept

    def advance(self, from_s: float, to_s: float) -> None:
        """Trains on whichever blocks are ready."""
        self.service_s += self.workers * (to_s - from_s)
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
        if self.submission.rigid:
            return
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
