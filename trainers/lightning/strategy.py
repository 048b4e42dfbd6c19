"""The strategy: what Lightning calls, from setting up to tearing down."""

import fcntl
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import torch

from shoal.protocol.worker_settings import read_worker_settings
from shoal.storage.output_folder import keep_output
from shoal.trainers import frameworks
from shoal.trainers.lightning import internals, refusals
from shoal.trainers.lightning.curves import Curves
from shoal.trainers.lightning.files import let_config_be_rewritten, set_rank
from shoal.trainers.lightning.fit import Fit
from shoal.trainers.lightning.loader import TrainingLoader
from shoal.trainers.lightning.package import pl

_ONE_DEVICE = (
    "ElasticStrategy trains on one device in each process, whatever `devices` and `num_nodes` say. "
    "A job's size is its `workers`, and its global batch is the loader's times `workers.min`."
)


class ElasticStrategy(pl.strategies.SingleDeviceStrategy):
    """Trains on however many workers the job has at the moment, or in this process alone.

        trainer = lightning.Trainer(strategy=ElasticStrategy(), max_epochs=3)

    The global batch is the loader's batch, times `accumulate_grad_batches`, times the job's `workers.min` at
    its first start. To Lightning each worker is a single device, and the job's leader is rank zero.

    Args:
        whole_batches: Never splits one of the loader's batches among workers, for a loss that is not a mean
            over samples. A step then has work for only `workers.min` × `accumulate_grad_batches` workers.
    """

    strategy_name = "shoal_elastic"
    # These are the job's, whichever Trainer of the script's has the strategy.
    _job_has_trained: ClassVar[bool] = False
    _curves: ClassVar[Curves] = Curves()

    def __init__(self, *, whole_batches: bool = False) -> None:
        refusals.check_version()
        super().__init__()
        self._whole_batches = whole_batches
        # Lightning fills these in from the Trainer's arguments.
        self.parallel_devices: list[torch.device] = []
        self.num_nodes = 1
        self._workers_gpu: torch.device | None = None
        self._fit: Fit | None = None
        self._logs_hyperparameters = False
        self._scaler: Any = None

    def __repr__(self) -> str:
        """The other package's `Trainer` quotes this when it refuses the strategy."""
        package = pl.__name__.partition(".")[0]
        return (
            f"<ElasticStrategy for the package {package}. For a Trainer of pytorch_lightning, import that "
            "package first, and then shoal.trainers.lightning, before anything imports lightning>"
        )

    @property
    def root_device(self) -> torch.device:
        return self._workers_gpu or next(iter(self.parallel_devices), super().root_device)

    @property
    def is_global_zero(self) -> bool:
        return self.global_rank == 0

    @property
    def _trainer(self) -> pl.Trainer:
        assert self.lightning_module is not None
        return self.lightning_module.trainer

    @property
    def _is_fitting(self) -> bool:
        return self._trainer.state.fn == "fit"

    def setup_environment(self) -> None:
        if self.root_device.type == "cuda" and read_worker_settings():
            self._workers_gpu = frameworks.device()
        super().setup_environment()
        trainer = self._trainer
        internals.listen_to_logs(trainer, self._curves.report)
        let_config_be_rewritten(trainer)
        internals.around_prepare_data(trainer, self._prepare_data)
        if not self._is_fitting:
            return
        refusals.check_trainer(trainer)
        if ElasticStrategy._job_has_trained:
            refusals.refuse("it calls fit a second time, and a job has one budget. Make each fit a job")
        ElasticStrategy._job_has_trained = read_worker_settings() is not None
        if len(self.parallel_devices) > 1 or self.num_nodes > 1:
            pl.utilities.rank_zero_warn(_ONE_DEVICE)
        # Nobody knows yet which worker leads. The leader logs them once it does.
        self._logs_hyperparameters, trainer.enable_autolog_hparams = trainer.enable_autolog_hparams, False

    def process_dataloader(self, dataloader: object) -> object:
        if not (self._is_fitting and self._trainer.training):
            return dataloader
        return TrainingLoader(refusals.checked_loader(dataloader), frameworks.first_workers())

    def barrier(self, name: str | None = None) -> None:
        """Workers never wait here. Lightning's barriers only tell how far its set-up has come."""
        if name == "pre_setup" and self._is_fitting:
            set_rank(self._trainer, leads=True)
        elif name == "run-stage" and self._is_fitting:
            # Workers must agree on the loss scale, so the session keeps it in the scaler's place.
            self._scaler = getattr(self.precision_plugin, "scaler", None)
            if self._scaler:
                self.precision_plugin.scaler = None  # type: ignore[attr-defined]
            scales = self._scaler is not None and self._scaler.is_enabled()
            self._fit = Fit(
                self._trainer,
                whole_batches=self._whole_batches,
                scale_losses=scales,
                logs_hyperparameters=self._logs_hyperparameters,
            )
            internals.replace_fit_loop(self._trainer, self._fit.run)
            self._curves.start_training()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any | None = None
    ) -> None:
        if self._fit:
            self._fit.files.save(checkpoint, filepath, storage_options)
        else:
            super().save_checkpoint(checkpoint, filepath, storage_options)
            keep_output(filepath)

    def remove_checkpoint(self, filepath: str | Path) -> None:
        if self._fit:
            self._fit.files.remove(filepath)
        else:
            super().remove_checkpoint(filepath)

    def teardown(self) -> None:
        if self._is_fitting:
            self._curves.end_training(self._trainer.callback_metrics)
            self._trainer.enable_autolog_hparams |= self._logs_hyperparameters
            if self._scaler:
                self.precision_plugin.scaler = self._scaler  # type: ignore[attr-defined]
            internals.replace_fit_loop(self._trainer, None)
            self._fit = None
        super().teardown()

    def _prepare_data(self, prepare: Callable[[], None]) -> None:
        """Each worker has a working folder of its own, so all prepare the data. A block's take turns."""
        if settings := read_worker_settings():
            with (settings.block_dir / "prepare_data.lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                prepare()
        else:
            prepare()
        # Next Lightning opens the loggers, which would give each worker a run of its own.
        if self._is_fitting:
            set_rank(self._trainer, leads=False)
