"""Fashion-MNIST at ten sites, split evenly and by class, against central training on as many samples."""

import argparse
import os
import tempfile
from pathlib import Path
from statistics import mean

import torch
from torch import Tensor, nn

from benchmarks.harness import note, print_table
from benchmarks.local_job import Result, started
from shoal.protocol.worker_settings import read_worker_settings
from shoal.spec import JobSpec
from shoal.trainers import Loop, job_params
from shoal.trainers.recipes.formats import read_idx

SITES, PASSES, BATCH, RATE = 10, 9, 100, 0.1
CASES = {
    "central": ("evenly", None),
    "split evenly": ("evenly", 1),
    "split evenly, 3 sites a round": ("evenly", 0.3),
    "split by class": ("by class", 1),
    "split by class, 3 sites a round": ("by class", 0.3),
}


class Images:
    def __init__(self, images: Tensor, labels: Tensor) -> None:
        self._images, self._labels = images, labels

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, indices: list[int]) -> tuple[Tensor, Tensor]:
        chosen = torch.as_tensor(indices)
        return (self._images[chosen].flatten(-3) - 73.0) / 90, self._labels[chosen]

    __getitems__ = __getitem__


def indices_at(site: int, labels: Tensor, split: str) -> Tensor:
    """By class, a site has half of each of two classes. Every site must have seeded torch alike."""
    if split == "evenly":
        return torch.randperm(len(labels)).chunk(SITES)[site]
    classes = torch.randperm(SITES)
    own = [(labels == classes[(site + half) % SITES]).nonzero()[:, 0].chunk(2)[half] for half in (0, 1)]
    return torch.cat(own)


def script() -> None:
    params, settings = job_params(), read_worker_settings()
    torch.manual_seed(params["seed"])
    model = nn.Sequential(nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))
    data = torch.load(params["data"], mmap=True)
    images, labels = data["train"]
    if settings and settings.site:
        own = indices_at(int(settings.site), labels, params["split"])
        images, labels = images[own], labels[own]
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, params["epochs"])
    loop = Loop(
        model,
        optimizer,
        Images(images, labels),
        batch_size=BATCH,
        epochs=params["epochs"],
        collate_fn=lambda batch: batch,
        seed=params["seed"],
    )
    for epoch in loop.epochs():
        for inputs, targets in loop.batches():
            loop.step(nn.functional.cross_entropy(model(inputs), targets))
        schedule.step()
        if loop.is_leader and epoch + 1 == params["epochs"]:
            scores = loop.evaluate(
                Images(*data["test"]),
                lambda batch: {"accuracy": (model(batch[0]).argmax(1) == batch[1]).double().mean()},
            )
            loop.report(**scores)


def train(data: Path, split: str, fraction: float | None, seed: int) -> Result:
    params = {"data": str(data), "split": split, "seed": seed, "epochs": round(PASSES / (fraction or 1))}
    federated = fraction and {"sites": [str(site) for site in range(SITES)], "fraction": fraction}
    spec = JobSpec.model_validate({"command": "script", "params": params, "federated": federated})
    with started(spec, script, spec.workers.min) as job:
        return job.finish("accuracy")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"

    rows = [["", "rounds", "samples", "test accuracy, by seed", "mean", "points below central"]]
    with tempfile.TemporaryDirectory() as folder:
        training, test, _ = read_idx(arguments.dataset, "FashionMNIST", list("0123456789"))
        data = Path(folder, "data.pt")
        torch.save({"train": (training.images, training.labels), "test": (test.images, test.labels)}, data)
        means = {}
        for name, (split, fraction) in CASES.items():
            results = [train(data, split, fraction, seed) for seed in range(arguments.seeds)]
            means[name] = 100 * mean(one.value for one in results)
            rows.append(
                [
                    name,
                    str(round(PASSES / fraction)) if fraction else "",
                    f"{results[0].samples:,}",
                    ", ".join(f"{100 * one.value:.2f}" for one in results),
                    f"{means[name]:.2f}",
                    f"{means['central'] - means[name]:.2f}" if fraction else "",
                ]
            )
            note(f"{' | '.join(rows[-1])} | {sorted({kind for one in results for kind in one.events})}")
    print_table(rows)


if __name__ == "__main__":
    main()
