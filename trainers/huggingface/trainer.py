"""What `elastic` puts in front of a `Trainer`'s class."""

from collections.abc import Callable
from typing import Any

from transformers import TrainerCallback

from shoal.protocol.worker_settings import read_worker_settings
from shoal.storage.output_folder import keep_output
from shoal.trainers.frameworks import first_workers
from shoal.trainers.huggingface import refusals
from shoal.trainers.huggingface.curves import curve_points
from shoal.trainers.huggingface.internals import OpenTrainer, StockLoop, use_one_gpu
from shoal.trainers.huggingface.run import Run


class ElasticTrainer(OpenTrainer):
    """The stock `train` still sets training up and winds it down. A `Run` takes the epochs in between."""

    elastic_run: Run | None = None

    def create_accelerator_and_postprocess(self) -> None:
        refusals.check_arguments(self)
        if self.args.n_gpu > 1:
            if read_worker_settings():
                raise refusals.not_resizable("An elastic worker trains on one GPU, so set workers.gpus to 1")
            use_one_gpu(self)
        keep_output(str(self.args.output_dir))
        super().create_accelerator_and_postprocess()

    def train(self, *arguments: Any, **options: Any) -> Any:
        if self.elastic_run and read_worker_settings():
            raise refusals.not_resizable("An elastic job trains once, and this is a second call of train()")
        refusals.check_model(self)
        self.elastic_run = None
        self.remove_callback(_Events)
        self.callback_handler.callbacks.insert(0, _Events(self))
        args, scaler = self.args, self.accelerator.scaler
        scripts = args.gradient_accumulation_steps, args.eval_on_start, args.save_total_limit
        # The Trainer then counts steps and schedules as one device would that took the whole global batch.
        args.gradient_accumulation_steps *= first_workers()
        try:
            output = super().train(*arguments, **options)
        finally:
            args.gradient_accumulation_steps, args.eval_on_start, args.save_total_limit = scripts
            self.accelerator.scaler = scaler
        if not (self.elastic_run and self.elastic_run.over):
            raise refusals.not_resizable(refusals.OWN_LOOP)
        return output

    def hyperparameter_search(self, *arguments: Any, **options: Any) -> Any:
        if read_worker_settings():
            raise refusals.not_resizable("An elastic job trains once, so tune it with a search of Shoal's")
        return super().hyperparameter_search(*arguments, **options)

    def is_world_process_zero(self) -> bool:
        return self.elastic_run.session.is_leader if self.elastic_run else True

    def is_local_process_zero(self) -> bool:
        return self.is_world_process_zero()

    def save_model(self, output_dir: str | None = None, *arguments: Any, **options: Any) -> None:
        if self.is_world_process_zero():
            keep_output(output_dir or str(self.args.output_dir))
            super().save_model(output_dir, *arguments, **options)

    def run_epochs(self, loop: StockLoop) -> None:
        assert self.elastic_run is not None
        self.elastic_run.train(loop)

    def save_checkpoint_with(self, write: Callable[[], None]) -> None:
        if self.elastic_run:
            self.elastic_run.checkpoints.save(write)
        else:
            write()

    def load_best_model_with(self, read: Callable[[], None]) -> None:
        if self.elastic_run:
            self.elastic_run.checkpoints.load_best(read)
        else:
            read()


class _Events(TrainerCallback):
    """It is the first callback, so the others begin with the job's state, as after resuming."""

    def __init__(self, trainer: ElasticTrainer) -> None:
        self._trainer = trainer

    def on_train_begin(self, *_: Any, **given: Any) -> None:
        self._trainer.elastic_run = run = Run(self._trainer, given["train_dataloader"])
        run.join()

    def on_log(self, *_: Any, **given: Any) -> None:
        run = self._trainer.elastic_run
        # Outside Shoal the Trainer's own printing is enough.
        if not (run and run.in_job) or (run.over and not run.session.is_leader):
            return
        if values := curve_points(given["logs"], self._trainer.state):
            run.session.report(values)
