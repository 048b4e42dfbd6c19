"""What every trial of the search benchmarks trains: a small MLP on Fashion-MNIST at 14×14 pixels."""

from typing import Any

import torch
from torch import nn

from shoal.trainers.recipes.images import ImagesInMemory

WIDTH = 64


class Task:
    def __init__(self, params: dict[str, Any]) -> None:
        torch.manual_seed(params["seed"])
        data = torch.load(params["data"], mmap=True)
        self.train, self._test = ImagesInMemory(*data["train"]), ImagesInMemory(*data["test"])
        widths = [self.train.images.shape[1]] + [WIDTH] * (params["depth"] - 1)
        hidden = [layer for width in widths for layer in (nn.Linear(width, WIDTH), nn.ReLU())]
        self.model = nn.Sequential(*hidden, nn.Linear(WIDTH, 10))
        self.optimizer = torch.optim.SGD(
            self.model.parameters(), params["lr"], params["momentum"], weight_decay=params["weight_decay"]
        )
        steps = params["epochs"] * len(self.train) // params["batch_size"]
        self.schedule = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, steps)

    @torch.no_grad()
    def accuracy(self) -> float:
        return float((self.model(self._test.images).argmax(dim=1) == self._test.labels).double().mean())
