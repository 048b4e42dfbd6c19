"""What a batch other than the script's does to an optimiser's settings."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

_LEAST_BETA = 0.99
"""A second moment with a shorter memory soon follows the batch anyway, and would only get noisier."""


@dataclass(frozen=True)
class BatchScaling:
    base_batch: int
    batch: int
    noise_scale: float | None
    efficiency: float = 1

    @property
    def _steps(self) -> float:
        """How many of the script's steps one step counts as. With effective samples it is AdaScale's gain."""
        return self.efficiency * self.batch / self.base_batch

    def rate_gain(self, optimizer: Optimizer) -> float:
        """The factor on the learning rate.

        For SGD it is AdaScale's gain g, which is linear while noise dominates the gradient and then levels
        off. Optimisers that normalise their steps, such as Adam, follow the square root: the gradient's mean
        square is g times smaller, so with a rate of √g times the script's they move g times as far.
        """
        if isinstance(optimizer, torch.optim.SGD) and self.noise_scale is not None:
            return (self.noise_scale / self.base_batch + 1) / (self.noise_scale / self.batch + 1)
        return math.sqrt(self._steps)

    def settings(self, optimizer: Optimizer, group: dict[str, Any]) -> dict[str, Any]:
        """Those of a parameter group's settings that differ during a step.

        With effective samples, Adam's second moment forgets, and AdamW's weights decay, as much as in the
        steps that this one counts as. Otherwise the small batch's noise would hold Adam back for long.
        """
        gain = self.rate_gain(optimizer)
        settings = {"lr": group["lr"] * gain}
        if self.efficiency < 1 and isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW):
            first, second = group["betas"]
            settings["betas"] = first, max(second**self._steps, min(second, _LEAST_BETA))
            if isinstance(optimizer, torch.optim.AdamW) or group.get("decoupled_weight_decay"):
                settings["weight_decay"] = group["weight_decay"] * self._steps / gain
        return settings
