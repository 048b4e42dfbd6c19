"""The two tasks' lengths, and their samples, which are written once for all contenders."""

import runpy
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from shoal.trainers.data.shuffle import Shuffle

EXAMPLE = Path(__file__).parents[2] / "examples" / "language-model"
_CONTEXT = 32
_WINDOWS = 128_000


@dataclass(frozen=True)
class Workload:
    task: str
    batch: int
    epochs: int
    samples: int
    """How many an epoch has."""

    @property
    def quality(self) -> str:
        return "accuracy, %" if self.task == "cnn" else "validation loss"

    @property
    def digits(self) -> int:
        return 2 if self.task == "cnn" else 4

    @property
    def most_steps(self) -> int:
        return (60_000 if self.task == "cnn" else _WINDOWS) // self.batch


WORKLOADS = {"cnn": Workload("cnn", 128, 2, 60_000), "gpt": Workload("gpt", 32, 1, 32 * 1000)}


def samples_file(folder: Path, task: str) -> Path:
    return folder / f"{task}.pt"


def prepare(folder: Path, task: str, fashion_mnist: Path) -> None:
    if not (target := samples_file(folder, task)).exists():
        torch.save(_images(fashion_mnist) if task == "cnn" else _windows(), target)


def files(folder: Path, task: Mapping[str, Any]) -> dict[str, str]:
    """The files that a run reads. One has the order of Shoal's samples, for the others to follow."""
    size, seed = task["samples"], task.get("seed", 0)
    orders = folder / f"orders-{size}-{seed}-{task['epochs']}.pt"
    if not orders.exists():
        torch.save(
            [torch.tensor(Shuffle(size, seed, epoch)[range(size)]) for epoch in range(task["epochs"])], orders
        )
    return {"data": str(samples_file(folder, task["task"])), "orders": str(orders), "example": str(EXAMPLE)}


def _images(path: Path) -> dict[str, Any]:
    from shoal.recipes import ImageClassification
    from shoal.trainers.recipes.datasets import load_dataset

    data = load_dataset(ImageClassification(dataset="fashion-mnist", path=str(path)))
    return {
        name: ((part.images / 255 - data.mean[0]) / data.std[0], part.labels)
        for name, part in {"train": data.train, "test": data.test}.items()
    }


def _windows() -> dict[str, Any]:
    corpus = runpy.run_path(str(EXAMPLE / "corpus.py"))
    with tempfile.TemporaryDirectory() as folder:
        train, test = (
            torch.stack([window for path in paths for window in corpus["read_windows"](path, _CONTEXT)])
            for paths in corpus["write_shards"](folder)
        )
    # A run takes the first so many, which should come from the whole text.
    chosen = torch.randperm(len(train), generator=torch.Generator().manual_seed(0))[:_WINDOWS]
    return {"train": (train[chosen],), "test": (test,)}
