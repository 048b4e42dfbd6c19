"""How every contender of the communication benchmark is fed and timed. It needs only torch."""

import json
import math
import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

Batch = tuple[Tensor, ...]


@dataclass(frozen=True)
class Settings:
    task: str
    data: str
    orders: str
    example: str
    """The folder of the language model."""
    results: str
    batch: int
    epochs: int
    samples: int
    seed: int = 0
    ballast_mb: float | None = None
    """Trains a model of this size that costs next to no arithmetic, in place of the CNN."""
    step_s: float = 0
    """Sleep in each step, in place of a larger model's work."""
    pace_s: float = 0
    """Sleep after each optimiser step until this long after its forward pass began.

    That is for an even part of the batch. A worker that takes on a late one's samples needs longer.
    """
    slow_rank: int | None = None
    """The worker that sleeps twice as long."""
    snapshots: int = 0
    """How many points the curve of quality against time has before its last."""

    @property
    def steps(self) -> int:
        return self.epochs * math.ceil(self.samples / self.batch)


class Task(ABC):
    optimizer: torch.optim.Optimizer
    schedule: LRScheduler | Callable[[int], float]
    max_grad_norm: float | None = None

    def __init__(self, settings: Settings) -> None:
        torch.set_num_threads(1)
        torch.manual_seed(settings.seed)
        self.settings = settings
        self.rank, self.workers = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self._data = torch.load(settings.data, mmap=True)
        self.model = self._new_model()
        self._began = self._cpu_before_s = self._step_ends = 0.0
        self._taken = 0
        self._snapshots: list[tuple[float, dict[str, Tensor]]] = []

    @abstractmethod
    def _new_model(self) -> nn.Module: ...

    @abstractmethod
    def _loss(self, model: nn.Module, batch: Batch) -> Tensor: ...

    @abstractmethod
    def _quality(self, model: nn.Module, test: Batch) -> float: ...

    def weight(self, batch: Batch) -> Tensor | None:
        """What the batch's loss is a mean over, if that is not its samples."""
        return None

    def __len__(self) -> int:
        return self.settings.samples

    def __getitem__(self, indices: list[int] | Tensor) -> Batch:
        chosen = torch.as_tensor(indices)
        return tuple(column[chosen] for column in self._data["train"])

    __getitems__ = __getitem__

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """The loss of one batch. The first call starts the clock."""
        if not self._began:
            self._began, self._cpu_before_s = time.time(), time.process_time()
            Path(self.settings.results, "began").touch()
            if self.settings.pace_s:
                self.optimizer.register_step_post_hook(self._keep_pace)
        parts = len(batch[0]) * self.workers / self.settings.batch
        self._step_ends = time.monotonic() + parts * self.settings.pace_s
        self._taken += 1
        if self.rank == 0 and self._taken % (self.settings.steps // (self.settings.snapshots + 1) + 1) == 0:
            self._snapshot()
        if self.settings.step_s:
            time.sleep(self.settings.step_s * (1 + (self.rank == self.settings.slow_rank)))
        return self._loss(model, batch)

    def steps(self, model: nn.Module, sums_gradients: bool = False) -> Iterator[None]:
        """A plain loop over this worker's part of the batches that Shoal deals. It yields after each step."""
        batches = [
            batch for order in torch.load(self.settings.orders) for batch in order.split(self.settings.batch)
        ]
        for step, indices in enumerate(batches):
            if not isinstance(self.schedule, LRScheduler):
                for group in self.optimizer.param_groups:
                    group["lr"] = self.schedule(step)
            self.optimizer.zero_grad()
            batch = self[indices.tensor_split(self.workers)[self.rank]]
            loss = self.loss(model, batch)
            # Every token counts alike, as under Shoal. Each worker has all the data, so nothing is sent.
            if sums_gradients and (weight := self.weight(batch)) is not None:
                loss = loss * (self.workers * weight / self.weight(self[indices]))
            loss.backward()
            if self.max_grad_norm:
                nn.utils.clip_grad_norm_(self.model.parameters(), self.max_grad_norm)
            self.optimizer.step()
            if isinstance(self.schedule, LRScheduler):
                self.schedule.step()
            yield

    def finish(self) -> None:
        """Stops the clock, and only then evaluates."""
        peak_mb = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6
        result = {"began": self._began, "ended": time.time(), "peak_mb": peak_mb, "curve": []}
        result["cpu_s"] = time.process_time() - self._cpu_before_s
        Path(self.settings.results, f"{self.rank}.ended").touch()
        if self.rank == 0 and self.settings.ballast_mb is None:
            self._snapshot()
            while len([*Path(self.settings.results).glob("*.ended")]) < self.workers:
                time.sleep(0.05)  # Another worker is still being timed.
            result["curve"] = [(at_s, self._evaluate(weights)) for at_s, weights in self._snapshots]
        Path(self.settings.results, f"{self.rank}.json").write_text(json.dumps(result))

    def _keep_pace(self, *_: object) -> None:
        time.sleep(max(0, self._step_ends - time.monotonic()))

    def _snapshot(self) -> None:
        weights = {name: tensor.clone() for name, tensor in self.model.state_dict().items()}
        self._snapshots.append((time.time() - self._began, weights))

    @torch.no_grad()
    def _evaluate(self, weights: dict[str, Tensor]) -> float:
        model = self._new_model()
        model.load_state_dict(weights)
        return self._quality(model, self._data["test"])
