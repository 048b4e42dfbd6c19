"""The outer optimiser: how a round's mean delta moves the anchor."""

from typing import Any

import torch
from torch import Tensor


class OuterOptimizer:
    """Nesterov's momentum on the mean delta, of which plain averaging, BMUF and DiLoCo are settings."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._velocity: Tensor | None = None

    @property
    def plain(self) -> bool:
        return self._kind == "average"

    def step(self, anchor: Tensor, delta: Tensor, blocks: int) -> None:
        if self.plain:
            anchor.add_(delta)
            return
        rate, momentum = self._rate_and_momentum(blocks)
        velocity = self.velocity_for(anchor).mul_(momentum).add_(delta)
        anchor.add_(delta, alpha=rate).add_(velocity, alpha=rate * momentum)

    def velocity_for(self, anchor: Tensor) -> Tensor:
        if self._velocity is None or self._velocity.shape != anchor.shape:
            self._velocity = torch.zeros_like(anchor)
        self._velocity = self._velocity.to(anchor.device)
        return self._velocity

    def beyond(self, delta: Tensor, blocks: int) -> Tensor:
        """Overwrites the last step's delta with how much further than that the step went."""
        if self._velocity is None or self.plain:
            return delta.zero_()
        rate, momentum = self._rate_and_momentum(blocks)
        return delta.mul_(rate - 1).add_(self._velocity, alpha=rate * momentum)

    def _rate_and_momentum(self, blocks: int) -> tuple[float, float]:
        return (0.7, 0.9) if self._kind == "diloco" else (1.0, 1 - 1 / blocks)

    def state_dict(self) -> dict[str, Any]:
        return {"velocity": self._velocity}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._velocity = state["velocity"]
