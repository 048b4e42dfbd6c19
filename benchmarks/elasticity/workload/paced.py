"""The training that every contender runs. Sleep stands for a GPU's work, and each step is written down.

Each worker is alone on its node, whose name it finds in `BENCHMARK_NODE`.
"""

import json
import os
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

BATCH = 96
SAMPLES = 2_000_000
"""More than any run gets through, so that a sample seen twice was done again."""


@dataclass(frozen=True)
class Workload:
    log_dir: str
    ballast_mb: int = 0
    """Weights that are averaged, copied and saved with the rest, but cost no arithmetic."""
    ballast_momentum: bool = False
    """Whether the optimiser keeps as much again for them."""
    step_s: float = 0
    sample_s: float = 0

    def build(self) -> tuple[nn.Module, torch.optim.Optimizer]:
        torch.set_num_threads(1)
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
        if self.ballast_mb:
            model.register_parameter("ballast", nn.Parameter(torch.rand(self.ballast_mb * 250_000)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
        if self.ballast_mb:
            optimizer.register_step_post_hook(lambda *_: self._stir(model.ballast, optimizer))
        return model, optimizer

    def _stir(self, ballast: Tensor, optimizer: torch.optim.Optimizer) -> None:
        """Each step changes a weight in every megabyte, or a newcomer could keep those that it began with."""
        changed = [ballast.detach()]
        if self.ballast_momentum:
            if "momentum_buffer" not in (state := optimizer.state[ballast]):
                state["momentum_buffer"] = torch.ones_like(ballast)
            changed.append(state["momentum_buffer"])
        for tensor in changed:
            tensor[::250_000] += 1e-3

    def loss(self, model: nn.Module, samples: Tensor) -> Tensor:
        """One step's work on the samples with these numbers."""
        time.sleep(self.step_s + self.sample_s * len(samples))
        inputs = torch.sin(samples[:, None] * torch.arange(64))
        loss = nn.functional.cross_entropy(model(inputs), samples % 10)
        step = {"at": time.time(), "node": os.environ["BENCHMARK_NODE"], "pid": os.getpid()}
        step["peak_mb"] = take_peak_mb()
        with Path(self.log_dir, "steps.jsonl").open("a") as log:
            log.write(json.dumps(step | {"samples": samples.tolist()}) + "\n")
        return loss


def take_peak_mb() -> float:
    """The most memory that this process has held since the last call."""
    peak_kib = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    Path("/proc/self/clear_refs").write_text("5")
    return peak_kib * 1024 / 1e6
