"""The training loop that scripts use. It checks their arguments, and drives a `Session`."""

import inspect
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, SupportsFloat, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from shoal.protocol.worker_settings import PARAMS_READ, read_worker_settings
from shoal.reporting import checked_values
from shoal.trainers import arguments, frameworks
from shoal.trainers.data.sites import at_site
from shoal.trainers.data.source import source_for
from shoal.trainers.engine.evaluation.scores import Scorer
from shoal.trainers.engine.session import Session
from shoal.trainers.sharding.pipeline import Pipeline, workers_along
from shoal.trainers.state.worker_state import Stateful
from shoal.trainers.step.optimizer_state import move_optimizer
from shoal.trainers.step.plain_update import clip_and_step

Kept = TypeVar("Kept", bound=Stateful | dict[Any, Any])
Hook = TypeVar("Hook", bound=Callable[[], object])
Schedule = LRScheduler | Callable[[int], float] | Any
"""The last is for timm's schedulers, which share no class with torch's."""


def job_params() -> dict[str, Any]:
    """The job's `params`, for use before there is a `Loop`. Outside Shoal there are none."""
    settings = read_worker_settings()
    if settings and settings.output_scratch:
        (settings.output_scratch / PARAMS_READ).touch()
    return dict(settings.params) if settings else {}


class Loop:
    """Trains a model on however many workers its job has at the moment, or in this process alone.

        loop = Loop(model, optimizer, dataset, batch_size=256, epochs=10)
        for epoch in loop.epochs():
            for inputs, labels in loop.batches():
                loop.step(cross_entropy(model(inputs), labels))
            loop.report(accuracy=evaluate(model))

    Args:
        optimizer: One, or a list. Several networks go in as one `ModuleDict`.
        dataset: Has a length and samples by index, or is a stream. It is the same on every worker, unless
            the job is federated.
        batch_size: The global batch, whatever the number of workers.
        epochs, steps, samples: The budget, of which one is given. A step is `batch_size` samples.
        steps_per_epoch: Makes an epoch this many steps. The order of samples carries on across epochs.
        lr_scheduler: One of torch's or timm's, a list of them, or a function from the step to the rate.
        sampler, batch_sampler, shuffle, drop_last: As for a `DataLoader`, but the default is to shuffle.
        micro_batch: The most samples in one forward pass. Gradients are accumulated over the rest.
        collate_fn: Makes a batch from a list of samples.
        loader_workers: How many processes load this worker's batches ahead of their turn.
        max_grad_norm: Clips the gradient's norm before each optimiser step.
        bf16: Whether forward passes run under bfloat16 autocast. By default, on GPUs that have it.
        fp16: Whether they run under float16 autocast instead, with the loss scaled.
        seed: Decides each epoch's order of samples and, with torch's own seed, all that is drawn in the loop.
        pipeline: A schedule of `torch.distributed.pipelining`. The model is then this worker's stage.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        dataset: Any,
        *,
        batch_size: int | None = None,
        epochs: int | None = None,
        steps: int | None = None,
        samples: int | None = None,
        steps_per_epoch: int | None = None,
        lr_scheduler: Schedule | Sequence[Schedule] | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Sequence[Any]] | None = None,
        shuffle: bool | None = None,
        drop_last: bool = False,
        micro_batch: int | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        loader_workers: int = 0,
        max_grad_norm: float | None = None,
        bf16: bool | None = None,
        fp16: bool = False,
        seed: int = 0,
        pipeline: Any = None,
    ) -> None:
        model = arguments.plain_model(model)
        self._optimizers, schedules = arguments.listed(optimizer), arguments.listed(lr_scheduler)
        arguments.check_optimizers(self._optimizers)
        arguments.check_schedules(schedules)
        for name, count in {"batch_size": batch_size, "micro_batch": micro_batch}.items():
            arguments.check_count(name, 1 if count is None else count)
        arguments.check_count("loader_workers", loader_workers, least=0)
        if bf16 and fp16:
            raise ValueError("Give one of bf16 and fp16")
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be above 0, or None for no clipping, not {max_grad_norm!r}")
        source = source_for(
            dataset,
            batch_size,
            sampler=sampler,
            batch_sampler=batch_sampler,
            shuffle=shuffle,
            drop_last=drop_last,
            processes=loader_workers,
        )
        source = at_site(source, seed, read_worker_settings())
        self.params = job_params()
        self.device = frameworks.device()
        stages = None if pipeline is None else workers_along(pipeline)
        self._replica = replica = arguments.replica_for(model, self.device, stages)
        self._pipeline = Pipeline(pipeline, model, replica, self.device) if stages else None
        lengths = {"epochs": epochs, "steps": steps, "samples": samples}
        budget = arguments.budget(model, source, self._optimizers, steps_per_epoch, replica, **lengths)
        self._batch_size = budget.batch_size
        for one in self._optimizers:
            move_optimizer(one, self.device)
            one.zero_grad()
        self._largest_pass = micro_batch or -(-budget.batch_size // replica.parts)
        bf16 = _has_bf16(self.device) if bf16 is None else bf16
        self._half = torch.float16 if fp16 else torch.bfloat16 if bf16 else None
        self._session = Session(
            model,
            self._optimizers,
            source,
            budget,
            update=partial(clip_and_step, replica, max_grad_norm),
            max_grad_norm=max_grad_norm,
            device=self.device,
            schedules=schedules,
            scale_losses=fp16,
            micro_batch=micro_batch,
            collate=collate_fn,
            loader_workers=loader_workers,
            seed=seed,
            replica=replica,
        )

    @property
    def is_leader(self) -> bool:
        """True on one worker at a time. Another takes over if that one leaves."""
        return self._session.is_leader

    @property
    def global_step(self) -> int:
        """The job's optimiser steps so far, whatever its size and `micro_batch`."""
        return self._session.global_step

    @property
    def output_dir(self) -> Path:
        """Files written here are kept with the job. Outside Shoal it is `./output`."""
        return self._session.output_dir

    def register(self, name: str, target: Kept, *, as_model: bool = False) -> Kept:
        """Saves and copies a dict, or an object with `state_dict` and `load_state_dict`, with the model.

        With `as_model` it is an average of the weights, which checkpoints offer in the model's place.
        """
        self._session.register(name, target, as_model=as_model)
        return target

    def after_step(self, hook: Hook) -> Hook:
        """A decorator. Its function is called on every worker, each time that `global_step` rises by one."""
        if not callable(hook):
            raise TypeError(f"loop.after_step takes a function with no arguments, not {hook!r:.80}")
        self._session.after_step(hook)
        return hook

    def epochs(self) -> Iterator[int]:
        """Yields the number of each epoch, from the one that the job is in."""
        return self._session.epochs()

    def batches(self) -> Iterator[Any]:
        """Yields this worker's batches, until the epoch is committed and all hold the same weights."""
        with closing(self._session.batches()) as batches:
            for inputs in batches:
                with self._autocast(enabled=True):
                    yield inputs

    def step(
        self,
        loss: Tensor,
        *,
        weight: SupportsFloat | None = None,
        optimizer: Optimizer | Sequence[Optimizer] | None = None,
    ) -> None:
        """Takes the batch's mean loss. Does the backward pass, and whatever steps and averages are due.

        Args:
            weight: What the loss is a mean over, such as the batch's tokens. By default, its samples.
            optimizer: Which of the loop's optimisers step on this loss. By default, all.
        """
        chosen = arguments.optimizer_indices(self._optimizers, optimizer)
        if self._pipeline:
            raise RuntimeError("A pipeline's schedule runs the backward pass: call loop.step_pipeline()")
        if self._replica.workers > 1 and len(set(chosen)) < len(self._optimizers):
            raise ValueError("A sharded model's optimisers cannot take turns: step them all on one loss")
        with self._autocast(enabled=False):
            self._session.step(
                loss, torch.autograd.backward, weight=arguments.loss_weight(weight), optimizers=chosen
            )

    def step_pipeline(
        self,
        *args: Any,
        target: Any = None,
        weight: Callable[[Any], SupportsFloat] | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """Takes the place of the schedule's `step`. Every stage passes the inputs, and gets the loss.

        Args:
            target: Only the last stage needs it, and `weight`.
            weight: Takes a microbatch's targets, and gives what its loss is a mean over, such as its tokens.
        """
        pipeline, session = self._given_pipeline(), self._session
        checked = (lambda targets: arguments.loss_weight(weight(targets)) or 0.0) if weight else None
        weights, weighted = pipeline.weights(args, kwargs, target, checked)
        weights = weights if session.positions else [0.0] * len(weights)
        factor, losses = session.loss_factor / self._batch_size, []

        def backward() -> Tensor:
            with self._autocast(enabled=True):
                loss = pipeline.train(args, kwargs, target, [one * factor for one in weights])
            losses.append(loss / factor)
            return losses[0] / self._batch_size

        with self._autocast(enabled=False):
            session.add_gradients(backward, self._batch_size, weight=sum(weights) if weighted else None)
        return losses[0] / (sum(weights) or 1)

    def run_pipeline(self, *args: Any, **kwargs: Any) -> Any:
        """A forward pass with no gradients. Every stage passes the inputs, and gets the last one's output."""
        return self._given_pipeline().forward(args, kwargs)

    def evaluate(self, dataset: Any, score: Scorer, *, batch_size: int | None = None) -> dict[str, Any]:
        """Scores a data set or a stream. `score` takes a batch, and returns that batch's values by name.

        A plain number is the batch's mean over its samples. `Mean`, `Sum` and `Gather` combine in other ways.
        A metric of torchmetrics that `score` updates holds the whole data set's state afterwards.

        After an epoch's batches, the workers that call this share the samples. Elsewhere each does them all.
        """
        at_once = self._largest_pass if batch_size is None else batch_size
        arguments.check_count("batch_size", at_once)
        # Workers share an evaluation only if they have come to it by the same lines of the script.
        lines = [line for _, line in islice(traceback.walk_stack(inspect.currentframe()), 3)]
        with self._autocast(enabled=True):
            return self._session.evaluate(str(lines), dataset, score, at_once)

    def report(self, **metrics: SupportsFloat) -> None:
        """Records numbers at the job's present position. What several workers report there is averaged."""
        self._session.report(checked_values(metrics))

    def stop(self) -> None:
        """Ends training on every worker, as soon as what has been trained on is committed."""
        self._session.stop()

    def _given_pipeline(self) -> Pipeline:
        if self._pipeline is None:
            raise RuntimeError("Give the Loop its schedule first, as pipeline=schedule")
        return self._pipeline

    def _autocast(self, *, enabled: bool) -> AbstractContextManager[object]:
        if not self._half:
            return nullcontext()
        # Cached casts would outlive the optimiser step, which happens inside this context.
        return torch.autocast(self.device.type, self._half, enabled=enabled, cache_enabled=False)


def _has_bf16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
