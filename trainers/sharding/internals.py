"""Every use of the private names of FSDP2 and of pipeline schedules."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn


def fsdp_modules(model: nn.Module) -> list[Any]:
    """Found by a method's name, because importing the class takes a second."""
    return [module for module in model.modules() if hasattr(type(module), "set_gradient_divide_factor")]


def data_parallel_groups(model: nn.Module) -> Iterator[Any]:
    """A DTensor does not say which of its mesh's dimensions are FSDP's."""
    for module in fsdp_modules(model):
        state = module._get_fsdp_state()
        groups = (
            state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        )
        for parameters in filter(None, groups):  # In torch 2.11 a module has one group, or None.
            for name in ("replicate_process_group", "shard_process_group"):
                if (group := getattr(parameters.mesh_info, name, None)) is not None:
                    yield group


def stages_of(schedule: Any) -> list[Any]:
    """This worker's stages."""
    return list(schedule._stages) if hasattr(schedule, "_stages") else [schedule._stage]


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
