"""Puts a worker together from its parts, and connects it to its coordinator."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shoal.protocol import messages as m
from shoal.protocol.progress import BatchOrder, Budget, SiteOrder
from shoal.protocol.worker_settings import WorkerSettings
from shoal.trainers.coordinator_client import CoordinatorClient, RemoteCoordinator
from shoal.trainers.data.source import SampleSource
from shoal.trainers.engine.accumulation import Accumulator
from shoal.trainers.engine.follower import Follower
from shoal.trainers.engine.leader_role import LeaderRole
from shoal.trainers.engine.round_trainer import RoundTrainer
from shoal.trainers.engine.script import LoopCursor
from shoal.trainers.engine.standalone import StandaloneCoordinator
from shoal.trainers.engine.step_clock import StepClock
from shoal.trainers.engine.warm_up import WarmUp
from shoal.trainers.engine.watchdog import Watchdog
from shoal.trainers.engine.worker import Worker
from shoal.trainers.frameworks import why_not_on_gpu
from shoal.trainers.seeds import Seeds
from shoal.trainers.sharding.replica import Replica
from shoal.trainers.state.checkpointing import Checkpointer
from shoal.trainers.state.worker_state import Stateful, WorkerState
from shoal.trainers.step.at_site import FreshOptimizers, schedule_warnings
from shoal.trainers.step.hand_set_rates import HandSetRates
from shoal.trainers.step.loss_scale import LossScale
from shoal.trainers.step.micro_batches import MicroBatcher
from shoal.trainers.step.nonfinite import NonFiniteGuard
from shoal.trainers.step.optimizers import Optimizers
from shoal.trainers.step.plain_update import clip_and_step
from shoal.trainers.step.schedules import Schedules
from shoal.trainers.step.stepper import Stepper, Update
from shoal.trainers.step.tally import BatchWeightEstimate
from shoal.trainers.stopwatch import Stopwatch
from shoal.trainers.sync.adam import AdamCorrection
from shoal.trainers.sync.averaging import Averager
from shoal.trainers.sync.block_group import BlockGroup
from shoal.trainers.sync.exchange import Exchanger
from shoal.trainers.sync.outer_optimizer import OuterOptimizer


@dataclass(frozen=True)
class Stepping:
    """How a training loop takes its optimiser steps. `Session` says what each part is."""

    optimizers: Sequence[Optimizer]
    schedules: Sequence[Any]
    update: Update
    scale_losses: bool
    max_grad_norm: float | None


def assemble(
    model: nn.Module,
    stepping: Stepping,
    replica: Replica,
    source: SampleSource,
    batcher: MicroBatcher,
    budget: Budget,
    seeds: Seeds,
    device: torch.device,
    settings: WorkerSettings | None,
) -> Worker:
    federated = isinstance(budget.order, SiteOrder)
    data = {"data": source.fingerprint()} if settings and not federated else {}
    for part in (seeds, *data.values()) if replica.workers > 1 else ():
        part.load_state_dict(replica.gather(part.state_dict())[0])
    coordinator = RemoteCoordinator(settings, budget) if settings else StandaloneCoordinator(budget, replica)
    if coordinator.welcome.gpus and device.type != "cuda":
        coordinator.send(m.Warned(why_not_on_gpu()))
    if source.sampler:
        source.sampler.announce = lambda number, checksum: coordinator.send(m.Listed(number, checksum))

    block, stopwatch = BlockGroup(device, settings), Stopwatch(device)
    stepper, sync = _stepper(model, stepping, replica, budget, coordinator), coordinator.welcome.sync
    outer, adam = OuterOptimizer(sync.outer), AdamCorrection(stepper, sync)
    averager = Averager(model, stepper.optimizers, block, outer, adam)
    cursor, rates = LoopCursor(), HandSetRates()
    # Checkpoints hold each part under its name here.
    parts: dict[str, Stateful] = {"averager": averager, "seeds": seeds, "place": cursor, "rates": rates}
    state = WorkerState(model, stepper, device, parts | data)
    trainer = RoundTrainer(
        coordinator,
        stepper,
        Exchanger(coordinator, block, averager, stepper, seeds, stopwatch),
        Accumulator(state, stepper, batcher, rates),
        StepClock(cursor, budget, stepper.schedules, stopwatch),
    )
    if federated:  # There `global_step` rises at each commit, and only then.
        trainer.clock.hooks.append(FreshOptimizers(stepping.optimizers))
        for warning in schedule_warnings(stepping.schedules, budget.epochs):
            coordinator.send(m.Warned(warning))
    role = LeaderRole(coordinator, block, settings)
    follower = Follower(trainer, partial(clip_and_step, replica, stepping.max_grad_norm))
    warm_up = WarmUp(model, stepper, device, keeps_example=not federated)
    worker = Worker(
        coordinator, block, source, trainer, state, role, budget, cursor, stopwatch, follower, warm_up
    )
    if settings:
        worker.checkpointer = Checkpointer(state, settings, coordinator, block)
        worker.watchdog = Watchdog(coordinator, settings.hang_after_s, cursor)
    return worker


def _stepper(
    model: nn.Module, stepping: Stepping, replica: Replica, budget: Budget, coordinator: CoordinatorClient
) -> Stepper:
    optimizers = Optimizers(model, stepping.optimizers)
    stepper = Stepper(
        optimizers,
        Schedules(stepping.schedules, optimizers),
        budget.batch_size,
        stepping.update,
        NonFiniteGuard(model, coordinator.send),
        LossScale() if stepping.scale_losses else None,
        replica,
    )
    if not isinstance(budget.order, BatchOrder):  # There a batch's parts are more alike than batches are.
        stepper.batch_weight = BatchWeightEstimate()
    return stepper
