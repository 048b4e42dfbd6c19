"""Accuracy at equal samples as the batch grows, with the recipe's optimisers and schedule, in one process."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor, nn

from benchmarks.harness import note
from shoal.recipes import ImageClassification
from shoal.trainers.recipes.optimizers import build_optimizer, build_schedule

EPOCHS = 8
RATES = {
    ("sgd", 128): (0.03, 0.1, 0.3),
    ("sgd", 4096): (0.1, 0.2, 0.4),
    ("lars", 128): (3, 10, 30),
    ("lars", 4096): (10, 30, 100),
    ("lamb", 128): (0.003, 0.01, 0.03),
    ("lamb", 4096): (0.01, 0.03, 0.1),
}


def train(data: dict[str, tuple[Tensor, Tensor]], params: ImageClassification) -> float:
    torch.manual_seed(params.seed)
    model = nn.Sequential(
        nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10)
    )
    images, labels = data["train"]
    batches = [batch for _ in range(EPOCHS) for batch in torch.randperm(len(labels)).split(params.batch_size)]
    optimizer = build_optimizer(model, params)
    schedule = build_schedule(optimizer, params, len(batches))
    for batch in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
        schedule.step()
    images, labels = data["test"]
    return 100 * float((model(images).argmax(dim=1) == labels).double().mean())


def compare(data_file: Path, seeds: Sequence[int]) -> list[list[str]]:
    """Picks each learning rate on the first seed, and then trains at it on the other seeds."""
    torch.set_num_threads(1)
    data = torch.load(data_file)
    rows = [["optimiser", "batch", "best rate", "accuracy, %"]]
    for (optimizer, batch), rates in RATES.items():
        fixed = {"optimizer": optimizer, "batch_size": batch}
        tried = {lr: train(data, ImageClassification(**fixed, lr=lr, seed=seeds[0])) for lr in rates}
        note(f"{fixed}: {tried}")
        best = max(tried, key=tried.__getitem__)
        runs = [
            tried[best],
            *(train(data, ImageClassification(**fixed, lr=best, seed=seed)) for seed in seeds[1:]),
        ]
        rows.append(
            [
                optimizer.upper(),
                f"{batch:,}",
                f"{best:g}",
                f"{fmean(runs):.2f} ({min(runs):.2f} to {max(runs):.2f})",
            ]
        )
    return rows
