"""A replica that is spread over a block. Its collectives use the script's own process groups."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn

from shoal.trainers.sharding.gradients import gradients_of, set_aside
from shoal.trainers.sharding.internals import (
    before_groups_are_destroyed,
    fsdp_modules,
    reduce_unused_as_zeros,
)
from shoal.trainers.sharding.replica import Replica, Value
from shoal.trainers.sharding.tensors import is_distributed, local, placement_of, whole
from shoal.trainers.sharding.topology import Group, Topology, dist

# The first worker may wait for hours, as for another block's evaluation, while the others wait for it.
_TIMEOUT = timedelta(days=30)


class ShardedReplica(Replica):
    def __init__(self, model: nn.Module, device: torch.device, stages: int = 1) -> None:
        self._model, self._device = model, device
        self._fsdp = fsdp_modules(model)
        self.reshard()
        self._topology = topology = Topology(model, stages)
        self.workers, self.is_first = dist.get_world_size(), dist.get_rank() == 0
        self.parts, self.part = topology.parts, topology.part
        # Decisions travel apart from the device's work, so that agreeing on one never waits for that.
        self._host = dist.new_group(backend="gloo", timeout=_TIMEOUT)
        parts = self.gather(self.part)
        self._first_of_each_part = [parts.index(part) for part in range(self.parts)]
        stored = model.state_dict(keep_vars=True)
        self._stage = next(iter(stored), "")
        """It is the same on the workers that have the same parameters."""
        # A state dict leaves out the names of some wrappers, as of activation checkpointing.
        kept = set(map(id, stored.values()))
        self._buffer_names = [name for name, buffer in model.named_buffers() if id(buffer) in kept]
        self._used: dict[Tensor, bool] = {}
        """Whether this worker's part of the present pass gave each parameter a gradient."""
        if self.parts > 1:
            reduce_unused_as_zeros(model, self._note_use)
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
        return _sum_along(self._topology.data_groups, whole(own).to(self._device, torch.float64))

    @contextmanager
    def summing_gradients(self, trained: Callable[[], list[Tensor]]) -> Iterator[None]:
        parameters = trained()
        outside = [one for one in parameters if self._copies(one) and self._topology.unsummed_along(one)]
        had_gradient = {one for one in parameters if one.grad is not None}
        for module in self._fsdp:  # The script cannot know which pass is a step's last.
            module.set_is_last_backward(True)
            module.set_requires_gradient_sync(True, recurse=False)
        self._used.clear()
        with set_aside(outside):
            yield
            for parameter in filter(is_distributed, parameters):
                _complete_gradient(parameter)
            self._used |= {one: one.grad is not None for one in outside}
            unused = self._used_by_no_part(parameters)
            for parameter in outside:
                if parameter not in unused:
                    self._sum_gradient(parameter)
        for parameter in unused - had_gradient:  # So that the optimiser skips it, as in one process.
            parameter.grad = None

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

    def before_teardown(self, call: Callable[[], None]) -> None:
        def unless_failing() -> None:
            if isinstance(sys.exc_info()[1], SystemExit | None):  # Or it is a `finally` that tears down.
                call()

        before_groups_are_destroyed(unless_failing)

    def _copies(self, parameter: Tensor) -> list[Group]:
        if parameter not in self._known_copies:
            self._known_copies[parameter] = self._topology.copies_of(parameter)
        return self._known_copies[parameter]

    def _note_use(self, parameter: Tensor, used: bool) -> None:
        self._used[parameter] = used or self._used.get(parameter, False)

    def _used_by_no_part(self, parameters: list[Tensor]) -> set[Tensor]:
        own = {index for index, one in enumerate(parameters) if not self._used.get(one, True)}
        if self.parts == 1 or self.all_say(not own):
            return set()
        others = [unused for stage, unused in self.gather((self._stage, own)) if stage == self._stage]
        return {parameters[index] for index in own.intersection(*others)}

    def _sum_gradient(self, parameter: Tensor) -> None:
        parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        gradient = local(parameter.grad)
        gradient.copy_(_sum_along(self._topology.unsummed_along(parameter), gradient.contiguous()))


def _sum_along(groups: list[Group], tensor: Tensor) -> Tensor:
    for group in groups:
        dist.all_reduce(tensor, group=group)
    return tensor


def _complete_gradient(parameter: Any) -> None:
    """Under sequence parallelism, a norm's gradient is left as a sum that is yet to be taken."""
    if parameter.grad is not None and parameter.grad.placements != parameter.placements:
        parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
