"""The truth about simulated jobs: how fast they step and what each step teaches. Policies never see it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from shoal.schedulers.estimates.speed import Floats

GpusByNode = tuple[int, ...]
"""GPUs on each node, in the order they were allocated."""


def packed(gpus: int, per_node: int) -> GpusByNode:
    """The placement that fills whole nodes, and puts the remainder on one more."""
    return (per_node,) * (gpus // per_node) + ((gpus % per_node,) if gpus % per_node else ())


class GlobalStep(NamedTuple):
    """One step of the global batch, as it really runs."""

    batch: int
    step_s: float
    sync_s: float


class ConvergenceRun(NamedTuple):
    """A run at one batch, with a value for each epoch. Progress is cumulative, in steps of the base batch."""

    progress: Floats
    iteration: Floats
    loss: Floats
    grad_sqr: Floats
    grad_var: Floats


@dataclass(eq=False)
class Application(ABC):
    """A model and its data. `runs` is keyed by batch, and `worker_batches` bounds one micro-batch."""

    name: str
    runs: dict[int, ConvergenceRun]
    worker_batches: tuple[int, int]
    scales: bool = True  # If not, it stays on the GPUs and batch that its job asks for.
    max_gpus: int = 64  # The largest size at which its step times are known.
    _steps: dict[tuple[GpusByNode, int, bool], GlobalStep] = field(default_factory=dict, init=False)
    _interpolated: dict[int, ConvergenceRun] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        self.base_batch, self.max_batch = min(self.runs), max(self.runs)
        self.epoch_ends: list[float] = np.min([run.progress for run in self.runs.values()], axis=0).tolist()

    @abstractmethod
    def micro_step(self, placement: GpusByNode, samples: int) -> tuple[float, float]:
        """Seconds for one pass of this many samples on each GPU, and the part of them spent in sync."""

    def global_step(self, placement: GpusByNode, batch: int, always_split: bool = False) -> GlobalStep:
        """One step, its batch split over GPUs and micro-batches by the Pollux benchmark's rules."""
        key = placement, batch, always_split
        if key not in self._steps:
            gpus = sum(placement)
            local = -(-batch // gpus)
            passes = -(-local // self.worker_batches[1])
            if gpus == 1 and (batch > self.base_batch or always_split):
                passes = max(passes, 2)  # One GPU needs two gradients to measure their noise.
            samples = max(1, min(-(-local // passes), self.max_batch // (gpus * passes)))
            step_s, sync_s = self.micro_step(placement, samples)
            step_s += (passes - 1) * (step_s - sync_s)  # Only the last pass synchronises.
            self._steps[key] = GlobalStep(gpus * samples * passes, step_s, sync_s)
        return self._steps[key]

    def run_at(self, batch: int) -> ConvergenceRun:
        """The run at any batch, interpolated linearly between the runs at the neighbouring batches."""
        if batch not in self._interpolated:
            low = max((b for b in self.runs if b <= batch), default=self.base_batch)
            high = min((b for b in self.runs if b >= batch), default=self.max_batch)
            part = (batch - low) / (high - low) if high > low else 0.0
            pairs = zip(self.runs[low], self.runs[high], strict=True)
            self._interpolated[batch] = ConvergenceRun(*(a + part * (b - a) for a, b in pairs))
        return self._interpolated[batch]

    def gains(self, batch: int) -> Floats:
        """The progress that one step makes, in each epoch."""
        run = self.run_at(batch)
        return (run.grad_var + run.grad_sqr) / (run.grad_var * self.base_batch / batch + run.grad_sqr)


@dataclass(eq=False)
class FormulaApplication(Application):
    """Step times from a formula: compute linear in the samples, and a sync that is dearer across nodes."""

    fixed_s: float = 0.0
    per_sample_s: float = 1.0
    node_sync_s: float = 0.0
    network_sync_s: float = 0.0

    def micro_step(self, placement: GpusByNode, samples: int) -> tuple[float, float]:
        link_s = self.network_sync_s if len(placement) > 1 else self.node_sync_s
        sync_s = link_s * 2 * (1 - 1 / sum(placement))  # A ring all-reduce.
        return self.fixed_s + self.per_sample_s * samples + sync_s, sync_s
