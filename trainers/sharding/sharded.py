"""A replica that is spread over a block. Its collectives use the script's own process groups."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shoal.trainers.sharding.gradients import gradients_of, set_aside
from shoal.trainers.sharding.internals import fsdp_modules
from shoal.trainers.sharding.replica import Replica, Value
from shoal.trainers.sharding.tensors import is_distributed, local, placement_of
from shoal.trainers.sharding.topology import Group, Topology, dist


class ShardedReplica(Replica):
    def __init__(self, model: nn.Module, device: torch.device, stages: int = 1) -> None:
        self._model, self._device = model, device
        self._fsdp = fsdp_modules(model)
        self.reshard()
        self._topology = topology = Topology(model, stages)
        self.workers, self.is_first = dist.get_world_size(), dist.get_rank() == 0
        self.parts, self.part = topology.parts, topology.part
        # Decisions travel apart from the device's work, so that agreeing on one never waits for that.
        self._host = dist.new_group(backend="gloo")
        parts = self.gather(self.part)
        self._first_of_each_part = [parts.index(part) for part in range(self.parts)]
        stored = model.state_dict().keys()
        self._buffer_names = [name for name, _ in model.named_buffers() if name in stored]
        self._known_copies: dict[Tensor, list[Group]] = {}
        for module in self._fsdp:  # Parts differ in size, so each loss comes weighted.
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)
        for parameter in model.parameters():
            placement_of(parameter)  # So that `placed` knows the meshes.
        self.align(list(model.parameters()))

    def gather(self, value: Value) -> list[Value]:
        values = [value] * self.workers
        dist.all_gather_object(values, value, self._host)
        return values

    def all_say(self, yes: bool) -> bool:
        against = torch.tensor([not yes], dtype=torch.int32, device="cpu")
        dist.all_reduce(against, group=self._host)
        return not against

    def total_weight(self, own: float) -> float:
        weights = torch.zeros(self.workers, dtype=torch.float64, device="cpu")
        weights[dist.get_rank()] = own
        dist.all_reduce(weights, group=self._host)
        return float(weights[self._first_of_each_part].sum())

    def total_loss(self, own: Tensor) -> Tensor:
        return _sum_along(self._topology.data_groups, local(own).to(self._device, torch.float64))

    @contextmanager
    def summing_gradients(self, trained: Callable[[], list[Tensor]]) -> Iterator[None]:
        parameters = trained()
        outside = [one for one in parameters if self._copies(one) and self._topology.unsummed_along(one)]
        with set_aside(outside):
            yield
            for parameter in filter(is_distributed, parameters):
                _complete_gradient(parameter)
            for parameter in outside:
                self._sum_gradient(parameter)

    def gradient_norm(self, parameters: list[Tensor]) -> Tensor:
        by_copies: dict[int, list[Tensor]] = {}
        for parameter in parameters:
            copies = math.prod(group.size() for group in self._copies(parameter))
            by_copies.setdefault(copies, []).extend(one for one in gradients_of([parameter]) if one.numel())
        squares = torch.zeros((), dtype=torch.float64, device=self._device)
        for copies, gradients in by_copies.items():
            squares += nn.utils.get_total_norm(gradients).double().square() / copies
        dist.all_reduce(squares)
        return squares.sqrt()

    def clip_gradients(self, parameters: list[Tensor], max_norm: float) -> Tensor:
        norm = self.gradient_norm(parameters)
        factor = (max_norm / (norm + 1e-6)).clamp(max=1)  # As torch has it.
        for gradient in gradients_of(parameters):
            gradient.mul_(factor)
        return norm

    def reshard(self) -> None:
        for module in self._fsdp:
            module.reshard()

    def align(self, parameters: list[Tensor]) -> None:
        """Copies drift apart when each is summed with other blocks' by a different worker."""
        buffers = [self._model.get_buffer(name) for name in self._buffer_names]
        copies = [*map(self._copies, parameters), *map(self._topology.copies_of, buffers)]
        for tensor, groups in zip([*parameters, *buffers], copies, strict=True):
            if groups:
                values = local(tensor).data
                dense = values.contiguous()
                for group in groups:
                    dist.broadcast(dense.view(-1).view(torch.uint8), group=group, group_src=0)
                values.copy_(dense)

    def _copies(self, parameter: Tensor) -> list[Group]:
        if parameter not in self._known_copies:
            self._known_copies[parameter] = self._topology.copies_of(parameter)
        return self._known_copies[parameter]

    def _sum_gradient(self, parameter: Tensor) -> None:
        """A parameter that no part has used keeps no gradient, so that the optimiser skips it."""
        groups, used = self._topology.unsummed_along(parameter), parameter.grad is not None
        if _sum_along(groups, torch.tensor([float(used)], device=self._device)):
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            gradient = local(parameter.grad)
            gradient.copy_(_sum_along(groups, gradient.contiguous()))


def _sum_along(groups: list[Group], tensor: Tensor) -> Tensor:
    for group in groups:
        dist.all_reduce(tensor, group=group)
    return tensor


def _complete_gradient(parameter: Any) -> None:
    """Under sequence parallelism, a norm's gradient is left as a sum that is yet to be taken."""
    if parameter.grad is not None and parameter.grad.placements != parameter.placements:
        parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
