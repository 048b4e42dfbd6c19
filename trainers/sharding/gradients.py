"""Parameters' gradients as plain tensors, whether they are dense, sparse or sharded."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shoal.trainers.sharding.tensors import local


def gradients_of(parameters: list[Tensor]) -> list[Tensor]:
    """The gradients that exist. A sparse one is coalesced, and stands as its values."""
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()
    gradients = [local(p.grad) for p in parameters if p.grad is not None]
    return [one.values() if one.is_sparse else one for one in gradients]


def norm_of(tensors: list[Tensor]) -> Tensor:
    """The joint norm. It is not finite if any element is not, or is too large to square."""
    if not all(one.is_cpu and one.is_contiguous() and one.element_size() >= 4 for one in tensors):
        return nn.utils.get_total_norm(tensors)
    # On a CPU the dot product is several times quicker than torch's norm.
    return torch.tensor(math.sqrt(sum(float(one.view(-1) @ one.view(-1)) for one in tensors)), device="cpu")


@contextmanager
def set_aside(parameters: list[Tensor]) -> Iterator[None]:
    """Within it the gradients start from nothing. On exit the earlier ones are added back."""
    earlier = [(parameter, parameter.grad) for parameter in parameters if parameter.grad is not None]
    for parameter, _ in earlier:
        parameter.grad = None
    yield
    for parameter, gradient in earlier:
        parameter.grad = gradient if parameter.grad is None else gradient.add_(parameter.grad)


@contextmanager
def silenced(loss: Tensor) -> Iterator[None]:
    """Makes each gradient of this loss zero, even one that would be NaN, as that of a mean over nothing is.

    A worker cannot leave its backward pass out, because the other workers' collectives wait for it.
    """
    nodes: set[Any] = set()
    unseen = [loss.grad_fn]
    while unseen:
        if (node := unseen.pop()) is not None and node not in nodes:
            nodes.add(node)
            unseen += [following for following, _ in node.next_functions]
    with ExitStack() as hooks:
        for node in nodes:
            hooks.enter_context(node.register_hook(_zeros))
        yield


def _zeros(gradients: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...]:
    return tuple(None if one is None else torch.zeros_like(one) for one in gradients)
