"""What the contenders train: a CNN on Fashion-MNIST, or the GPT of the example."""

import sys
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from typing import Any

import torch
from task import Batch, Settings, Task
from torch import Tensor, nn


class Ballasted(nn.Module):
    def __init__(self, megabytes: float) -> None:
        super().__init__()
        self.head = nn.Linear(28, 10)
        self.ballast = nn.Parameter(torch.rand(int(megabytes * 250_000)))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(images[:, 0, 14])


class Images(Task):
    """409,000 weights, and SGD with momentum. Its quality is the test accuracy, in percent."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.05, momentum=0.9)
        self.schedule = torch.optim.lr_scheduler.OneCycleLR(
            self.optimizer, 0.05, total_steps=settings.steps + 1, cycle_momentum=False
        )

    def _new_model(self) -> nn.Module:
        if self.settings.ballast_mb is not None:
            return Ballasted(self.settings.ballast_mb)
        return nn.Sequential(
            *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Linear(32 * 7 * 7, 256), nn.ReLU(), nn.Linear(256, 10)),
        )

    def _loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    def _quality(self, model: nn.Module, test: Batch) -> float:
        guesses = torch.cat([model(part).argmax(dim=1) for part in test[0].split(100)])
        return 100 * float((guesses == test[1]).double().mean())


class Text(Task):
    """117,000 weights, AdamW and clipping. Its quality is the validation loss."""

    def __init__(self, settings: Settings) -> None:
        sys.path.insert(0, settings.example)
        self._corpus, self._example = import_module("corpus"), import_module("optimization")
        self._params = self._example.DEFAULTS | {"steps": settings.steps}
        super().__init__(settings)
        self.optimizer = self._example.adamw(self.model)
        self.schedule = partial(self._example.learning_rate, self._params)
        self.max_grad_norm = self._params["max_grad_norm"]

    def weight(self, batch: Batch) -> Tensor:
        return (batch[0][:, 1:] != self._corpus.PADDING).sum()

    def _new_model(self) -> nn.Module:
        sizes = (self._params[name] for name in ("context", "width", "layers", "heads"))
        return import_module("model").GPT(self._corpus.VOCABULARY, *sizes)

    def _loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return self._example.loss_and_tokens(model, batch[0])[0]

    def _quality(self, model: nn.Module, test: Batch) -> float:
        parts = [self._example.loss_and_tokens(model, windows) for windows in test[0].split(100)]
        return float(sum(loss * tokens for loss, tokens in parts) / sum(tokens for _, tokens in parts))


def task_for(settings: Mapping[str, Any]) -> Task:
    return {"cnn": Images, "gpt": Text}[settings["task"]](Settings(**settings))
