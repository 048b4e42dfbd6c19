"""Every use of Lightning's private names, and two of torch's.

A strategy has no public way to take an optimiser step on a worker that has no batch, to run a batch in
several passes, or to enter an epoch in the middle. So `Fit` stands in for Lightning's loop over epochs and
batches, and calls its parts through this file. `test_like_stock.py` fails if Lightning changes them.
"""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.utils.data._utils.pin_memory import pin_memory

from shoal.trainers.lightning.package import pl

_call = pl.trainer.call
_SUM = 2
"""How autograd records `reduction="sum"`."""


def replace_fit_loop(trainer: pl.Trainer, run: Callable[[], None] | None) -> None:
    vars(trainer.fit_loop).pop("run", None)
    if run:
        vars(trainer.fit_loop)["run"] = run


def around_prepare_data(trainer: pl.Trainer, wrapper: Callable[[Callable[[], None]], None]) -> None:
    connector = trainer._data_connector
    vars(connector)["prepare_data"] = lambda: wrapper(lambda: type(connector).prepare_data(connector))


def listen_to_logs(trainer: pl.Trainer, listener: Callable[[Mapping[str, Tensor]], None]) -> None:
    """A logger of our own would change `trainer.logger`, and with it where checkpoints go."""
    connector = trainer._logger_connector

    def log_metrics(metrics: dict[str, Tensor], step: int | None = None) -> None:
        if metrics and step is None:  # Only an evaluation's single batches come with a step.
            listener(metrics)
        type(connector).log_metrics(connector, metrics, step)

    vars(connector)["log_metrics"] = log_metrics


def log_hyperparameters(trainer: pl.Trainer) -> None:
    pl.loggers.utilities._log_hyperparams(trainer)


def close_logger(logger: Any, version: int | str) -> None:
    """Has a CSV or TensorBoard logger open its files afresh when it next writes, in this version's folder."""
    logger.finalize("success")
    logger._version, logger._experiment = version, None


def checkpoint_period(callback: Any) -> int:
    return int(callback._every_n_train_steps) if isinstance(callback, pl.callbacks.ModelCheckpoint) else 0


def validates_by_time(trainer: pl.Trainer) -> bool:
    return getattr(trainer, "_val_check_time_interval", None) is not None


def syncs_batch_norm(trainer: pl.Trainer) -> bool:
    return trainer._accelerator_connector._layer_sync is not None


def has_summed_term(loss: Tensor) -> bool:
    """A bare `sum()` counts only as the whole loss, since as one term it is often a penalty on weights."""
    nodes: list[Any] = [loss.grad_fn]
    for node in filter(None, nodes):
        if getattr(node, "_saved_reduction", None) == _SUM:
            return True
        if node.name() in ("AddBackward0", "SubBackward0"):
            nodes += [following for following, _ in node.next_functions]
    return loss.grad_fn is not None and loss.grad_fn.name() == "SumBackward0"


def pinned(batch: Any) -> Any:
    return pin_memory(batch)  # type: ignore[no-untyped-call]


class LoopParts:
    """The parts of Lightning's training loop, in the order in which it runs them."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer = trainer
        self._fit = trainer.fit_loop
        self._epoch = trainer.fit_loop.epoch_loop
        self._batches = self._epoch.batch_progress
        self._optimization = self._epoch.automatic_optimization
        self._steps = self._optimization.optim_progress.optimizer.step
        self._logs = trainer._logger_connector

    # Lightning's counts.

    @property
    def epochs_done(self) -> int:
        return int(self._fit.epoch_progress.current.processed)  # type: ignore[attr-defined]

    @property
    def is_in_epoch(self) -> bool:
        return self._fit.epoch_progress.current.ready > self.epochs_done

    @property
    def steps_in_epoch(self) -> int:
        return self._steps.current.completed

    @property
    def batches_begun(self) -> int:
        """In this epoch."""
        return self._batches.current.ready

    @property
    def batches_before_epoch(self) -> int:
        return self._batches.total.ready - self.batches_begun

    @property
    def has_open_batch(self) -> bool:
        return self.batches_begun > self._batches.current.completed

    @property
    def may_stop(self) -> bool:
        """Whether `min_epochs` and `min_steps` allow it."""
        return self._fit._can_stop_early

    # Starting.

    def load_data(self) -> None:
        self._fit.setup_data()

    def load_validation_data(self) -> list[Any]:
        trainer, loop = self._trainer, self._epoch.val_loop
        if not trainer.enable_validation:
            return []
        trainer.validating = True
        loop.setup_data()
        trainer.training = True
        return [] if loop._combined_loader is None else loop._combined_loader.flattened

    def resume_at(self, epoch: int, steps: int, batches: int) -> None:
        """Rounds off the counts of a `ckpt_path`, which was saved in the middle of a batch or an epoch."""
        for tracker, count in [
            (self._fit.epoch_progress.total, epoch),
            (self._fit.epoch_progress.current, epoch),
            (self._batches.total, self._batches.total.ready),
            (self._batches.current, batches),
            (self._steps.current, steps),
        ]:
            tracker.reset()
            tracker.increment_by(count)
        self._batches.is_last_batch = False
        self._epoch._batches_that_stepped = self._trainer.global_step
        self._forget_restart()

    def start_training(self) -> None:
        self._fit.reset()
        self._fit.on_run_start()

    def start_epoch(self, *, from_its_start: bool) -> None:
        self._fit.on_advance_start()
        if from_its_start:
            self._epoch.reset()

    # A batch.

    def count_batch(self, *, last: bool) -> None:
        self._batches.increment_ready()
        self._batches.increment_started()
        self._batches.is_last_batch = last

    def to_device(self, batch: Any) -> Any:
        batch = self._trainer.precision_plugin.convert_input(batch)
        batch = self._trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
        return _call._call_strategy_hook(self._trainer, "batch_to_device", batch, dataloader_idx=0)

    def start_batch(self, batch: Any, index: int) -> bool:
        """Returns whether the module wants the epoch to go on. As in Lightning, None gets no hooks."""
        self._logs.on_batch_start(batch)
        return batch is None or self._hook("on_train_batch_start", batch, index) != -1

    def training_step(self, batch: Any, index: int) -> tuple[Tensor | None, dict[str, Any]]:
        """Returns the loss, and the outputs that hooks get."""
        arguments = self._epoch._build_kwargs({}, batch, index)  # type: ignore[arg-type]
        output = _call._call_strategy_hook(self._trainer, "training_step", *arguments.values())
        result = self._optimization.output_result_cls.from_training_step_output(
            output, self._trainer.accumulate_grad_batches
        )
        if result.loss is None:
            return None, {}
        return output["loss"] if isinstance(output, Mapping) else output, result.asdict()

    def backward(self, loss: Tensor) -> None:
        precision, module = self._trainer.precision_plugin, self._trainer.lightning_module
        precision.backward(precision.pre_backward(loss, module), module, self._trainer.optimizers[0])

    def optimizer_step(self, closure: Callable[[], Any]) -> None:
        trainer, optimizer, index = self._trainer, self._trainer.optimizers[0], self._epoch.batch_idx
        self._hook("on_after_backward")
        wrapped = trainer.strategy._lightning_optimizers[0]
        _call._call_lightning_module_hook(
            trainer, "optimizer_step", trainer.current_epoch, index, wrapped, closure
        )
        self._optimization._on_before_zero_grad(optimizer)
        self._optimization._optimizer_zero_grad(index, optimizer)

    def count_step(self) -> None:
        self._steps.increment_ready()
        self._steps.increment_completed()

    def step_schedulers(self, interval: str, *, on_plateau: bool = False) -> None:
        self._epoch.update_lr_schedulers(interval, update_plateau_schedulers=on_plateau)

    def mark_last_batch(self) -> None:
        self._batches.is_last_batch = True

    def end_batch(self, outputs: dict[str, Any], batch: Any) -> None:
        self._batches.increment_processed()
        if batch is not None:
            self._hook("on_train_batch_end", outputs, batch, self._epoch.batch_idx)
        self._logs.on_batch_end()
        self._batches.increment_completed()

    def log_step(self) -> None:
        self._logs.update_train_step_metrics()

    def validate(self) -> None:
        self._trainer.validating = True
        in_batches = self._logs._first_loop_iter
        _call._call_lightning_module_hook(self._trainer, "on_validation_model_zero_grad")
        self._epoch.val_loop.run()
        self._trainer.training = True
        self._logs._first_loop_iter = in_batches

    def end_step(self) -> None:
        self.step_schedulers("step", on_plateau=True)
        self._epoch._batches_that_stepped += 1

    # Ending.

    def training_logs(self) -> dict[str, "Logged"]:
        return {key: Logged(one) for key, one in self._epoch._results.items() if not one.has_reset}

    def note_metrics(self, values: dict[str, Tensor]) -> None:
        """Makes the values known to callbacks."""
        self._logs._callback_metrics.update(values)

    def end_epoch(self) -> None:
        self._fit.on_advance_end()

    def end_training(self) -> None:
        self._fit.on_run_end()

    # State.

    def checkpoint(self) -> dict[str, Any]:
        """What `trainer.save_checkpoint` would write."""
        return self._trainer._checkpoint_connector.dump_checkpoint(weights_only=False)

    def known_metrics(self) -> dict[str, Tensor]:
        return dict(self._logs._callback_metrics)

    def load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Loads all but the weights, the optimiser and the schedulers."""
        trainer, module = self._trainer, self._trainer.datamodule  # type: ignore[attr-defined]
        _call._call_lightning_module_hook(trainer, "on_load_checkpoint", checkpoint)
        if module is not None and (name := type(module).__qualname__) in checkpoint:
            module.load_state_dict(checkpoint[name])
        _call._call_callbacks_on_load_checkpoint(trainer, checkpoint)
        _call._call_callbacks_load_state_dict(trainer, checkpoint)
        self._fit.load_state_dict(checkpoint["loops"]["fit_loop"])
        self._forget_restart()

    def _forget_restart(self) -> None:
        """After loading its counts, Lightning would skip some of the next epoch's hooks."""
        for loop in (self._fit, self._epoch, self._epoch.val_loop, self._optimization):
            loop.on_iteration_done()

    def _hook(self, name: str, *arguments: Any) -> Any:
        _call._call_callback_hooks(self._trainer, name, *arguments)
        return _call._call_lightning_module_hook(self._trainer, name, *arguments)


class Logged:
    """What Lightning has gathered under one name of `self.log` during an epoch's training."""

    def __init__(self, result: Any) -> None:
        self._result = result
        meta = result.meta
        self.on_step: bool = meta.on_step
        self.on_epoch: bool = meta.on_epoch
        self.names: set[str] = {meta.name, meta.forked_name(on_step=not meta.on_epoch)}
        """Under which callbacks find it after the epoch."""
        self.metric: Any = None if result.is_tensor else result.value
        """The torchmetrics metric, if one was logged."""
        self.reduction: str = meta.reduce_fx.__name__

    @property
    def latest(self) -> Tensor | None:
        value: Tensor | None = self._result._forward_cache
        return value

    @latest.setter
    def latest(self, value: Tensor) -> None:
        self._result._forward_cache = value

    @property
    def total(self) -> tuple[Tensor, Tensor | None]:
        """For a mean, the weighted sum and the weight. Otherwise the value so far."""
        return self._result.value, getattr(self._result, "cumulated_batch_size", None)

    @total.setter
    def total(self, total: tuple[Tensor, Tensor | None]) -> None:
        self._result.value, self._result._computed = total[0], None
        if total[1] is not None:
            self._result.cumulated_batch_size = total[1]
