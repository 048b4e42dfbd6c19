"""The one object that every training loop drives: it deals samples, takes gradients and holds the state."""

import atexit
import inspect
import sys
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shoal import reporting
from shoal.protocol import messages as m
from shoal.protocol.progress import Budget, Progress
from shoal.protocol.worker_settings import read_worker_settings, refuse_to_train_beside_a_worker
from shoal.trainers.data.loader import BatchLoader
from shoal.trainers.data.sites import check_site_budget
from shoal.trainers.data.source import SampleSource
from shoal.trainers.engine.assembly import Stepping, assemble
from shoal.trainers.engine.evaluation.evaluator import Evaluator
from shoal.trainers.engine.evaluation.scores import Scorer
from shoal.trainers.engine.evaluation.sharing import gather
from shoal.trainers.engine.script import LoopEvent, MicroBatch
from shoal.trainers.engine.shutdown import wait_for_gloo_threads
from shoal.trainers.engine.standalone import StandaloneCoordinator
from shoal.trainers.seeds import Purpose, Seeds
from shoal.trainers.sharding.replica import WHOLE, Replica
from shoal.trainers.state.worker_state import Stateful
from shoal.trainers.step.micro_batches import MicroBatcher
from shoal.trainers.step.stepper import Update
from shoal.trainers.step.tally import SAME_ORDER

_ONE_STEP = "Call loop.step() once for each batch from loop.batches()"
_ONCE_EACH = (
    ", at most for each optimiser. Add up an optimiser's losses, or for several critic steps, "
    "step the generator only when loop.global_step % n_critic == 0"
)
_SITES_OWN_WEIGHTS = (
    "After a `break`, the code that follows the batches sees the site's own weights, and not the round's "
    "mean. So what it reports is not of the job's model. Shorten rounds with steps_per_epoch instead."
)
_CALL_STRIDE = 1_000_000_007
"""Keeps the seeds that follow a pass's calls of `step` apart from those of nearby passes."""


@dataclass
class _Pass:
    """One run of the body of the script's batch loop."""

    batch: MicroBatch
    awaited: MicroBatch | None
    """The stage of it that still lacks its loss."""
    calls: int = 0
    optimizers: set[int] = field(default_factory=set)


class Session:
    """A worker as a training loop sees it. The loop owns autocast, backward, clipping and the optimiser.

        session = Session(model, [optimizer], source, budget, update=clip_and_step, device=device)
        for epoch in session.epochs():
            for inputs in session.batches():
                session.step(loss_of(inputs), backward=torch.autograd.backward)

    The session calls `update` when an optimiser step is due. The loop cannot take the step in line, because
    one also falls due on a worker that was dealt no samples, or whose script has left the loop.
    While a newcomer follows the job it steps without `update`, so `max_grad_norm` says how that clips.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        source: SampleSource,
        budget: Budget,
        *,
        update: Update,
        device: torch.device,
        schedules: Sequence[Any] = (),
        scale_losses: bool = False,
        micro_batch: int | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
        loader_workers: int = 0,
        seed: int = 0,
        replica: Replica = WHOLE,
        max_grad_norm: float | None = None,
    ) -> None:
        refuse_to_train_beside_a_worker()
        self._replica = replica
        # Outside Shoal there are no settings, and nothing is needed for joining or resuming.
        self._settings = settings = read_worker_settings()
        if settings and settings.federated:
            check_site_budget(budget)
        self._source, self._device = source, device
        self._seeds = seeds = Seeds(seed, device, model)
        # Loaders are forked before there is a thread, a connection or an open file for them to inherit.
        self._evaluator = Evaluator(model, collate, seeds, device, loader_workers, replica)
        batcher = MicroBatcher(budget, micro_batch, source.loader_batch, replica)
        self._loader = BatchLoader(source, collate, seeds, device, loader_workers, batcher.loaded_part)
        stepping = Stepping(optimizers, schedules, update, scale_losses, max_grad_norm)
        self._worker = worker = assemble(
            model, stepping, replica, source, batcher, budget, seeds, device, settings
        )
        self._coordinator, self._cursor, self._trainer = worker.coordinator, worker.cursor, worker.trainer
        self._accumulator, self._clock = worker.trainer.accumulator, worker.trainer.clock
        if settings:
            reporting.send_to_session(self.report)

        self._events: Generator[MicroBatch | LoopEvent, None, None] | None = None
        self._upcoming: MicroBatch | LoopEvent | None = None
        self._pass: _Pass | None = None
        self._in_epoch = self._stopping = self._left_round = False

    @property
    def is_leader(self) -> bool:
        self._worker.role.await_files()
        return self._worker.role.leads

    @property
    def is_alone(self) -> bool:
        return self._worker.workers == 1

    @property
    def global_step(self) -> int:
        self._clock.was_read = True
        return self._cursor.global_step

    @property
    def positions(self) -> list[int]:
        """Those of this worker's samples in the present batch, counted from the job's start.

        In a sharded block there may be none. The batch is then another worker's, and must add no gradient.
        """
        if self._pass is None:
            raise RuntimeError(_ONE_STEP)
        offset = self._worker.budget.offset(self._pass.batch.order.epoch)
        return [offset + position for position in self._pass.batch.own]

    @property
    def is_last_pass(self) -> bool:
        """Whether the present batch ends this worker's part of the step, unless another block is lost."""
        assert self._pass is not None
        return self._pass.batch.last

    @property
    def in_lockstep(self) -> bool:
        """In a hook: whether all workers took the step as one, and not each on its own gradients."""
        return self._trainer.in_lockstep

    @property
    def weights_agree(self) -> bool:
        """In a hook: whether all workers hold the same weights. They do at the budget's `average_every`."""
        return self._trainer.weights_agree

    @property
    def step_loss(self) -> float | None:
        """In a hook after an exact step: the mean loss of the whole batch."""
        return self._trainer.step_loss

    @property
    def loss_factor(self) -> float:
        """The loss scale, which is 1 without `scale_losses`."""
        return self._trainer.stepper.loss_factor

    @property
    def output_dir(self) -> Path:
        self._worker.role.await_files()
        folder = self._settings.output_dir if self._settings else Path("output")
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def loading_seed(self, position: int) -> int:
        """What any worker seeds with before it loads the batch that starts there."""
        return self._seeds.of(Purpose.LOADING, position)

    def secure_files(self) -> None:
        """Has the leader store what it has just written, before any other worker could take its place."""
        self._worker.role.has_unstored_files = True
        if self._worker.workers > 1:
            self._worker.role.store_files()

    def register(self, name: str, target: Stateful | dict[Any, Any], *, as_model: bool = False) -> None:
        if self._events:
            raise RuntimeError("Register state before loop.epochs(), where a newcomer receives the job's")
        self._worker.state.register(name, target, as_model=as_model)

    def register_leaders(self, name: str, target: Stateful) -> None:
        """Registers state in which workers may rightly differ. They take the leader's, without an event."""
        self.register(name, target)
        self._worker.state.let_differ(name)

    def start_at(self, progress: Progress) -> None:
        """Has a job that has no checkpoint begin here, with the state that the script has loaded itself."""
        self._worker.start = progress
        if isinstance(self._coordinator, StandaloneCoordinator):
            self._coordinator.start_at(progress)
            self._cursor.position, self._cursor.global_step = progress.samples, progress.steps or 0

    def after_step(self, hook: Callable[[], object]) -> None:
        if self._events:
            raise RuntimeError(
                "Use loop.after_step before loop.epochs(), so that every worker has the same hooks"
            )
        self._clock.hooks.append(hook)

    def epochs(self) -> Iterator[int]:
        """Joins the job, and yields the number of each epoch, from the one that the job is in."""
        if self._events:
            raise RuntimeError("loop.epochs() can be gone through only once")
        self._events = self._worker.run()
        atexit.unregister(wait_for_gloo_threads)  # Once is enough, however many loops a process runs.
        atexit.register(wait_for_gloo_threads)
        if watchdog := self._worker.watchdog:
            watchdog.catch_sigterm()
            atexit.register(self._leave_early)
            self._replica.before_teardown(self._leave_early)
        while (event := self._next_event()) is not None:
            if event is LoopEvent.EPOCH_START and not self._stopping:
                self._in_epoch, self._accumulator.skipping, self._left_round = True, False, False
                self._seeds.use(Purpose.BEFORE_EPOCH, self._cursor.epoch)
                yield self._cursor.epoch
                self.skip_rest_of_epoch()
        self._seeds.use(Purpose.AFTER_LOOP, 0)
        if watchdog:
            watchdog.loop_over = True

    def batches(self) -> Generator[Any, None, None]:
        """Yields this worker's batches, on its device, until the epoch is committed."""
        if not self._in_epoch:
            raise RuntimeError("Go through loop.batches() once in each turn of `for epoch in loop.epochs()`")
        if self._worker.watchdog:
            self._worker.watchdog.catch_sigterm()  # The script may have set a handler since the loop began.
        while (event := self._next_event()) is not None and event is not LoopEvent.EPOCH_END:
            if isinstance(event, MicroBatch) and self._accumulator.agree_on(event, take=not self._stopping):
                with self._worker.stopwatch.during("input"):
                    inputs = self._inputs(event)
                self._seed_for(Purpose.PASS, event)
                self._pass = current = _Pass(event, awaited=event)
                event.taken = True
                try:
                    yield inputs
                except GeneratorExit:
                    if current.awaited:  # The script left without training on it.
                        self._upcoming, current.awaited.taken = current.awaited, False
                    self._left_round = isinstance(self._upcoming, MicroBatch)
                    raise
                finally:
                    self._pass = None
        self._in_epoch = False
        self._seeds.use(Purpose.AFTER_EPOCH, self._cursor.epoch)

    def step(
        self,
        loss: Tensor,
        backward: Callable[[Tensor], object],
        *,
        weight: float | None = None,
        optimizers: Collection[int] = (0,),
    ) -> None:
        """Weights the batch's mean loss, calls `backward` on it, and does all that is due."""
        current = self._pass
        if current is None or not current.optimizers.isdisjoint(optimizers):
            advice = _ONCE_EACH if self._worker.budget.optimizers > 1 else ""
            raise RuntimeError(_ONE_STEP + advice)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise TypeError("loop.step() takes the batch's mean loss, as a tensor with one element")
        if (batch := current.awaited) and batch.stage == current.calls:
            current.awaited, batch.loss, batch.weight = None, loss, weight
            self._trainer.backward(batch, optimizers, backward)
            event = self._next_event()
            if isinstance(event, MicroBatch) and event.continues:
                current.awaited, event.taken = event, True
            else:
                self._upcoming = event
        elif current.batch.step.over and not self._accumulator.skipping:
            raise RuntimeError(SAME_ORDER)
        else:
            self._trainer.stepper.earlier.redo()
        self._seed_for(Purpose.AFTER_STEP, current.batch, current.calls)
        current.calls += 1
        current.optimizers.update(optimizers)

    def add_gradients(
        self, backward: Callable[[], Tensor], divisor: float, *, weight: float | None = None
    ) -> None:
        """Takes the place of `step`, for a framework that runs forward and backward passes as one call.

        `backward` adds the gradient of the samples' summed loss, divided by `divisor` and multiplied by
        `loss_factor`, and returns that loss without the factor. Earlier passes may have added some of it.
        The divisor is the same throughout a step. `weight` is what the sum is over, if not the samples.
        """
        if self._pass is None or self._pass.awaited is None:
            raise RuntimeError(_ONE_STEP)
        batch, self._pass.awaited = self._pass.batch, None
        batch.weight = weight
        self._trainer.add_gradients(batch, backward, divisor)
        self._upcoming = self._next_event()

    def skip_epoch(self) -> None:
        """Ends the epoch on every worker, as soon as what has been trained on is committed."""
        self._accumulator.skipping = True
        self._coordinator.send(m.SkipEpoch())

    def skip_rest_of_epoch(self) -> None:
        """For a loop that has left `batches`. Returns when the code after the batches is due."""
        if self._in_epoch and self._upcoming is not LoopEvent.EPOCH_END:
            self._accumulator.skipping = True
            if not self._stopping:
                self.skip_epoch()
        while self._in_epoch:
            self._in_epoch = self._next_event() not in (None, LoopEvent.EPOCH_END)

    def evaluate(self, key: str, dataset: Any, score: Scorer, batch_size: int) -> dict[str, Any]:
        """After an epoch's batches, workers that give the same `key` share the samples. Sites never do."""
        same_data = self._settings and not self._settings.federated
        shared = same_data and self._worker.closing_epoch and not self._in_epoch
        return self._evaluator.evaluate(
            key, dataset, score, batch_size, self._coordinator if shared else None
        )

    def gather(self, key: str, value: Any) -> list[Any]:
        """After an epoch's batches: the values of all replicas that give the same `key`, in one order."""
        if self._worker.workers == 1 or not self._worker.closing_epoch:
            return [value]
        return gather(self._coordinator, self._replica, key, value, self._device)

    def report(self, values: dict[str, float]) -> None:
        if self._trainer.passing_missed_steps:
            return
        if self._left_round and self._in_epoch and self._settings and self._settings.federated:
            self.warn(_SITES_OWN_WEIGHTS)
        report, worker = m.Report(self._cursor.position, values), self._worker
        # After an epoch the coordinator judges first, and saves the whole state if it is the best.
        within_epoch = self._cursor.in_epoch and not (worker.closing_epoch or self._ended)
        if within_epoch and worker.checkpointer and worker.role.block_leads:
            report = replace(report, weights_held=worker.checkpointer.hold_if_best(report))
        self._coordinator.send(report)
        worker.stints.note_report(report)

    def timing(self, activity: m.Activity) -> AbstractContextManager[None]:
        """Keeps what a hook does besides training out of the job's time for a step."""
        return self._worker.stopwatch.during(activity)

    def warn(self, text: str) -> None:
        """Adds a warning to the job's events, once however many workers give it."""
        self._coordinator.send(m.Warned(text))

    def stop(self, *, exiting: bool = False) -> None:
        self._stopping = self._accumulator.skipping = True
        self._coordinator.send(m.Stop(exiting, self._worker.role.leads))

    @property
    def _ended(self) -> bool:
        return self._events is not None and inspect.getgeneratorstate(self._events) == inspect.GEN_CLOSED

    def _inputs(self, batch: MicroBatch) -> Any:
        """Inputs that are needed again are copied, since the script may change them in place."""
        order, kept = batch.order, batch.step.inputs
        if batch.stage and (key := tuple(batch.positions)) in kept:
            return deepcopy(kept[key])
        later = partial(self._source.batches_after, self._seeds.order)
        guesses = self._accumulator.batcher.predict(batch.positions, order, later)
        inputs = self._loader.fetch(self._worker.budget.offset(order.epoch), batch.positions, guesses)
        if batch.may_return:
            kept[tuple(batch.positions)] = deepcopy(inputs)
        return inputs

    def _seed_for(self, purpose: Purpose, batch: MicroBatch, call: int = 0) -> None:
        position = self._worker.budget.offset(batch.order.epoch) + (batch.own or batch.positions)[0]
        self._seeds.use(purpose, position + call * _CALL_STRIDE)

    def _next_event(self) -> MicroBatch | LoopEvent | None:
        """Carries out orders until the script is needed. None means that training is over."""
        assert self._events is not None
        event, self._upcoming = self._upcoming, None
        self._replica.reshard()
        return next(self._events, None) if event is None else event

    def _leave_early(self) -> None:
        """Breaking out of the epochs stops the job. Only at exit can that be told from an exception."""
        if hasattr(sys, "last_value") or self._ended:
            return
        self.stop(exiting=True)
        with suppress(SystemExit):
            while self._next_event() is not None:
                pass
