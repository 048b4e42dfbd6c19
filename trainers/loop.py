"""The training loop that scripts use."""

import atexit
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, SupportsFloat, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from shoal.protocol import messages as m
from shoal.protocol.progress import Span
from shoal.protocol.worker_settings import read_worker_settings
from shoal.trainers import arguments
from shoal.trainers.coordinator_client import RemoteCoordinator
from shoal.trainers.data.loader import BatchLoader
from shoal.trainers.engine import evaluation
from shoal.trainers.engine.assembly import assemble
from shoal.trainers.engine.loop_events import LoopEvent, MicroBatch
from shoal.trainers.seeds import Purpose, Seeds, preserving_random_state
from shoal.trainers.state.worker_state import Stateful
from shoal.trainers.step.optimizer_state import move_optimizer

Kept = TypeVar("Kept", bound=Stateful | dict[Any, Any])

_LONGEST_METRIC_NAME = 200


def job_params() -> dict[str, Any]:
    """The job's `params`, for use before there is a `Loop`. Outside Shoal there are none."""
    settings = read_worker_settings()
    return dict(settings.params) if settings else {}


class Loop:
    """Trains a model on however many workers its job has at the moment, or in this process alone.

        loop = Loop(model, optimizer, dataset, batch_size=256, epochs=10)
        for epoch in loop.epochs():
            for inputs, labels in loop.batches():
                loop.step(cross_entropy(model(inputs), labels))
            loop.report(accuracy=evaluate(model))

    Args:
        dataset: Has a length and samples by index, and is the same on every worker.
        batch_size: The global batch, whatever the number of workers.
        epochs, steps, samples: The budget, of which one is given. A step is `batch_size` samples.
        lr_scheduler: Stepped once for every `batch_size` samples.
        micro_batch: The most samples in one forward pass. Gradients are accumulated over the rest.
        collate_fn: Makes a batch from a list of samples.
        loader_workers: How many processes load this worker's batches ahead of their turn.
        max_grad_norm: Clips the gradient's norm before each optimiser step.
        bf16: Whether forward passes run under bfloat16 autocast. By default, on GPUs that have it.
        seed: Decides each epoch's order of samples and, with torch's own seed, all that is drawn in the loop.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        dataset: Any,
        *,
        batch_size: int,
        epochs: int | None = None,
        steps: int | None = None,
        samples: int | None = None,
        lr_scheduler: LRScheduler | None = None,
        micro_batch: int | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        loader_workers: int = 0,
        max_grad_norm: float | None = None,
        bf16: bool | None = None,
        seed: int = 0,
    ) -> None:
        model = arguments.plain_model(model)
        arguments.check_optimizer(optimizer, lr_scheduler)
        budget = arguments.budget(model, dataset, batch_size, epochs=epochs, steps=steps, samples=samples)
        arguments.check_count("micro_batch", batch_size if micro_batch is None else micro_batch)
        arguments.check_count("loader_workers", loader_workers, least=0)
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be above 0, or None for no clipping, not {max_grad_norm!r}")
        settings = read_worker_settings()
        self.params = job_params()
        self.device = _device()
        model.to(self.device)
        move_optimizer(optimizer, self.device)
        optimizer.zero_grad()
        self._model, self._largest_pass = model, micro_batch or batch_size
        self._output_dir = settings.output_dir if settings else Path("output")
        self._bf16 = _has_bf16(self.device) if bf16 is None else bf16
        self._seeds = Seeds(seed, self.device, model)
        # Loaders are forked before there is a thread, a connection or an open file for them to inherit.
        self._feed = BatchLoader(dataset, collate_fn, self._seeds, self.device, loader_workers)
        self._worker = worker = assemble(
            model,
            optimizer,
            lr_scheduler,
            dataset,
            budget=budget,
            micro_batch=micro_batch,
            max_grad_norm=max_grad_norm,
            seeds=self._seeds,
            device=self.device,
            settings=settings,
        )
        self._coordinator, self._trainer, self._cursor = worker.coordinator, worker.trainer, worker.cursor
        self._work: Generator[MicroBatch | LoopEvent, None, None] | None = None
        self._upcoming: MicroBatch | LoopEvent | None = None
        self._batch: MicroBatch | None = None
        self._in_epoch = self._stopping = False

    @property
    def is_leader(self) -> bool:
        """True on one worker at a time. Another takes over if that one leaves."""
        self._worker.role.await_files()
        return self._worker.role.leads

    @property
    def output_dir(self) -> Path:
        """Files written here are kept with the job. Outside Shoal it is `./output`."""
        self._worker.role.await_files()
        self._output_dir.mkdir(parents=True, exist_ok=True)
        return self._output_dir

    def register(self, name: str, target: Kept) -> Kept:
        """Has a dict, or an object with `state_dict` and `load_state_dict`, travel with the model."""
        if self._work:
            raise RuntimeError("Register state before loop.epochs(), where a newcomer receives the job's")
        self._worker.state.register(name, target)
        return target

    def epochs(self) -> Iterator[int]:
        """Yields the number of each epoch, from the one that the job is in."""
        if self._work:
            raise RuntimeError("loop.epochs() can be gone through only once")
        self._work = self._worker.run()
        if watchdog := self._worker.watchdog:
            watchdog.catch_sigterm()
            atexit.register(self._leave_early)
        while (item := self._next()) is not None:
            if item is LoopEvent.EPOCH_START and not self._stopping:
                self._in_epoch, self._trainer.skipping = True, False
                self._seeds.use(Purpose.BEFORE_EPOCH, self._cursor.epoch)
                yield self._cursor.epoch
                self._skip_rest_of_epoch()
        self._seeds.use(Purpose.AFTER_LOOP, 0)
        if watchdog:
            watchdog.loop_over = True

    def batches(self) -> Iterator[Any]:
        """Yields this worker's batches, until the epoch is committed and all hold the same weights."""
        if not self._in_epoch:
            raise RuntimeError("Go through loop.batches() once in each turn of `for epoch in loop.epochs()`")
        if self._worker.watchdog:
            self._worker.watchdog.catch_sigterm()  # The script may have set a handler since the loop began.
        while (item := self._next()) is not None and item is not LoopEvent.EPOCH_END:
            if isinstance(item, MicroBatch) and not self._stopping:
                with self._worker.stopwatch.during("input"):
                    guesses = self._trainer.batcher.from_on(item.positions, item.order)
                    inputs = self._feed.fetch(item.order.epoch, item.positions, guesses)
                self._seed_for(Purpose.PASS, item)
                self._batch, item.taken = item, True
                try:
                    with self._autocast(enabled=True):
                        yield inputs
                except GeneratorExit:
                    if self._batch is item:  # The script left without training on it.
                        self._upcoming, item.taken = item, False
                    raise
                finally:
                    self._batch = None
        self._in_epoch = False
        self._seeds.use(Purpose.AFTER_EPOCH, self._cursor.epoch)

    def step(self, loss: Tensor) -> None:
        """Takes the batch's mean loss. Does the backward pass, and whatever steps and averages are due."""
        batch, self._batch = self._batch, None
        if batch is None:
            raise RuntimeError("Call loop.step() once for each batch from loop.batches()")
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise TypeError("loop.step() takes the batch's mean loss, as a tensor with one element")
        with self._autocast(enabled=False):
            self._trainer.backward(batch, loss)
            batch.loss = loss.detach()
            self._upcoming = self._next()
        self._seed_for(Purpose.AFTER_STEP, batch)

    def evaluate(
        self,
        dataset: Any,
        score: Callable[[Any], Mapping[str, SupportsFloat]],
        *,
        batch_size: int | None = None,
    ) -> dict[str, float]:
        """The means over a data set of what `score` returns for each batch: its own means, by name.

        After an epoch's batches, the workers that call this share the samples. Elsewhere each does them all.
        """
        arguments.check_dataset(dataset)
        at_once = self._largest_pass if batch_size is None else batch_size
        arguments.check_count("batch_size", at_once)

        def sums(spans: list[Span]) -> dict[str, float]:
            with self._autocast(enabled=True), preserving_random_state(self.device):
                return evaluation.sums(self._model, score, self._feed.in_order(dataset, spans, at_once))

        # Workers share an evaluation only if they have come to it by the same lines of the script.
        lines = [line for _, line in islice(traceback.walk_stack(inspect.currentframe()), 3)]
        request = m.Evaluate(str(lines), len(dataset))
        if (
            isinstance(self._coordinator, RemoteCoordinator)
            and self._worker.closing_epoch
            and not self._in_epoch
        ):
            return evaluation.share(self._coordinator, request, sums)
        return {name: total / request.size for name, total in sums([(0, request.size)]).items()}

    def report(self, **metrics: SupportsFloat) -> None:
        """Records numbers at the job's present position. What several workers report there is averaged."""
        values = {}
        for name, value in metrics.items():
            if not name.isprintable() or not 0 < len(name) <= _LONGEST_METRIC_NAME:
                raise ValueError(
                    f"A metric's name has 1 to {_LONGEST_METRIC_NAME} printable characters: {name!r}"
                )
            try:
                values[name] = float(value.detach() if isinstance(value, Tensor) else value)
            except (TypeError, ValueError, RuntimeError):
                raise TypeError(f"The metric {name!r} must be one number, not {value!r:.80}") from None
        report, worker = m.Report(self._cursor.position, values), self._worker
        # After an epoch the coordinator judges first, and saves the whole state if it is the best.
        within_epoch = self._cursor.in_epoch and not (worker.closing_epoch or self._ended)
        if within_epoch and worker.checkpointer and worker.role.leads:
            report = replace(report, weights_held=worker.checkpointer.hold_if_best(report))
        self._coordinator.send(report)

    def stop(self) -> None:
        """Ends training on every worker, as soon as what has been trained on is committed."""
        self._stop(exiting=False)

    def _stop(self, *, exiting: bool) -> None:
        self._stopping = self._trainer.skipping = True
        self._coordinator.send(m.Stop(exiting, self._worker.role.leads))

    @property
    def _ended(self) -> bool:
        return self._work is not None and inspect.getgeneratorstate(self._work) == inspect.GEN_CLOSED

    def _seed_for(self, purpose: Purpose, batch: MicroBatch) -> None:
        self._seeds.use(purpose, batch.order.epoch * self._worker.budget.dataset_size + batch.positions[0])

    def _next(self) -> MicroBatch | LoopEvent | None:
        assert self._work is not None
        item, self._upcoming = self._upcoming, None
        return next(self._work, None) if item is None else item

    def _skip_rest_of_epoch(self) -> None:
        if self._in_epoch and self._upcoming is not LoopEvent.EPOCH_END:
            self._trainer.skipping = True
            if not self._stopping:
                self._coordinator.send(m.SkipEpoch())
        while self._in_epoch:
            self._in_epoch = self._next() not in (None, LoopEvent.EPOCH_END)

    def _leave_early(self) -> None:
        """Breaking out of the epochs stops the job. Only at exit can that be told from an exception."""
        if hasattr(sys, "last_value") or self._ended:
            return
        self._stop(exiting=True)
        with suppress(SystemExit):
            while self._next() is not None:
                pass

    def _autocast(self, *, enabled: bool) -> AbstractContextManager[object]:
        if not self._bf16:
            return nullcontext()
        # Cached casts would outlive the optimiser step, which happens inside this context.
        return torch.autocast(self.device.type, torch.bfloat16, enabled=enabled, cache_enabled=False)


def _device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
    return device


def _has_bf16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
