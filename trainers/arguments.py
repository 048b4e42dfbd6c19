"""Checks what a `Loop` is given. What could not be resized is refused, with the reason."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from shoal.protocol.progress import Budget
from shoal.protocol.worker_settings import read_worker_settings
from shoal.spec import FIXED_SIZE_ADVICE
from shoal.trainers.data.source import SampleSource
from shoal.trainers.sharding.internals import fsdp_modules
from shoal.trainers.sharding.replica import WHOLE, Replica
from shoal.trainers.sharding.sharded import ShardedReplica
from shoal.trainers.sharding.tensors import is_distributed, whole
from shoal.trainers.sync.adam import adams_in

NEEDS_SHARDED_BLOCKS = (
    "A sharded model is resized in whole blocks, which takes a spec such as "
    "`workers: {min: 2, max: 8, per_block: 2, sharded: true}`"
)


class NotResizable(TypeError):
    """An adapter gives the `reason` with advice of its own."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"{reason}. To run at a fixed size, train without a Loop, and {FIXED_SIZE_ADVICE}")
        self.reason = reason


def check_count(name: str, count: object, least: int = 1) -> None:
    if not isinstance(count, int) or isinstance(count, bool) or count < least:
        raise ValueError(f"{name} must be a whole number from {least} up, not {count!r}")


def budget(
    model: nn.Module,
    source: SampleSource,
    optimizers: Sequence[Optimizer],
    steps_per_epoch: int | None,
    replica: Replica = WHOLE,
    **lengths: int | None,
) -> Budget:
    if steps_per_epoch is not None:
        check_count("steps_per_epoch", steps_per_epoch)
    given: list[tuple[Any, int]] = [(unit, count) for unit, count in lengths.items() if count is not None]
    if len(given) != 1:
        raise ValueError("Give exactly one of epochs, steps and samples")
    ((unit, count),) = given
    check_count(unit, count)
    norms = [any(_is_a(module, kind) for module in model.modules()) for kind in ("_BatchNorm", "BatchNorm1d")]
    # A pipeline's stages differ, and all workers must declare the same budget.
    traits = replica.gather([*norms, bool(adams_in(optimizers))])
    batch_norm, batch_norm_1d, adam = map(any, zip(*traits, strict=True))
    return Budget(
        source.size,
        source.batch_size,
        count,
        unit,
        steps_per_epoch,
        source.order,
        optimizers=len(optimizers),
        batch_norm=batch_norm,
        batch_norm_1d=batch_norm_1d,
        adam=adam,
    )


def plain_model(model: nn.Module) -> nn.Module:
    """A script may keep its DistributedDataParallel, which in an elastic job has no peers."""
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"The model must be a module, not a {type(model).__name__}. Put several in a ModuleDict"
        )
    if isinstance(model, nn.parallel.DistributedDataParallel):
        if torch.distributed.get_world_size(model.process_group) > 1:
            raise TypeError(
                "The loop does the averaging, and this DistributedDataParallel has peers of its own: "
                "pass the model itself, or run the job with `elastic: true` or `shoal run --elastic`"
            )
        model.require_backward_grad_sync = False
        model = model.module
    if any(_is_a(module, "FullyShardedDataParallel") for module in model.modules()):
        raise NotResizable("FullyShardedDataParallel cannot be resized, though FSDP2's fully_shard can")
    gpus = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
    if isinstance(model, nn.DataParallel) or len(gpus) > 1:
        raise NotResizable("The loop gives each worker one device, and this model spans several")
    return model


def is_sharded(model: nn.Module) -> bool:
    return bool(fsdp_modules(model)) or any(map(is_distributed, model.parameters()))


def replica_for(model: nn.Module, device: torch.device, stages: int | None = None) -> Replica:
    """Moves the model to the device. `stages` is the number of workers along its pipeline, if it has one."""
    settings, sharded = read_worker_settings(), is_sharded(model) or stages is not None
    if settings and sharded and not settings.sharded:
        raise NotResizable(NEEDS_SHARDED_BLOCKS)
    if settings and settings.sharded and settings.size > 1 and not sharded:
        raise ValueError(
            "The job has `workers.sharded`, and its model is not sharded. Before training, call fully_shard "
            "or parallelize_module on it, or give the Loop a pipeline"
        )
    if elsewhere := [one for one in model.parameters() if is_distributed(one) and one.device != device]:
        raise ValueError(
            f"The model's shards are on {elsewhere[0].device}, and this worker trains on {device}. Make the "
            "mesh for that device, without CPU offloading, and fill a model from the meta device first"
        )
    model.to(device)
    return ShardedReplica(model, device, stages or 1) if sharded else WHOLE


def listed(given: Any) -> list[Any]:
    """An argument that may be one thing, several or none."""
    return list(given) if isinstance(given, list | tuple) else [] if given is None else [given]


def check_optimizers(optimizers: Sequence[Optimizer]) -> None:
    if not optimizers or not all(hasattr(one, "param_groups") for one in optimizers):
        raise TypeError("Give the loop an optimiser, or a list of them")
    if len(set(map(id, optimizers))) < len(optimizers):
        raise ValueError("The same optimiser is in the list twice")
    if any(_is_a(one, "ZeroRedundancyOptimizer") for one in optimizers):
        raise NotResizable("A sharded optimiser cannot be resized, since no worker holds all of it")
    if any(isinstance(one, torch.optim.LBFGS) for one in optimizers):
        raise NotResizable("LBFGS evaluates a batch many times, and the loop does so once")


def check_schedules(schedules: Sequence[Any]) -> None:
    for schedule in schedules:
        if isinstance(schedule, ReduceLROnPlateau) or _is_a(schedule, "PlateauLRScheduler"):
            raise TypeError("Register a plateau scheduler with loop.register(), and step it after each epoch")
        if not (hasattr(schedule, "step") or callable(schedule)):
            raise TypeError(
                f"lr_scheduler must be a scheduler or a function of the step, not {schedule!r:.80}"
            )
    if len(schedules) > 1 and not all(hasattr(schedule, "step") for schedule in schedules):
        raise ValueError("A function of the step sets the rates of all optimisers, so give it alone")


def optimizer_indices(optimizers: Sequence[Optimizer], chosen: Any) -> Sequence[int]:
    """The places of the optimisers that a loss is for, which are all of them unless some are named."""
    if chosen is None:
        return range(len(optimizers))
    places = {id(one): index for index, one in enumerate(optimizers)}
    if not (named := listed(chosen)) or any(id(one) not in places for one in named):
        raise ValueError("loop.step() takes only the optimisers that the Loop was given")
    return [places[id(one)] for one in named]


def loss_weight(weight: Any) -> float | None:
    if weight is None:
        return None
    try:
        value = float(whole(weight).detach() if isinstance(weight, torch.Tensor) else weight)
    except (TypeError, ValueError, RuntimeError):
        value = math.nan
    if not 0 <= value < math.inf:
        raise ValueError(
            f"weight must be one number from 0 up, such as the batch's tokens, not {weight!r:.80}"
        )
    return value


def _is_a(thing: object, *names: str) -> bool:
    """Compares by name, because importing these classes takes a second or more."""
    return any(kind.__name__ in names for kind in type(thing).__mro__)
