"""A worker's own optimiser steps: accumulating gradients, and stepping on their mean."""

import math
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from shoal.trainers.sharding.gradients import gradients_of
from shoal.trainers.sharding.replica import WHOLE, Replica
from shoal.trainers.step.batch_scaling import BatchScaling
from shoal.trainers.step.earlier_weights import EarlierWeights
from shoal.trainers.step.loss_scale import LossScale
from shoal.trainers.step.nonfinite import NonFiniteGuard
from shoal.trainers.step.optimizers import Optimizers
from shoal.trainers.step.schedules import Schedules
from shoal.trainers.step.tally import BatchWeightEstimate, Tally

_CUDA_GRAPHS = "torch._inductor.cudagraph_trees"
"""torch imports this for the first graph of `mode="reduce-overhead"`."""

Update = Callable[[list[Optimizer], list[Tensor]], None]
"""Called with optimisers and their parameters, which hold mean gradients. It clips, steps and clears."""


def estimate_noise(small: int, small_norm: float, large: int, large_norm: float) -> tuple[float, float]:
    """The gradient's variance per sample and its true squared norm, from squared norms at two batch sizes.

    The expected squared norm of a mean over b samples is the true one plus the variance over b.
    """
    variance = (small_norm - large_norm) / (1 / small - 1 / large)
    return variance, large_norm - variance / large


class GradientStatus(Enum):
    """Whether a step has a gradient, and can use it."""

    NONE = auto()
    FINITE = auto()
    NOT_FINITE = auto()


@dataclass
class Stepper:
    """Until a step, each gradient is the sum of each loss's gradient times its weight, divided by `unit`."""

    optimizers: Optimizers
    schedules: Schedules
    batch_size: int
    update: Update
    guard: NonFiniteGuard
    loss_scale: LossScale | None = None
    replica: Replica = WHOLE
    batch_weight: BatchWeightEstimate | None = None
    earlier: EarlierWeights = field(default_factory=EarlierWeights)
    stepped: set[int] = field(default_factory=set)
    """The optimisers that have had their turn in this step."""
    tally: Tally = field(default_factory=Tally)
    unit: float = 1
    _expected: int = 1
    _scaling: BatchScaling | None = None
    """Set while the batch in force is not the script's."""
    _hidden: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    norm_read: float | None = None
    """The norm of the step's gradient, if `read_back` has read it."""

    def trained(self) -> list[Tensor]:
        return self.optimizers.trained()

    # Learning rates.

    @property
    def rate(self) -> float:
        """The highest of the groups' learning rates."""
        return max(
            float(group.get("lr") or 0) * self.gain(optimizer)
            for optimizer in self.optimizers.each
            for group in optimizer.param_groups
        )

    @property
    def rates(self) -> list[float] | None:
        """Each group's rate, if the script sets them and they can be read without waiting for a device."""
        if self.schedules.given:
            return None
        rates = [group.get("lr") for group in self.optimizers.groups]
        plain = all(isinstance(rate, int | float) for rate in rates)
        return [float(rate or 0) for rate in rates] if plain else None

    def hand_stepped_schedules(self) -> list[LRScheduler]:
        return [one for one in self.optimizers.schedulers() if one not in self.schedules.given]

    def use_rates(self, rates: list[float]) -> None:
        for group, rate in zip(self.optimizers.groups, rates, strict=False):
            group["lr"] = rate

    def use_batch(self, batch_size: int, noise_scale: float | None, efficiency: float) -> None:
        scaled = batch_size != self.batch_size
        self._scaling = BatchScaling(self.batch_size, batch_size, noise_scale, efficiency) if scaled else None

    def gain(self, optimizer: Optimizer) -> float:
        """The factor on the optimiser's rates at the batch in force."""
        return self._scaling.rate_gain(optimizer) if self._scaling else 1

    def scaled_settings(self, optimizer: Optimizer, group: dict[str, Any]) -> dict[str, Any]:
        """What replaces a group's own settings during a step at the batch in force."""
        return self._scaling.settings(optimizer, group) if self._scaling else {}

    # Accumulating.

    def begin_step(self, epoch: int, global_step: int) -> None:
        self.schedules.begin_step(epoch, global_step)
        self.stepped.clear()
        self.earlier.clear()

    def expect(self, samples: int) -> None:
        """Picks the unit so that, when these samples make the whole step, the gradients are their mean."""
        self.norm_read = None
        if not self.tally.samples:
            self._expected = max(samples, 1)
            self.unit = self._expected / self.loss_factor

    @property
    def loss_factor(self) -> float:
        return self.loss_scale.factor if self.loss_scale else 1

    def hide_gradients(self) -> None:
        """Keeps the gradients of the step's earlier passes safe from the script's own `zero_grad()`."""
        if self.tally.samples:
            self._hidden = [(p, p.grad) for p in self.trained() if p.grad is not None]
            for parameter, _ in self._hidden:
                parameter.grad = None
            if _CUDA_GRAPHS in sys.modules:  # A graph's next run overwrites the gradients that it made.
                self._hidden = [(parameter, gradient.clone()) for parameter, gradient in self._hidden]

    def show_gradients(self) -> None:
        while self._hidden:
            parameter, gradient = self._hidden.pop()
            parameter.grad = gradient if parameter.grad is None else gradient + parameter.grad

    def weigh(self, samples: int, weight: float | None, optimizers: Collection[int]) -> float:
        """Counts a pass's loss, and returns the factor by which to multiply it."""
        tally = self.tally
        if weight and not tally.weight:  # The step's other passes will weigh about as much for each sample.
            self.unit = weight * self._expected / samples / self.loss_factor
        tally.weighted |= weight is not None
        tally.weight += (weight := samples if weight is None else weight)
        tally.optimizers.update(dict.fromkeys(optimizers, samples))
        return weight / self.unit

    def squared_norm(self) -> float:
        """The squared norm of the mean gradient so far."""
        divisor = self.tally.divisor()
        return (float(self._norm()) * self.unit / divisor) ** 2 if divisor else math.nan

    def _norm(self) -> Tensor:
        return self.replica.gradient_norm(self.trained())

    def read_back(self, losses: list[Tensor], *, with_norm: bool) -> list[float]:
        """Reads the losses, and all else that a round needs from the device, with one wait for it."""
        flags = self.guard.unread
        norms = [self._norm()] if with_norm and self.tally.samples else []
        values = _read([*losses, *flags, *norms])
        self.norm_read = values.pop() if norms else None
        self.guard.note_read(values[len(losses) :])
        return values[: len(losses)]

    # Stepping.

    def divisor_within(self, batch_size: int) -> Callable[[Tally], float]:
        """For the gradients of only a part of a global batch."""
        return partial(self.batch_weight.divisor, batch_size) if self.batch_weight else Tally.divisor

    def step_alone(self, *, may_wait: bool, divisor_of: Callable[[Tally], float] = Tally.divisor) -> None:
        """Steps on this worker's own gradients. Within a round, only a loss scale may wait for a GPU."""
        tally = self.tally
        if not (divisor := divisor_of(tally)):
            self.step(GradientStatus.NONE, tally)
            return
        gradients = gradients_of(self.trained())
        if divisor != self.unit and gradients:
            torch._foreach_mul_(gradients, self.unit / divisor)
        norm = self._norm() if self.norm_read is None else self.norm_read
        if isinstance(norm, Tensor) and not (may_wait or norm.is_cpu or self.loss_scale):
            self.guard.mask(norm.isfinite(), gradients, tally.samples)
            self._begin_turn(tally)
            self._take_step(tally.optimizers)
        else:
            status = GradientStatus.FINITE if math.isfinite(norm) else GradientStatus.NOT_FINITE
            self.step(status, tally)

    def step(self, gradient: GradientStatus, tally: Tally) -> None:
        """Steps the tally's optimisers, on gradients that are already a mean."""
        self._begin_turn(tally)
        if gradient is GradientStatus.FINITE:
            self.guard.note_finite()
            if self.loss_scale:
                self.loss_scale.note_finite()
            self._take_step(tally.optimizers)
            return
        if gradient is GradientStatus.NOT_FINITE:
            self.guard.note_skipped(
                self.tally.samples, excused=bool(self.loss_scale and self.loss_scale.back_off())
            )
        self._clear(gradients=True)

    def _begin_turn(self, tally: Tally) -> None:
        tally.check_turn(len(self.optimizers.each))
        self.stepped.update(tally.optimizers)
        if tally.optimizers and len(self.stepped) < len(self.optimizers.each):
            self.earlier.keep(self.optimizers.trained_by(tally.optimizers))

    def _take_step(self, indices: Collection[int]) -> None:
        each = self.optimizers.each
        indices = indices if len(each) > 1 else [0]  # The script may have run a backward pass of its own.
        optimizers = [each[index] for index in sorted(indices)]
        # Schedules compute each rate from the last, so they must never see the one that the gain has scaled.
        replaced = []
        for optimizer in optimizers if self._scaling else ():
            for group in optimizer.param_groups:
                scaled = self.scaled_settings(optimizer, group)
                replaced += [(group, name, group[name], value) for name, value in scaled.items()]
                group.update(scaled)
        self.update(optimizers, self.optimizers.trained_by(indices))
        for group, name, own, value in replaced:
            if group[name] is value:  # Or a hook of the script's has set the next step's.
                group[name] = own
        # A generator's loss also leaves gradients in the critic, which must not step on them.
        self._clear(gradients=len(optimizers) < len(each))

    def _clear(self, *, gradients: bool) -> None:
        for parameter in self.trained() if gradients else ():
            parameter.grad = None
        self.tally, self.norm_read = Tally(), None

    # State.

    def settings(self) -> dict[str, Any]:
        return self.optimizers.settings()

    def state_dict(self) -> dict[str, Any]:
        scale = {"loss_scale": self.loss_scale.state_dict()} if self.loss_scale else {}
        return self.optimizers.state_dict() | self.schedules.state_dict() | scale

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.optimizers.load_state_dict(state):
            self.schedules.load_state_dict(state)
        if self.loss_scale and "loss_scale" in state:
            self.loss_scale.load_state_dict(state["loss_scale"])


def _read(scalars: list[Tensor]) -> list[float]:
    device = next((one.device for one in scalars if not one.is_cpu), None)
    if device is None:
        return [float(one) for one in scalars]
    return torch.stack(
        [one.reshape(()).to(device, torch.float64, non_blocking=True) for one in scalars]
    ).tolist()
