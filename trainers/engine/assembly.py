"""Puts a worker together from what a script gives its `Loop`."""

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from shoal.protocol.messages import Budget
from shoal.protocol.worker_settings import WorkerSettings
from shoal.trainers.coordinator_client import Connection, Remote
from shoal.trainers.data.fingerprint import Fingerprint
from shoal.trainers.engine.cursor import Place
from shoal.trainers.engine.leader_role import Leadership
from shoal.trainers.engine.round_trainer import Trainer
from shoal.trainers.engine.standalone import Alone
from shoal.trainers.engine.watchdog import Watchdog
from shoal.trainers.engine.worker import Worker
from shoal.trainers.seeds import Seeds
from shoal.trainers.state.checkpointing import Checkpointer
from shoal.trainers.state.worker_state import State, Stateful
from shoal.trainers.step.hand_set_rates import HandSetRates
from shoal.trainers.step.micro_batches import Passes
from shoal.trainers.step.nonfinite import Skips
from shoal.trainers.step.stepper import Stepper
from shoal.trainers.stopwatch import Stopwatch
from shoal.trainers.sync.averaging import Averager
from shoal.trainers.sync.block_group import BlockGroup
from shoal.trainers.sync.exchange import Exchanger
from shoal.trainers.sync.outer_optimizer import Outer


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
    identity: dict[str, Stateful] = {"data": Fingerprint(dataset)} if settings else {}
    connection: Connection = Remote(settings, budget) if settings else Alone(budget)
    block, place, watch, hand_set = BlockGroup(device, settings), Place(), Stopwatch(), HandSetRates()
    skips = Skips(model, connection.send)
    stepper = Stepper(model, optimizer, schedule, budget.batch_size, max_grad_norm, skips)
    averager = Averager(model, stepper.trained, block, Outer(connection.welcome.sync.outer))
    exchanger = Exchanger(connection, block, averager, stepper, seeds, watch)
    passes = Passes(budget, micro_batch)
    state = State(
        model, stepper, device, averager=averager, seeds=seeds, place=place, rates=hand_set, **identity
    )
    return Worker(
        connection=connection,
        block=block,
        trainer=Trainer(connection, state, stepper, exchanger, passes, skips, hand_set, seeds, place, watch),
        state=state,
        leadership=Leadership(connection, block, settings),
        checkpointer=Checkpointer(state, settings, connection) if settings else None,
        watchdog=Watchdog(connection, settings.hang_after_s, lambda: place.position) if settings else None,
        budget=budget,
        place=place,
        watch=watch,
    )
