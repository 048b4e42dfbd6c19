"""One call of `trainer.fit`: takes Lightning's hooks through the batches and steps that the session deals."""

import math
from contextlib import AbstractContextManager, closing
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from shoal.trainers.data.changes import warning_of_changes
from shoal.trainers.engine.session import Session
from shoal.trainers.lightning import refusals
from shoal.trainers.lightning.files import Files, set_rank
from shoal.trainers.lightning.internals import LoopParts
from shoal.trainers.lightning.loader import collate_on_host
from shoal.trainers.lightning.package import pl
from shoal.trainers.lightning.plan import Plan
from shoal.trainers.lightning.shared_state import SharedState
from shoal.trainers.lightning.training_logs import merge_training_logs


class Fit:
    """Every worker counts all of the job's batches and steps, and runs their hooks, whatever it is dealt.

    So schedules, callbacks and counters move alike on all of them, and any can become the leader. For a batch
    of which a worker has no samples, hooks get its latest batch and outputs again.
    """

    def __init__(
        self, trainer: pl.Trainer, *, whole_batches: bool, scale_losses: bool, logs_hyperparameters: bool
    ) -> None:
        refusals.check_model(trainer)
        self._trainer = trainer
        self._parts = parts = LoopParts(trainer)
        self._plan = plan = Plan(trainer, parts, whole_batches=whole_batches)
        start = plan.resume()
        self._session = session = Session(
            trainer.lightning_module,
            trainer.optimizers,
            plan.data.source,
            plan.budget(start),
            update=self._step_optimizer,
            max_grad_norm=None
            if trainer.gradient_clip_algorithm == "value"
            else trainer.gradient_clip_val or None,
            device=trainer.strategy.root_device,
            scale_losses=scale_losses,
            micro_batch=plan.data.micro_batch,
            collate=partial(collate_on_host, plan.data.collate),
            loader_workers=plan.data.loader_workers,
        )
        self._resumed_at = start.steps if start and start.samples % start.dataset_size else None
        """The step within an epoch at which `ckpt_path` was saved."""
        if start:
            session.start_at(start)
        for number, config in enumerate(trainer.lr_scheduler_configs):
            session.register(f"scheduler {number}", config.scheduler)
        session.register_leaders("lightning", SharedState(trainer, parts, session))
        session.after_step(self._after_step)
        self.files = Files(trainer, session, logs_hyperparameters=logs_hyperparameters)
        set_rank(trainer, leads=session.is_leader)

        self._batch: Any = None
        self._outputs: dict[str, Any] = {}
        self._passes_in_step = self._samples_in_step = self._samples_in_last_step = self._samples_in_epoch = 0
        self._validation_due = self._last_step_is_open = self._training = False
        self._validated_at = -1
        self._must_check_loss = plan.splits_batches

    def run(self) -> None:
        """Returns only on the leader, which alone has the files that the script's next lines may read."""
        trainer = self._trainer
        if trainer.progress_bar_callback and not trainer.is_global_zero:
            trainer.progress_bar_callback.disable()
        with self._watching_loader():
            self._parts.start_training()
        self._training = True
        try:
            for epoch in self._session.epochs():
                self._train_epoch(epoch)
            self.files.follow_leadership()
            if not trainer.is_global_zero:
                raise SystemExit(0)
        except SystemExit as exit:
            if not exit.code:  # A worker that leaves has not failed, so no callback or logger is told so.
                trainer.callbacks = []  # type: ignore[attr-defined]
                set_rank(trainer, leads=False)
            raise
        finally:
            self._training = False
        self._parts.end_training()

    # An epoch.

    def _train_epoch(self, epoch: int) -> None:
        parts, session = self._parts, self._session
        # Not earlier: after a pause, ckpt_path="last" finds a file, but the job's own checkpoint replaces it.
        if self._trainer.global_step != session.global_step:
            refusals.refuse(
                "it resumes a stream or a batch sampler from ckpt_path, which does not hold the place in the "
                "data. Load only the weights, with load_from_checkpoint"
            )
        self.files.follow_leadership()
        if epoch < parts.epochs_done:  # The job continues one that ended within this epoch.
            parts.resume_at(epoch, parts.steps_in_epoch, parts.batches_begun)
            self._resumed_at = self._trainer.global_step
        # A worker that joins within an epoch is given the job's counts again after these hooks.
        with self._watching_loader():
            parts.start_epoch(from_its_start=self._resumed_at != self._trainer.global_step)
        self._samples_in_epoch = 0
        with closing(session.batches()) as batches:
            for batch in batches:
                if not self._train_pass(parts.to_device(batch.content)):
                    break
        session.skip_rest_of_epoch()
        self._end_epoch()

    def _end_epoch(self) -> None:
        trainer, parts, plan = self._trainer, self._parts, self._plan
        self.files.follow_leadership()
        source = plan.data.source
        merge_training_logs(
            trainer,
            parts,
            self._session,
            samples=self._samples_in_epoch,
            latest=self._samples_in_last_step,
            due=0 if source.order else min(source.size, parts.steps_in_epoch * source.batch_size),
        )
        spent = trainer.global_step == trainer.max_steps
        cut_short = not (trainer.is_last_batch or spent) and math.isfinite(plan.batches)
        if not (trainer.is_last_batch or spent or self._should_stop()):
            parts.mark_last_batch()
            parts.step_schedulers("epoch")
        # An epoch that is cut short is validated too, since callbacks would otherwise judge stale values.
        due = cut_short or self._should_stop() or (trainer.is_last_batch and plan.validates_at_end)
        if self._validation_due or (due and plan.validates_in(trainer.current_epoch)):
            self._validate()
        if self._last_step_is_open:
            self._last_step_is_open = False
            parts.end_step()
        with self._watching_loader():
            parts.end_epoch()
        # A stream's budget is in steps, if the script limits both those and the epochs.
        out_of_epochs = source.order and trainer.current_epoch == trainer.max_epochs
        if self._should_stop() or (out_of_epochs and trainer.global_step < trainer.max_steps):
            self._session.stop()

    def _validate(self) -> None:
        self._validation_due = False
        if self._validated_at != self._trainer.global_step:
            self._validated_at = self._trainer.global_step
            self._parts.validate()

    def _watching_loader(self) -> AbstractContextManager[None]:
        return warning_of_changes(self._plan.loader, self._session.warn)

    def _should_stop(self) -> bool:
        return self._trainer.should_stop and self._parts.may_stop

    # A step.

    def _train_pass(self, batch: Any) -> bool:
        """Returns whether the epoch goes on."""
        parts, plan, session = self._parts, self._plan, self._session
        positions, indices = session.positions, plan.batches_of(parts.steps_in_epoch)
        number = plan.data.place(positions[0]).batch if plan.data.place else None
        within = self._passes_in_step if number is None else number % self._trainer.accumulate_grad_batches
        index = indices[min(within, len(indices) - 1)]
        if self._batch is None:
            self._batch = batch
        self._count_batches_before(index)
        if parts.batches_begun == index:
            self._count_batch()
        self._batch = batch
        if not parts.start_batch(batch, index):
            return False
        self._passes_in_step += 1
        self._samples_in_step += len(positions)
        self._samples_in_epoch += len(positions)
        loss, self._outputs = (None, {}) if batch is None else parts.training_step(batch, index)
        if loss is not None:
            if self._must_check_loss:
                self._must_check_loss = False
                refusals.check_loss(loss)
            session.step(loss, partial(self._backward, plan.loss_factor(positions[0]), session.is_last_pass))
        return True

    def _backward(self, factor: float, last: bool, loss: Tensor) -> None:
        self._parts.backward(loss if factor == 1 else loss * factor)
        if last:  # Not later, because the session undoes what hooks do during a lost block's samples.
            self._count_rest_of_step()

    def _step_optimizer(self, _: list[Optimizer], parameters: list[Tensor]) -> None:
        """The gradients are ready, so the closure has nothing left to compute."""
        calls = 0

        def closure() -> Tensor | None:
            nonlocal calls
            if (calls := calls + 1) > 1:
                refusals.refuse("its optimiser evaluates each batch more than once")
            return self._outputs.get("loss")

        self._count_rest_of_step()
        self._parts.optimizer_step(closure)
        for parameter in parameters:
            parameter.grad = None

    def _after_step(self) -> None:
        if not self._training:  # The script is exiting.
            return
        trainer, parts, session = self._trainer, self._parts, self._session
        self.files.follow_leadership()
        if session.weights_agree:
            self.files.confirm()
        self._count_rest_of_step()
        step = parts.steps_in_epoch
        parts.count_step()
        parts.step_schedulers("step")
        if trainer.is_last_batch:
            parts.step_schedulers("epoch")
        parts.end_batch(self._outputs, self._batch)
        if self._samples_in_step or trainer.is_global_zero:
            parts.log_step()
        self._samples_in_last_step, self._samples_in_step, self._passes_in_step = self._samples_in_step, 0, 0
        self._validation_due |= self._plan.is_validation_due(
            trainer.current_epoch, step, parts.batches_before_epoch
        )
        if trainer.is_last_batch:  # Its validation waits until the epoch is committed.
            self._last_step_is_open = True
            return
        if self._validation_due and session.weights_agree:
            self._validate()
        parts.end_step()
        if self._should_stop():
            session.stop()

    # Batches of which this worker may have no samples.

    def _count_rest_of_step(self) -> None:
        last = self._plan.batches_of(self._parts.steps_in_epoch)[-1]
        self._count_batches_before(last)
        if self._parts.batches_begun == last:
            self._count_batch()
            self._parts.start_batch(self._batch, last)

    def _count_batches_before(self, index: int) -> None:
        parts = self._parts
        while parts.batches_begun <= index:
            if parts.has_open_batch:
                parts.end_batch(self._outputs, self._batch)
            if (skipped := parts.batches_begun) == index:
                return
            self._count_batch()
            parts.start_batch(self._batch, skipped)

    def _count_batch(self) -> None:
        self._parts.count_batch(last=self._parts.batches_begun + 1 == self._plan.batches)
