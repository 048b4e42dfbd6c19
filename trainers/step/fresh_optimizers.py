"""Starts a site's optimisers afresh in each round of federated averaging."""

from collections.abc import Sequence
from copy import deepcopy

from torch.optim import Optimizer


class FreshOptimizers:
    """Momentum would be stale at a site that sat rounds out, and another site's in a block that has joined.

    Emptying the state would not do: some optimisers, such as Adagrad, fill it only when they are made.
    """

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._first = [
            (optimizer, {key: deepcopy(own) for key, own in optimizer.state.items()})
            for optimizer in optimizers
        ]

    def __call__(self) -> None:
        for optimizer, first in self._first:
            optimizer.state.clear()
            optimizer.state.update({key: deepcopy(own) for key, own in first.items()})
