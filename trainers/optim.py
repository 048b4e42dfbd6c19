"""Optimisers for large batches. Each scales a tensor's step by a trust ratio of its own norms."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

Group = dict[str, Any]


class _LayerWise(Optimizer):
    def __init__(self, params: ParamsT, **defaults: Any) -> None:
        for name in ("lr", "weight_decay", "eps"):
            if not defaults[name] >= 0:
                raise ValueError(f"{name} cannot be {defaults[name]}")
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            # A multi-tensor operation takes one device, and is fast for one dtype.
            alike: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
            for weight in group["params"]:
                if weight.grad is not None:
                    alike.setdefault((weight.device, weight.dtype), []).append(weight)
            for weights in alike.values():
                gradients = [weight.grad.to_dense() for weight in weights if weight.grad is not None]
                torch._foreach_add_(weights, self._updates(group, weights, gradients), alpha=-group["lr"])
        return loss

    def _updates(self, group: Group, weights: list[Tensor], gradients: list[Tensor]) -> list[Tensor]:
        raise NotImplementedError

    def _buffers(self, weights: list[Tensor], name: str) -> list[Tensor]:
        for weight in weights:
            if name not in self.state[weight]:
                self.state[weight][name] = torch.zeros_like(weight)
        return [self.state[weight][name] for weight in weights]


class LARS(_LayerWise):
    """SGD with momentum, in which a tensor's gradient is scaled to `trust` times the tensor's norm.

    From You, Gitman and Ginsburg, arXiv 1708.03888. A group with `adapt=False` gets plain SGD, as biases and
    normalisation layers usually do.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        *,
        momentum: float = 0.9,
        weight_decay: float = 0,
        trust: float = 0.001,
        eps: float = 1e-8,
        adapt: bool = True,
    ) -> None:
        if not 0 <= momentum < 1:
            raise ValueError(f"momentum must be from 0 up to 1, not {momentum}")
        super().__init__(
            params, lr=lr, momentum=momentum, weight_decay=weight_decay, trust=trust, eps=eps, adapt=adapt
        )

    def _updates(self, group: Group, weights: list[Tensor], gradients: list[Tensor]) -> list[Tensor]:
        decayed = torch._foreach_add(gradients, weights, alpha=group["weight_decay"])
        if group["adapt"]:
            size, slope = _norms(weights), _norms(gradients)
            ratios = group["trust"] * size / (slope + group["weight_decay"] * size + group["eps"])
            torch._foreach_mul_(decayed, ratios.where((size > 0) & (slope > 0), 1).unbind())
        velocities = self._buffers(weights, "momentum_buffer")
        torch._foreach_mul_(velocities, group["momentum"])
        torch._foreach_add_(velocities, decayed)
        return velocities


class LAMB(_LayerWise):
    """AdamW, in which a tensor's step is scaled to `lr` times the tensor's norm.

    From You et al., arXiv 1904.00962. A group with `adapt=False` gets plain AdamW.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.01,
        eps: float = 1e-6,
        adapt: bool = True,
    ) -> None:
        if not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be from 0 up to 1, not {betas}")
        super().__init__(params, lr=lr, betas=betas, weight_decay=weight_decay, eps=eps, adapt=adapt)

    def _updates(self, group: Group, weights: list[Tensor], gradients: list[Tensor]) -> list[Tensor]:
        first, second = group["betas"]
        means, squares = self._buffers(weights, "exp_avg"), self._buffers(weights, "exp_avg_sq")
        for weight in weights:
            self.state[weight]["step"] = self.state[weight].get("step", 0) + 1
        steps = [self.state[weight]["step"] for weight in weights]
        torch._foreach_lerp_(means, gradients, 1 - first)
        torch._foreach_mul_(squares, second)
        torch._foreach_addcmul_(squares, gradients, gradients, 1 - second)

        spreads = torch._foreach_div(squares, [1 - second**step for step in steps])
        torch._foreach_sqrt_(spreads)
        torch._foreach_add_(spreads, group["eps"])
        updates = list(torch._foreach_div(means, [1 - first**step for step in steps]))
        torch._foreach_div_(updates, spreads)
        torch._foreach_add_(updates, weights, alpha=group["weight_decay"])
        if group["adapt"]:
            size, length = _norms(weights), _norms(updates)
            torch._foreach_mul_(updates, (size / length).where((size > 0) & (length > 0), 1).unbind())
        return updates


def _norms(tensors: list[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(tensors))
