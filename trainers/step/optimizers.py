"""A loop's optimisers, with their parameters, learning rates and state."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from shoal.trainers.step.instances import instances_of
from shoal.trainers.step.model_state import plain_name
from shoal.trainers.step.optimizer_state import load_optimizer

Group = dict[str, Any]


class Optimizers:
    """Elsewhere an optimiser is known by its index in `each`."""

    def __init__(self, model: nn.Module, each: Sequence[Optimizer]) -> None:
        self.each = list(each)
        self.awaits_groups = False
        """Whether loading leaves optimisers alone if their groups differ, as the script may add one."""
        self._named: dict[str, Tensor] = {plain_name(name): p for name, p in model.named_parameters()}
        self._known = set(map(id, self._named.values()))

    @property
    def groups(self) -> list[Group]:
        return [group for optimizer in self.each for group in optimizer.param_groups]

    def trained(self) -> list[Tensor]:
        """A script with several optimisers often freezes one's network during another's turn. It counts."""
        held = self._held_by(range(len(self.each))) if len(self.each) > 1 else ()
        return [p for p in (*self._named.values(), *self._loose()) if p.requires_grad or id(p) in held]

    def trained_by(self, indices: Collection[int]) -> list[Tensor]:
        if len(indices) == len(self.each):
            return self.trained()
        held = self._held_by(indices)
        return [parameter for parameter in self.trained() if id(parameter) in held]

    def _held_by(self, indices: Collection[int]) -> set[int]:
        return {
            id(p) for index in indices for group in self.each[index].param_groups for p in group["params"]
        }

    def _loose(self) -> list[Tensor]:
        """Parameters that an optimiser has and the model does not, such as a loss's temperature."""
        loose = {id(p): p for group in self.groups for p in group["params"] if id(p) not in self._known}
        return list(loose.values())

    def schedulers(self) -> list[LRScheduler]:
        """Finds all of torch's schedulers on these optimisers, which keep no list of them."""
        found = instances_of(LRScheduler)
        return [one for one in found if any(getattr(one, "optimizer", None) is own for own in self.each)]

    # State.

    def settings(self) -> dict[str, Any]:
        """The state that all workers must share. Under local SGD their running averages rightly differ."""
        groups = [{**group, "params": len(group["params"])} for group in self.groups]
        return {
            # A script that has loaded an optimiser's state has the same settings in another order.
            "groups": [{name: group[name] for name in sorted(group, key=str)} for group in groups],
            "loose_parameters": self._loose(),
        }

    def state_dict(self) -> dict[str, Any]:
        first, *others = (
            {"optimizer": optimizer.state_dict(), "groups": self._members(optimizer)}
            for optimizer in self.each
        )
        return first | {"other_optimizers": others, "loose_parameters": [p.detach() for p in self._loose()]}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """Returns whether it has loaded the state."""
        states = [state, *state.get("other_optimizers", [])]
        if len(states) != len(self.each):
            raise RuntimeError(f"The job has {len(states)} optimisers, and this worker has {len(self.each)}")
        for optimizer, own in zip(self.each, states, strict=True):
            if "groups" in own and own["groups"] != self._members(optimizer):
                if self.awaits_groups:
                    return False
                self._regroup(optimizer, own["groups"])
            load_optimizer(optimizer, own["optimizer"])
        for parameter, value in zip(self._loose(), state["loose_parameters"], strict=True):
            parameter.copy_(value)
        return True

    def members(self) -> list[list[list[str]]]:
        """The names of the parameters in each group of each optimiser."""
        return [self._members(optimizer) for optimizer in self.each]

    def _by_name(self) -> dict[str, Tensor]:
        loose = enumerate(self._loose())
        return self._named | {f"parameter {index} outside the model": one for index, one in loose}

    def _members(self, optimizer: Optimizer) -> list[list[str]]:
        names = {id(parameter): name for name, parameter in self._by_name().items()}
        return [[names[id(p)] for p in group["params"]] for group in optimizer.param_groups]

    def _regroup(self, optimizer: Optimizer, members: list[list[str]]) -> None:
        """Gives the optimiser the job's groups, such as one that was added in an earlier epoch."""
        parameters, groups = self._by_name(), optimizer.param_groups
        if unknown := [name for names in members for name in names if name not in parameters]:
            raise RuntimeError(
                f"The job's optimiser trains {unknown[0]}, which this worker's script has not made. "
                "Make every parameter before the Loop, and freeze those that are for later"
            )
        groups[len(members) :] = []
        groups += [{} for _ in members[len(groups) :]]
        for group, names in zip(groups, members, strict=True):
            group["params"] = [parameters[name] for name in names]
