"""Checks what a `Loop` is given. What could not be resized is refused, with the reason."""

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from shoal.protocol.progress import Budget


def _not_resizable(reason: str) -> TypeError:
    return TypeError(f"{reason}. Run the script without a Loop, with `elastic: false`")


def check_count(name: str, count: object, least: int = 1) -> None:
    if not isinstance(count, int) or isinstance(count, bool) or count < least:
        raise ValueError(f"{name} must be a whole number from {least} up, not {count!r}")


def budget(model: nn.Module, dataset_size: int, batch_size: int, **lengths: int | None) -> Budget:
    check_count("batch_size", batch_size)
    given = [(unit, count) for unit, count in lengths.items() if count is not None]
    if len(given) != 1:
        raise ValueError("Give exactly one of epochs, steps and samples")
    ((unit, count),) = given
    check_count(unit, count)
    samples = count * {"epochs": dataset_size, "steps": batch_size, "samples": 1}[unit]
    norms = [any(_is_a(module, kind) for module in model.modules()) for kind in ("_BatchNorm", "BatchNorm1d")]
    return Budget(dataset_size, batch_size, samples, unit == "epochs", *norms)


def plain_model(model: nn.Module) -> nn.Module:
    """A script may keep its DistributedDataParallel, which in an elastic job has no peers."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        if torch.distributed.get_world_size(model.process_group) > 1:
            raise TypeError(
                "The loop does the averaging, and this DistributedDataParallel has peers of its own: "
                "run the job as an elastic one, or pass the model itself"
            )
        model.require_backward_grad_sync = False
        model = model.module
    parts = (*model.modules(), *model.parameters())
    if any(_is_a(part, "FullyShardedDataParallel", "FSDPModule", "DTensor") for part in parts):
        raise _not_resizable("A sharded model cannot be resized, since no worker holds all of it")
    gpus = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
    if isinstance(model, nn.DataParallel) or len(gpus) > 1:
        raise _not_resizable("The loop gives each worker one device, and this model spans several")
    return model


def check_optimizer(optimizer: Optimizer, schedule: LRScheduler | None) -> None:
    if _is_a(optimizer, "ZeroRedundancyOptimizer"):
        raise _not_resizable("A sharded optimiser cannot be resized, since no worker holds all of it")
    if isinstance(optimizer, torch.optim.LBFGS):
        raise _not_resizable("LBFGS evaluates a batch many times, and the loop does so once")
    if isinstance(schedule, ReduceLROnPlateau):
        raise TypeError("Register a plateau scheduler with loop.register(), and step it after each epoch")


def _is_a(thing: object, *names: str) -> bool:
    """Compares by name, because importing these classes takes a second or more."""
    return any(kind.__name__ in names for kind in type(thing).__mro__)
