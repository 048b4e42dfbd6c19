"""What every contender of the communication benchmark trains, and how it is timed. It needs only torch."""

import json
import math
import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

BATCH = 128


@dataclass(frozen=True)
class Settings:
    data: str
    results: str
    seed: int = 0
    epochs: int = 2
    samples: int = 60_000
    ballast_mb: float | None = None
    """Trains a model of this size that costs next to no arithmetic, in place of the CNN."""
    step_s: float = 0
    """Sleep in each step, in place of a larger model's work."""
    slow_rank: int | None = None
    """The worker that sleeps twice as long."""
    snapshots: int = 0
    """How many points the curve of accuracy against time has before its last."""


class Ballasted(nn.Module):
    def __init__(self, megabytes: float) -> None:
        super().__init__()
        self.head = nn.Linear(28, 10)
        self.ballast = nn.Parameter(torch.rand(int(megabytes * 250_000)))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(images[:, 0, 14])


def cnn() -> nn.Module:
    """409,000 weights."""
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 256), nn.ReLU(), nn.Linear(256, 10)),
    )


class Task:
    def __init__(self, settings: Settings) -> None:
        torch.set_num_threads(1)
        torch.manual_seed(settings.seed)
        self.settings = settings
        self.rank, self.workers = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self._data = torch.load(settings.data, mmap=True)
        self.model = cnn() if settings.ballast_mb is None else Ballasted(settings.ballast_mb)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.05, momentum=0.9)
        self._steps = settings.epochs * math.ceil(settings.samples / BATCH)
        self.schedule = torch.optim.lr_scheduler.OneCycleLR(
            self.optimizer, 0.05, total_steps=self._steps + 1, cycle_momentum=False
        )
        self._began = 0.0
        self._taken = 0
        self._snapshots: list[tuple[float, dict[str, Tensor]]] = []

    def __len__(self) -> int:
        return self.settings.samples

    def __getitem__(self, indices: list[int] | Tensor) -> tuple[Tensor, Tensor]:
        images, labels = self._data["train"]
        chosen = torch.as_tensor(indices)
        return images[chosen], labels[chosen]

    __getitems__ = __getitem__

    def loss(self, model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
        """The loss of one batch. The first call starts the clock."""
        self._began = self._began or time.time()
        self._taken += 1
        if self.rank == 0 and self._taken % (self._steps // (self.settings.snapshots + 1) + 1) == 0:
            self._snapshot()
        time.sleep(self.settings.step_s * (1 + (self.rank == self.settings.slow_rank)))
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    def steps(self, model: nn.Module) -> Iterator[None]:
        """A plain loop over this worker's part of the batches that Shoal deals. It yields after each step."""
        for order in self._data["orders"][self.settings.seed][: self.settings.epochs]:
            for indices in order[order < len(self)].split(BATCH):
                self.optimizer.zero_grad()
                self.loss(model, self[indices.tensor_split(self.workers)[self.rank]]).backward()
                self.optimizer.step()
                self.schedule.step()
                yield

    def finish(self) -> None:
        """Stops the clock, and only then evaluates."""
        peak_mb = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6
        result = {"began": self._began, "ended": time.time(), "peak_mb": peak_mb, "curve": []}
        if self.rank == 0 and self.settings.ballast_mb is None:
            self._snapshot()
            os.nice(19)  # Another worker may still be being timed.
            result["curve"] = [(at_s, self._accuracy(weights)) for at_s, weights in self._snapshots]
        Path(self.settings.results, f"{self.rank}.json").write_text(json.dumps(result))

    def _snapshot(self) -> None:
        weights = {name: tensor.clone() for name, tensor in self.model.state_dict().items()}
        self._snapshots.append((time.time() - self._began, weights))

    @torch.no_grad()
    def _accuracy(self, weights: dict[str, Tensor]) -> float:
        model, (images, labels) = cnn(), self._data["test"]
        model.load_state_dict(weights)
        guesses = torch.cat([model(part).argmax(dim=1) for part in images.split(100)])
        return float((guesses == labels).double().mean())
