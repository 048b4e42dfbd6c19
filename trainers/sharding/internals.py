"""Every use of the private names of FSDP2, of pipeline schedules and of process groups."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn


def fsdp_modules(model: nn.Module) -> list[Any]:
    """Found by a method's name, because importing the class takes a second."""
    return [module for module in model.modules() if hasattr(type(module), "set_gradient_divide_factor")]


def _units(model: nn.Module) -> Iterator[Any]:
    """A unit is the parameters that FSDP gathers and reduces in one collective."""
    for module in fsdp_modules(model):
        state = module._get_fsdp_state()
        groups = (
            state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        )
        yield from filter(None, groups)  # In torch 2.11 a module has one group, or None.


def data_parallel_groups(model: nn.Module) -> Iterator[Any]:
    """A DTensor does not say which of its mesh's dimensions are FSDP's."""
    for unit in _units(model):
        for name in ("replicate_process_group", "shard_process_group"):
            if (group := getattr(unit.mesh_info, name, None)) is not None:
                yield group


def reduce_unused_as_zeros(model: nn.Module, note: Callable[[Tensor, bool], object]) -> None:
    """FSDP packs the gradients that a worker has, so workers that used different parameters would mix them.

    `note` is told of each parameter in each reduction, and whether this worker had a gradient for it.
    """

    def reduce(unit: Any, post_backward: Callable[..., None], *args: Any) -> None:
        # A pipeline adds its microbatches' gradients up before it reduces them, perhaps in a wider type.
        accumulated = any(one.unsharded_accumulated_grad is not None for one in unit.fsdp_params)
        for one in unit.fsdp_params:
            gathered = getattr(one, "_unsharded_param", None)
            if gathered is not None and gathered.requires_grad:
                note(one.sharded_param, gathered.grad is not None)
                if unit.reduce_grads and gathered.grad is None and one.unsharded_accumulated_grad is None:
                    gathered.grad = torch.zeros_like(gathered)
                    if accumulated:
                        one.to_accumulated_grad_if_needed()
        post_backward(*args)

    for unit in _units(model):
        unit.post_backward = partial(reduce, unit, partial(type(unit).post_backward, unit))


def before_groups_are_destroyed(call: Callable[[], None]) -> None:
    """`destroy_process_group` has no hook, but it begins by finalising this list, where torch has it."""
    world: Any = torch.distributed.distributed_c10d._world
    getattr(world, "comms", []).insert(0, SimpleNamespace(finalize=call))


def stages_of(schedule: Any) -> list[Any]:
    """This worker's stages."""
    return list(schedule._stages) if hasattr(schedule, "_stages") else [schedule._stage]


def free_shapes(stage: Any) -> None:
    """A stage that is given examples keeps to their size, and takes a smaller batch without a word."""
    if not hasattr(stage, "_user_meta"):
        raise ValueError(
            "A stage from the tracer takes one size of batch, and a block's share changes with the job's "
            "size. Split the model by hand, and give each part to PipelineStage"
        )
    stage._user_meta = type(stage._user_meta)()


def microbatches_of(schedule: Any) -> int:
    return int(schedule._n_microbatches)


def loss_of(schedule: Any) -> Callable[..., Tensor] | None:
    loss: Callable[..., Tensor] | None = schedule._loss_fn
    return loss


@contextmanager
def using_loss(schedule: Any, loss: Callable[..., Tensor]) -> Iterator[None]:
    scripts = schedule._loss_fn, schedule.scale_grads
    schedule._loss_fn, schedule.scale_grads = loss, False
    try:
        yield
    finally:
        schedule._loss_fn, schedule.scale_grads = scripts


def forget_shapes(schedule: Any) -> None:
    """Stages size their buffers at the first step, and a worker's share changes with the job's size."""
    if hasattr(schedule, "_stages"):
        schedule._stages_forward_initialized = schedule._stages_backward_initialized = False
    else:
        schedule._stage_forward_initialized = schedule._stage_backward_initialized = False
