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
    step_s: float = 0
    sample_s: float = 0

    def build(self) -> tuple[nn.Module, torch.optim.Optimizer]:
        torch.set_num_threads(1)
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
        if self.ballast_mb:
            model.register_parameter("ballast", nn.Parameter(torch.rand(self.ballast_mb * 250_000)))
        return model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    def loss(self, model: nn.Module, samples: Tensor) -> Tensor:
        """One step's work on the samples with these numbers."""
        time.sleep(self.step_s + self.sample_s * len(samples))
        inputs = torch.sin(samples[:, None] * torch.arange(64))
        loss = nn.functional.cross_entropy(model(inputs), samples % 10)
        step = {"at": time.time(), "node": os.environ["BENCHMARK_NODE"], "pid": os.getpid()}
        with Path(self.log_dir, "steps.jsonl").open("a") as log:
            log.write(json.dumps(step | {"samples": samples.tolist()}) + "\n")
        return loss
