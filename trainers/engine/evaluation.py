"""A worker's half of an evaluation."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, SupportsFloat

import torch
from torch import nn

from shoal.protocol import messages as m
from shoal.protocol.progress import Span
from shoal.trainers.coordinator_client import CoordinatorClient

Scorer = Callable[[Any], Mapping[str, SupportsFloat]]


@torch.no_grad()
def sums(model: nn.Module, score: Scorer, batches: Iterable[tuple[Any, int]]) -> dict[str, float]:
    """Each metric's sum over the samples, in evaluation mode. Each module then gets its own mode back."""
    modes = {module: module.training for module in model.modules()}
    totals: dict[str, float] = defaultdict(float)
    model.eval()
    try:
        for batch, samples in batches:
            if not isinstance(means := score(batch), Mapping):
                raise TypeError("score must return the batch's means by name, such as {'accuracy': 0.9}")
            for name, mean in means.items():
                totals[name] += float(mean) * samples
    finally:
        for module, training in modes.items():
            module.training = training
    return dict(totals)


def share(
    coordinator: CoordinatorClient, request: m.Evaluate, score: Callable[[list[Span]], dict[str, float]]
) -> dict[str, float]:
    """Scores whatever the coordinator deals this worker, and returns the means over all workers."""
    coordinator.send(request)
    while isinstance(order := coordinator.next_order(), m.Score):
        coordinator.send(m.Scored(score(order.spans)))
    assert isinstance(order, m.Evaluated)
    return order.values
