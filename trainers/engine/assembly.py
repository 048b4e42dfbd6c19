"""Puts a worker together from what a script gives its `Loop`."""

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from shoal.protocol.progress import Budget
from shoal.protocol.worker_settings import WorkerSettings
from shoal.trainers.coordinator_client import CoordinatorClient, RemoteCoordinator
from shoal.trainers.data.fingerprint import DatasetFingerprint
from shoal.trainers.engine.cursor import LoopCursor
from shoal.trainers.engine.leader_role import LeaderRole
from shoal.trainers.engine.round_trainer import RoundTrainer
from shoal.trainers.engine.standalone import StandaloneCoordinator
from shoal.trainers.engine.watchdog import Watchdog
from shoal.trainers.engine.worker import Worker
from shoal.trainers.seeds import Seeds
from shoal.trainers.state.checkpointing import Checkpointer
from shoal.trainers.state.worker_state import Stateful, WorkerState
from shoal.trainers.step.hand_set_rates import HandSetRates
from shoal.trainers.step.micro_batches import MicroBatcher
from shoal.trainers.step.nonfinite import NonFiniteGuard
from shoal.trainers.step.stepper import Stepper
from shoal.trainers.stopwatch import Stopwatch
from shoal.trainers.sync.averaging import Averager
from shoal.trainers.sync.block_group import BlockGroup
from shoal.trainers.sync.exchange import Exchanger
from shoal.trainers.sync.outer_optimizer import OuterOptimizer


def assemble(
    model: nn.Module,
    optimizer: Optimizer,
    schedule: LRScheduler | None,
    dataset: object,
    *,
    budget: Budget,
    micro_batch: int | None,
    max_grad_norm: float | None,
    seeds: Seeds,
    device: torch.device,
    settings: WorkerSettings | None,
) -> Worker:
    """Without `settings` the worker is on its own, and needs nothing that is for joining or resuming."""
    identity: dict[str, Stateful] = {"data": DatasetFingerprint(dataset)} if settings else {}
    coordinator: CoordinatorClient = (
        RemoteCoordinator(settings, budget) if settings else StandaloneCoordinator(budget)
    )
    block, cursor, stopwatch, hand_set_rates = (
        BlockGroup(device, settings),
        LoopCursor(),
        Stopwatch(),
        HandSetRates(),
    )
    guard = NonFiniteGuard(model, coordinator.send)
    stepper = Stepper(model, optimizer, schedule, budget.batch_size, max_grad_norm, guard)
    averager = Averager(model, stepper.trained, block, OuterOptimizer(coordinator.welcome.sync.outer))
    exchanger = Exchanger(coordinator, block, averager, stepper, seeds, stopwatch)
    batcher = MicroBatcher(budget, micro_batch)
    state = WorkerState(
        model, stepper, device, averager=averager, seeds=seeds, place=cursor, rates=hand_set_rates, **identity
    )
    return Worker(
        coordinator=coordinator,
        block=block,
        trainer=RoundTrainer(
            coordinator, state, stepper, exchanger, batcher, guard, hand_set_rates, seeds, cursor, stopwatch
        ),
        state=state,
        role=LeaderRole(coordinator, block, settings),
        checkpointer=Checkpointer(state, settings, coordinator) if settings else None,
        watchdog=Watchdog(coordinator, settings.hang_after_s, lambda: cursor.position) if settings else None,
        budget=budget,
        cursor=cursor,
        stopwatch=stopwatch,
    )
