"""Has the leader alone write Lightning's checkpoints and logs, and the next leader carry them on."""

import csv
import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from lightning_utilities import apply_to_collection
from torch import Tensor

from shoal.protocol.worker_settings import read_worker_settings
from shoal.storage.output_folder import keep_output
from shoal.trainers.engine.session import Session
from shoal.trainers.lightning import internals
from shoal.trainers.lightning.package import pl


def set_rank(trainer: pl.Trainer, *, leads: bool) -> None:
    vars(trainer.strategy)["global_rank"] = pl.utilities.rank_zero_only.rank = 0 if leads else 1  # type: ignore[attr-defined]


def file_loggers(trainer: pl.Trainer) -> list[Any]:
    kinds = (pl.loggers.CSVLogger, pl.loggers.TensorBoardLogger)
    return [logger for logger in trainer.loggers if isinstance(logger, kinds)]


def let_config_be_rewritten(trainer: pl.Trainer) -> None:
    """After a pause, LightningCLI would find the config.yaml that it wrote, and refuse to start."""
    if read_worker_settings() and (cli := getattr(pl, "cli", None)):
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, cli.SaveConfigCallback):
                callback.overwrite = True


class Files:
    """A leader may die before it has stored a checkpoint that every worker's callbacks already count on.

    So a worker that could take over holds on to it, until it has seen the leader take another step.
    """

    def __init__(self, trainer: pl.Trainer, session: Session, *, logs_hyperparameters: bool) -> None:
        self._trainer, self._session = trainer, session
        self._logs_hyperparameters = logs_hyperparameters
        settings = read_worker_settings()
        self._may_lead = settings is None or settings.rank == 0
        self._unconfirmed: list[Callable[[], None]] = []
        self._leads = False

    def follow_leadership(self) -> None:
        """Call it, once this worker has the job's state, before anything that may write a file."""
        if self._leads:
            return
        self._leads = self._session.is_leader
        set_rank(self._trainer, leads=self._leads)
        if not self._leads:
            return
        self._keep_folders()
        for logger in self._trainer.loggers:
            if isinstance(logger, pl.loggers.CSVLogger):
                _continue_csv(logger)
        if self._logs_hyperparameters:
            internals.log_hyperparameters(self._trainer)
        for write in self._unconfirmed:
            write()
        self.confirm()

    def confirm(self) -> None:
        self._unconfirmed.clear()

    def save(self, checkpoint: dict[str, Any], path: str | Path, options: Any) -> None:
        if self._trainer.is_global_zero:
            self._trainer.strategy.checkpoint_io.save_checkpoint(checkpoint, path, storage_options=options)
            keep_output(path)
            self._session.secure_files()
        elif self._may_lead:
            copy = apply_to_collection(checkpoint, Tensor, lambda one: one.detach().to("cpu", copy=True))
            self._unconfirmed.append(partial(self.save, copy, path, options))

    def remove(self, path: str | Path) -> None:
        if self._trainer.is_global_zero:
            self._trainer.strategy.checkpoint_io.remove_checkpoint(path)
        elif self._may_lead:
            self._unconfirmed.append(partial(self.remove, path))

    def _keep_folders(self) -> None:
        folders = [logger.log_dir for logger in file_loggers(self._trainer)]
        folders += [getattr(callback, "dirpath", None) for callback in self._trainer.checkpoint_callbacks]
        for folder in filter(None, folders):
            if os.path.realpath(folder) != os.path.realpath("."):  # That would keep downloaded data too.
                keep_output(folder)


def _continue_csv(logger: pl.loggers.CSVLogger) -> None:
    """Lightning's logger deletes the file that it finds, which holds the earlier leaders' rows."""
    internals.close_logger(logger, logger.version)
    with suppress(FileNotFoundError), warnings.catch_warnings(action="ignore"):
        path = Path(logger.log_dir, "metrics.csv")
        rows = path.read_bytes()
        logger.experiment.metrics_keys = next(csv.reader(rows.decode().splitlines()), [])
        path.write_bytes(rows)
