"""One call of `Trainer.train`, with a session in the place of the stock loop."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau
from transformers import Trainer
from transformers.optimization import GreedyLR

from shoal.protocol.worker_settings import read_worker_settings
from shoal.trainers import arguments
from shoal.trainers.engine.session import Session
from shoal.trainers.huggingface import internals
from shoal.trainers.huggingface.checkpoints import Checkpoints
from shoal.trainers.huggingface.internals import StockLoop
from shoal.trainers.huggingface.leader_callbacks import LeaderCallbacks
from shoal.trainers.huggingface.loss_scaler import SessionScaler
from shoal.trainers.huggingface.losses import loss_of
from shoal.trainers.huggingface.refusals import as_the_trainers, not_resizable
from shoal.trainers.huggingface.samples import Samples
from shoal.trainers.huggingface.sharding import Sharding
from shoal.trainers.huggingface.shared_state import SharedState
from shoal.trainers.sharding.gradients import silenced
from shoal.trainers.sharding.replica import WHOLE

_NEED_AVERAGED_WEIGHTS = ("should_evaluate", "should_save")
_TOGETHER = (*_NEED_AVERAGED_WEIGHTS, "should_log", "should_epoch_stop", "should_training_stop")


@dataclass
class _Step:
    """This worker's part in the present step."""

    loss_factor: float
    size: int = 0
    """The samples of all workers."""
    samples: int = 0
    loss_sum: Tensor | float = 0.0
    weight: float = 0
    flos: float = 0
    tokens: int = 0
    grad_norm: Any = None


class Run:
    """A worker without samples takes each step too, so all that the stock loop does for one is in hooks."""

    _loop: StockLoop
    _callbacks: LeaderCallbacks

    def __init__(self, trainer: Trainer, loader: Any, sharding: Sharding) -> None:
        self._trainer, args = trainer, trainer.args
        self._replica = replica = sharding.replica
        self.in_job, self.over = read_worker_settings() is not None, False
        self._samples = samples = Samples(trainer, loader)
        self._loss = loss_of(trainer, samples)
        replica.reshard()
        if self._loss.needs_whole_batches and samples.vary:
            raise not_resizable("This loss needs each batch whole, and workers would cut a batch sampler's")
        accelerated: Any = trainer.optimizer
        with as_the_trainers():
            arguments.check_optimizers([accelerated.optimizer])
        budget = replace(
            samples.budget(accelerated.optimizer, replica),
            grain=(samples.loader.micro_batch or 1) if self._loss.needs_whole_batches else 1,
            average_every=_periods(trainer),
            keeps_up_when_idle=True,
        )
        self.session = session = Session(
            internals.model_of(trainer),
            [accelerated.optimizer],
            samples.loader.source,
            budget,
            update=self._update,
            max_grad_norm=args.max_grad_norm if args.max_grad_norm > 0 else None,
            device=sharding.device,
            scale_losses=trainer.accelerator.scaler is not None,
            micro_batch=samples.loader.micro_batch,
            collate=samples.loader.collate,
            loader_workers=samples.loader.loader_workers,
            seed=args.seed,
            replica=replica,
        )
        samples.loading_seed = session.loading_seed
        if trainer.accelerator.scaler is not None:
            trainer.accelerator.scaler = SessionScaler(session, trainer.accelerator.scaler)
            accelerated.scaler = None
        self._shared, self.checkpoints = SharedState(trainer), Checkpoints(trainer, session, sharding)
        if (resumed := trainer.state.global_step) and not budget.order:
            session.start_at(start := samples.start_at(resumed, budget))
            self._shared.steps_before_epoch = start.epoch_start[1]
        session.register_leaders("Trainer's schedule", trainer.lr_scheduler)  # type: ignore[arg-type]
        session.register_leaders("Trainer's state", self._shared)
        session.register_leaders("Trainer's best weights", self.checkpoints)
        session.after_step(self._end_step)
        self._epochs: Iterator[int] = session.epochs()
        self._epoch = 0
        self._step: _Step | None = None
        self._latest_loss: Tensor | float = math.nan

    def join(self) -> None:
        """Waits for the job's state."""
        trainer, resumed = self._trainer, self._trainer.state.global_step
        self._epochs = chain(list(islice(self._epochs, 1)), self._epochs)
        if trainer.state.global_step != self.session.global_step:
            raise not_resizable(
                "resume_from_checkpoint cannot find its place in a stream, or among a batch sampler's batches"
            )
        if self._loss.warning:
            self.session.warn(self._loss.warning)
        self._callbacks = LeaderCallbacks(trainer)
        if trainer.state.global_step != resumed:
            trainer.args.eval_on_start = False
        if self.in_job and trainer.state.global_step and self.session.is_leader:
            self.checkpoints.date_by_step()

    def train(self, loop: StockLoop) -> None:
        self._loop = loop
        for number, epoch in enumerate(self._epochs):
            self._epoch = epoch
            self._note_leader()
            if number:  # The stock loop has begun the first.
                self._tell_callbacks("on_epoch_begin")
            self._note_reopened_epoch()
            self._samples.set_epoch(self._epoch)
            self._train_epoch()
            self._note_leader()
            self._shared.steps_before_epoch = self._trainer.state.global_step
            self._tell_callbacks("on_epoch_end")
            self._log_save_evaluate(None, None, weights_agree=True)
        self._note_leader()
        self.over = True
        if not self.session.is_leader:
            self._trainer.args.save_total_limit = None  # Or the stock loop would now delete checkpoints.
        else:
            self.checkpoints.forget_lost_best()

    def _note_reopened_epoch(self) -> None:
        """A job may continue one that ended within this epoch, whose steps then still count as its own."""
        state, args = self._trainer.state, self._trainer.args
        if self._shared.steps_before_epoch == state.global_step and (state.epoch or 0) > self._epoch:
            batches = ((state.epoch or 0) - self._epoch) * self._loop.batches_in_epoch
            self._shared.steps_before_epoch -= round(batches / args.gradient_accumulation_steps)

    def _train_epoch(self) -> None:
        with closing(self.session.batches()) as batches:
            for inputs in batches:
                # A stream's short batches can take a job to `max_steps` before its samples are used up.
                if not self._replica.all_say(not self._trainer.control.should_training_stop):
                    self.session.stop()
                    break
                self._train_on(inputs)
        self.session.skip_rest_of_epoch()

    def _train_on(self, inputs: Any) -> None:
        trainer, positions, step = self._trainer, self.session.positions, self._begin_step()
        if step.size:
            self._tell_callbacks("on_substep_end")
        else:
            step.size = self._loss.begin_step(inputs, positions, self._replica)
        terms = self._loss.terms(inputs, positions)
        step.samples += len(positions)

        def backward() -> Tensor:
            model = self._loop.model
            trainer.current_gradient_accumulation_steps = terms.accumulation  # type: ignore[assignment]
            # On a GPU accelerate wraps the model in a DistributedDataParallel, which has no peers.
            with trainer.accelerator.no_sync(model), nullcontext() if positions else _adding_no_gradient():
                loss = trainer.training_step(model, inputs, terms.num_items_in_batch)
            if positions:
                step.loss_sum += loss.detach().float().mean() * terms.divisor
                step.weight += terms.weight
                step.flos += float(trainer.floating_point_ops(inputs))
                step.tokens += internals.tokens_in(trainer, inputs)
            return loss

        self.session.add_gradients(backward, terms.divisor, weight=terms.weight)

    def _begin_step(self) -> _Step:
        if self._step is None:
            self._step = _Step(self.session.loss_factor)
            self._note_leader()
            self._tell_callbacks("on_step_begin")
        return self._step

    def _update(self, _optimizers: list[Optimizer], parameters: list[Tensor]) -> None:
        trainer, step = self._trainer, self._begin_step()
        accelerated: Any = trainer.optimizer
        accelerated.train()  # Evaluating puts a schedule-free optimiser in another mode.
        if self._replica is WHOLE:
            step.grad_norm = internals.clip_gradients(trainer, self._loop.model)
        else:
            limit = trainer.args.max_grad_norm
            step.grad_norm = self._replica.clip_gradients(parameters, limit if limit > 0 else math.inf)
        self._tell_callbacks("on_pre_optimizer_step")
        self._replica.reshard()
        accelerated.step()
        self._tell_callbacks("on_optimizer_step")
        self._loop.model.zero_grad()

    def _end_step(self) -> None:
        trainer, session, step = self._trainer, self.session, self._begin_step()
        self._step = None
        self._note_leader()
        self._count(step)
        rate, schedule = internals.learning_rate(trainer), trainer.lr_scheduler
        # Workers that overflow on their own must not fall behind the others' schedule.
        overflowed = session.in_lockstep and session.loss_factor < step.loss_factor
        if schedule and not (overflowed or isinstance(schedule, ReduceLROnPlateau | GreedyLR)):
            schedule.step()
        state, in_epoch = trainer.state, self._loop.batches_in_epoch
        state.global_step = session.global_step
        steps = state.global_step - self._shared.steps_before_epoch
        state.epoch = self._epoch + min(steps * trainer.args.gradient_accumulation_steps, in_epoch) / in_epoch
        self._tell_callbacks("on_step_end")
        self._log_save_evaluate(step.grad_norm, rate, weights_agree=session.weights_agree)
        if trainer.control.should_epoch_stop:
            session.skip_epoch()

    def _count(self, step: _Step) -> None:
        """What only this replica knows of the step stands for the other replicas' parts too."""
        trainer, replica = self._trainer, self._replica
        counts = replica.gather((step.samples, step.weight, step.flos, step.tokens))
        samples, weight, flos, tokens = map(sum, zip(*counts, strict=True))
        whole = 1 if self.session.is_alone or not samples else step.size / samples
        trainer.current_flos += flos * whole  # type: ignore[assignment]
        trainer.state.num_input_tokens_seen += round(tokens * whole)
        zero = torch.zeros((), device=trainer.args.device)
        loss: Tensor | float | None = self.session.step_loss
        if loss is None:
            loss = replica.total_loss(zero + step.loss_sum) / weight if weight else math.nan
        # A late or slow block has no samples in some steps, which must not count as a loss of 0.
        if samples or self.session.step_loss is not None:
            self._latest_loss = loss
        internals.add_step_loss(trainer, zero + self._latest_loss)

    def _log_save_evaluate(self, grad_norm: Any, rate: float | None, *, weights_agree: bool) -> None:
        trainer, shared = self._trainer, self._shared
        self._agree_on_control()
        due = [
            flag
            for flag in _NEED_AVERAGED_WEIGHTS
            if getattr(trainer.control, flag) or flag in shared.put_off
        ]
        shared.put_off = [] if weights_agree else due
        for flag in due:
            setattr(trainer.control, flag, weights_agree)
        with self.session.timing("evaluation"):
            self._loop.log_save_evaluate(grad_norm=grad_norm, epoch=self._epoch, learning_rate=rate)
        self._replica.reshard()
        if trainer.control.should_training_stop and trainer.state.global_step < trainer.state.max_steps:
            self.session.stop()

    def _agree_on_control(self) -> None:
        """What a callback asks for on one of a replica's workers, as on the leader or by a clock, all do."""
        control = self._trainer.control
        for flag in set().union(*self._replica.gather({one for one in _TOGETHER if getattr(control, one)})):
            setattr(control, flag, True)

    def _note_leader(self) -> None:
        if self.session.is_leader and not self._trainer.state.is_world_process_zero:
            self.checkpoints.date_by_step()
            self._callbacks.take_over()

    def _tell_callbacks(self, event: str) -> None:
        trainer = self._trainer
        trainer.control = getattr(trainer.callback_handler, event)(
            trainer.args, trainer.state, trainer.control
        )


@contextmanager
def _adding_no_gradient() -> Iterator[None]:
    """A script's `training_step` may start its backward passes in any way, and all ways lead to this one."""
    stock = torch.autograd.backward

    def backward(tensors: Any, *arguments: Any, **options: Any) -> None:
        with ExitStack() as silence:
            for loss in [tensors] if isinstance(tensors, Tensor) else tensors:
                silence.enter_context(silenced(loss))
            stock(tensors, *arguments, **options)

    torch.autograd.backward = backward
    try:
        yield
    finally:
        torch.autograd.backward = stock


def _periods(trainer: Trainer) -> tuple[int, ...]:
    """The numbers of steps after which the Trainer evaluates or saves."""
    args, state = trainer.args, trainer.state
    periods = [(args.eval_strategy, state.eval_steps), (args.save_strategy, state.save_steps)]
    return tuple(int(period) for strategy, period in periods if strategy == "steps" and period)
