"""Puts a worker together from what a script gives its `Loop`."""

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from shoal.messages import Budget
from shoal.trainers.alone import Alone
from shoal.trainers.averaging import Averager
from shoal.trainers.checkpointing import Checkpointer
from shoal.trainers.connection import Connection, Remote
from shoal.trainers.exchange import Exchanger
from shoal.trainers.fingerprint import Fingerprint
from shoal.trainers.groups import BlockGroup
from shoal.trainers.leadership import Leadership
from shoal.trainers.nonfinite import Skips
from shoal.trainers.outer import Outer
from shoal.trainers.passes import Passes
from shoal.trainers.place import Place
from shoal.trainers.rates import HandSetRates
from shoal.trainers.seeds import Seeds
from shoal.trainers.state import State, Stateful
from shoal.trainers.stepper import Stepper
from shoal.trainers.stopwatch import Stopwatch
from shoal.trainers.trainer import Trainer
from shoal.trainers.watchdog import Watchdog
from shoal.trainers.worker import Worker
from shoal.worker_settings import WorkerSettings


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
