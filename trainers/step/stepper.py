"""A worker's own optimiser steps: accumulation, when to step, and the learning rate's schedule."""

import gc
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from shoal.trainers.step.model_state import plain_name
from shoal.trainers.step.nonfinite import NonFiniteGuard
from shoal.trainers.step.optimizer_state import load_optimizer

Update = Callable[[list[Tensor]], None]
"""Called with the trained parameters, which hold mean gradients: it clips, steps and clears the gradients."""


def rate_gain(optimizer: Optimizer, base_batch: int, batch: int, noise_scale: float | None) -> float:
    """The factor on the learning rate at a batch other than the script's.

    For SGD it is AdaScale's gain, which is linear while noise dominates the gradient and then levels off.
    Optimisers that normalise their steps, such as Adam, follow the square root.
    """
    if isinstance(optimizer, torch.optim.SGD) and noise_scale is not None:
        return (noise_scale / base_batch + 1) / (noise_scale / batch + 1)
    return math.sqrt(batch / base_batch)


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


def norm_of(tensors: list[Tensor]) -> Tensor:
    """The joint norm. It is not finite if any element is not, or is too large to square."""
    if not all(one.is_cpu and one.is_contiguous() and one.element_size() >= 4 for one in tensors):
        return nn.utils.get_total_norm(tensors)
    # On a CPU the dot product is several times quicker than torch's norm.
    return torch.tensor(math.sqrt(sum(float(one.view(-1) @ one.view(-1)) for one in tensors)))


def gradients_of(parameters: list[Tensor]) -> list[Tensor]:
    """The gradients that exist. A sparse one is coalesced, and stands as its values."""
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()
    gradients = [p.grad for p in parameters if p.grad is not None]
    return [one.values() if one.is_sparse else one for one in gradients]


@dataclass
class Stepper:
    """Until a step, each gradient is the sum over `samples` samples, divided by `unit`."""

    model: nn.Module
    optimizer: Optimizer
    schedule: LRScheduler | None
    batch_size: int
    update: Update
    guard: NonFiniteGuard
    samples: int = 0
    unit: int = 1
    awaits_groups: bool = False
    """Whether loading leaves the optimiser alone if its groups differ, as the script may yet add one."""
    _schedule_steps: int = 0
    _gain: float = 1.0
    _hidden: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    _norm_read: float | None = None

    def __post_init__(self) -> None:
        self._named: dict[str, Tensor] = {plain_name(name): p for name, p in self.model.named_parameters()}
        self._known = set(map(id, self._named.values()))

    def _loose_parameters(self) -> list[Tensor]:
        """Parameters that the optimiser has and the model does not, such as a loss's temperature."""
        return [p for group in self.groups for p in group["params"] if id(p) not in self._known]

    def trained(self) -> list[Tensor]:
        return [p for p in (*self._named.values(), *self._loose_parameters()) if p.requires_grad]

    # Learning rates.

    @property
    def groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    @property
    def rate(self) -> float:
        """The highest of the groups' learning rates."""
        return max(float(group.get("lr") or 0) for group in self.groups) * self._gain

    @property
    def rates(self) -> list[float] | None:
        """Each group's rate, if the script sets them and they can be read without waiting for a device."""
        rates = [group.get("lr") for group in self.groups]
        plain = self.schedule is None and all(isinstance(rate, int | float) for rate in rates)
        return [float(rate or 0) for rate in rates] if plain else None

    def hand_stepped_schedules(self) -> list[LRScheduler]:
        """Finds the optimiser's other schedulers, of which it keeps no list."""
        found = [one for one in gc.get_objects() if issubclass(type(one), LRScheduler)]
        own = [one for one in found if getattr(one, "optimizer", None) is self.optimizer]
        return [one for one in own if one is not self.schedule]

    def use_rates(self, rates: list[float]) -> None:
        for group, rate in zip(self.groups, rates, strict=False):
            group["lr"] = rate

    def use_batch(self, batch_size: int, noise_scale: float | None) -> None:
        self._gain = rate_gain(self.optimizer, self.batch_size, batch_size, noise_scale)

    # Accumulating.

    def expect(self, samples: int) -> None:
        """Picks the unit so that, when these samples make the whole step, the gradients are their mean."""
        self._norm_read = None
        if not self.samples:
            self.unit = max(samples, 1)

    def hide_gradients(self) -> None:
        """Keeps the gradients of the step's earlier passes safe from the script's own `zero_grad()`."""
        if self.samples:
            self._hidden = [(p, p.grad) for p in self.trained() if p.grad is not None]
            for parameter, _ in self._hidden:
                parameter.grad = None

    def show_gradients(self) -> None:
        while self._hidden:
            parameter, gradient = self._hidden.pop()
            parameter.grad = gradient if parameter.grad is None else gradient + parameter.grad

    def weighted(self, loss: Tensor, samples: int) -> Tensor:
        return loss if samples == self.unit else loss * (samples / self.unit)

    def squared_norm(self) -> float:
        """The squared norm of the mean gradient so far."""
        return (float(norm_of(gradients_of(self.trained()))) * self.unit / self.samples) ** 2

    def read_back(self, losses: list[Tensor], *, with_norm: bool) -> list[float]:
        """Reads the losses, and all else that a round needs from the device, with one wait for it."""
        flags = self.guard.unread
        norms = [norm_of(gradients_of(self.trained()))] if with_norm and self.samples else []
        values = _read([*losses, *flags, *norms])
        self._norm_read = values.pop() if norms else None
        self.guard.note_read(values[len(losses) :])
        return values[: len(losses)]

    # Stepping.

    def step_alone(self, *, may_wait: bool) -> None:
        """Steps on this worker's own gradients. Within a round, a GPU must not be waited for."""
        if not self.samples:
            self.step(GradientStatus.NONE)
            return
        gradients = gradients_of(self.trained())
        if self.samples != self.unit and gradients:
            torch._foreach_mul_(gradients, self.unit / self.samples)
        norm = norm_of(gradients) if self._norm_read is None else self._norm_read
        if isinstance(norm, Tensor) and not (may_wait or norm.is_cpu):
            self.guard.mask(norm.isfinite(), gradients, self.samples)
            self._take_step()
        else:
            self.step(GradientStatus.FINITE if math.isfinite(norm) else GradientStatus.NOT_FINITE)

    def step(self, gradient: GradientStatus) -> None:
        """Steps on gradients that are already a mean."""
        if gradient is not GradientStatus.NONE:
            self.guard.note(gradient is GradientStatus.FINITE, self.samples)
        if gradient is GradientStatus.FINITE:
            self._take_step()
            return
        for parameter in self.trained():  # Also those that are another optimiser's to step on.
            parameter.grad = None
        self.samples, self._norm_read = 0, None

    def _take_step(self) -> None:
        # Schedules compute each rate from the last, so they must never see the one that the gain has scaled.
        unscaled = [(group, group["lr"]) for group in self.groups] if self._gain != 1 else []
        for group, rate in unscaled:
            group["lr"] = rate * self._gain
        self.update(self.trained())
        for group, rate in unscaled:
            group["lr"] = rate
        self.samples, self._norm_read = 0, None

    def move_to(self, position: int) -> None:
        """Advances the schedule to this many samples. It never goes back when samples are dealt again."""
        while self.schedule and self._schedule_steps < position // self.batch_size:
            self.schedule.step()
            self._schedule_steps += 1

    # State.

    def settings(self) -> dict[str, Any]:
        """The state that all workers must share. Under local SGD their running averages rightly differ."""
        return {
            "groups": [{**group, "params": len(group["params"])} for group in self.groups],
            "loose_parameters": self._loose_parameters(),
        }

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizer": self.optimizer.state_dict(),
            "groups": self._group_members(),
            "schedule": self.schedule.state_dict() if self.schedule else None,
            "schedule_steps": self._schedule_steps,
            "loose_parameters": [parameter.detach() for parameter in self._loose_parameters()],
        }

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "groups" in state and state["groups"] != self._group_members():
            if self.awaits_groups:
                return
            self._regroup(state["groups"])
        load_optimizer(self.optimizer, state["optimizer"])
        if self.schedule:
            self.schedule.load_state_dict(state["schedule"])
        self._schedule_steps = state["schedule_steps"]
        for parameter, value in zip(self._loose_parameters(), state["loose_parameters"], strict=True):
            parameter.copy_(value)

    def _by_name(self) -> dict[str, Tensor]:
        loose = enumerate(self._loose_parameters())
        return self._named | {f"parameter {index} outside the model": one for index, one in loose}

    def _group_members(self) -> list[list[str]]:
        names = {id(parameter): name for name, parameter in self._by_name().items()}
        return [[names[id(p)] for p in group["params"]] for group in self.groups]

    def _regroup(self, members: list[list[str]]) -> None:
        """Gives the optimiser the job's groups, such as one that was added in an earlier epoch."""
        parameters, groups = self._by_name(), self.groups
        if unknown := [name for names in members for name in names if name not in parameters]:
            raise RuntimeError(
                f"The job's optimiser trains {unknown[0]}, which this worker's script has not made. "
                "Make every parameter before the Loop, and freeze those that are for later"
            )
        groups[len(members) :] = []
        groups += [{} for _ in members[len(groups) :]]
        for group, names in zip(groups, members, strict=True):
            group["params"] = [parameters[name] for name in names]


def _read(scalars: list[Tensor]) -> list[float]:
    device = next((one.device for one in scalars if not one.is_cpu), None)
    if device is None:
        return [float(one) for one in scalars]
    return torch.stack(
        [one.reshape(()).to(device, torch.float64, non_blocking=True) for one in scalars]
    ).tolist()
