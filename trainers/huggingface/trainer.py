"""What `elastic` puts in front of a `Trainer`'s class."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import TrainerCallback
from transformers.trainer_utils import EvalLoopOutput

from shoal.protocol.worker_settings import read_worker_settings
from shoal.storage.output_folder import keep_output
from shoal.trainers.frameworks import first_workers
from shoal.trainers.huggingface import refusals
from shoal.trainers.huggingface.curves import curve_points
from shoal.trainers.huggingface.evaluation import sharing_batches
from shoal.trainers.huggingface.internals import OpenTrainer, StockLoop, use_one_gpu
from shoal.trainers.huggingface.model_files import save_sharded
from shoal.trainers.huggingface.run import Run
from shoal.trainers.huggingface.sharding import Sharding, fsdp_hidden

_CHANGED_WHILE_TRAINING = (
    "gradient_accumulation_steps",
    "eval_on_start",
    "save_total_limit",
    "save_only_model",
)


class ElasticTrainer(OpenTrainer):
    """The stock `train` still sets training up and winds it down. A `Run` takes the epochs in between."""

    elastic_run: Run | None = None

    def __init__(self, *arguments: Any, **options: Any) -> None:
        with ExitStack() as self._until_made:
            super().__init__(*arguments, **options)

    def create_accelerator_and_postprocess(self) -> None:
        refusals.check_arguments(self)
        if self.args.n_gpu > 1:
            if read_worker_settings():
                raise refusals.not_resizable("An elastic worker trains on one GPU, so set workers.gpus to 1")
            use_one_gpu(self)
        keep_output(str(self.args.output_dir))
        self.elastic_sharding = Sharding(self)
        self._until_made.enter_context(fsdp_hidden(self.args))
        super().create_accelerator_and_postprocess()

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        if self.elastic_run and read_worker_settings():
            raise refusals.not_resizable("An elastic job trains once, and this is a second call of train()")
        refusals.check_model(self)
        sharding, passed_over = self.elastic_sharding, None
        if resume_from_checkpoint and sharding.is_sharded:
            refusals.check_resuming_sharded(self, resume_from_checkpoint)
            passed_over, resume_from_checkpoint = resume_from_checkpoint, None
        self.elastic_run = None
        self.remove_callback(_Events)
        self.callback_handler.callbacks.insert(0, _Events(self, passed_over_checkpoint=bool(passed_over)))
        args, scaler = self.args, self.accelerator.scaler
        scripts = {name: getattr(args, name) for name in _CHANGED_WHILE_TRAINING}
        # The Trainer then counts steps and schedules as one device would that took the whole global batch.
        args.gradient_accumulation_steps *= first_workers() if read_worker_settings() else sharding.workers
        args.save_only_model |= sharding.is_sharded
        try:
            output = super().train(resume_from_checkpoint, *arguments, **options)
        finally:
            vars(args).update(scripts)
            self.accelerator.scaler = scaler
        if not (self.elastic_run and self.elastic_run.over):
            raise refusals.not_resizable(refusals.OWN_LOOP)
        return output

    def hyperparameter_search(self, *arguments: Any, **options: Any) -> Any:
        if read_worker_settings():
            raise refusals.not_resizable("An elastic job trains once, so tune it with a search of Shoal's")
        return super().hyperparameter_search(*arguments, **options)

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **options: Any) -> EvalLoopOutput:
        self.prepare_model()
        replica = self.elastic_sharding.replica
        with sharing_batches(self, dataloader, replica) as batches:
            output = super().evaluation_loop(batches, *arguments, **options)
        replica.reshard()
        # What follows from the metrics, such as a save, must follow on all of the replica's workers.
        return EvalLoopOutput(
            output.predictions, output.label_ids, replica.gather(output.metrics)[0], output.num_samples
        )

    def is_world_process_zero(self) -> bool:
        return self.elastic_run.session.is_leader if self.elastic_run else self.elastic_sharding.rank == 0

    def is_local_process_zero(self) -> bool:
        return self.is_world_process_zero()

    def save_model(self, output_dir: str | None = None, *arguments: Any, **options: Any) -> None:
        if self.is_world_process_zero():
            keep_output(output_dir or str(self.args.output_dir))
        self.elastic_sharding.save_with(partial(super().save_model, output_dir, *arguments, **options))

    def prepare_model(self) -> None:
        self.elastic_sharding.prepare()

    def move_model_with(self, move: Callable[[], None]) -> None:
        if self.elastic_sharding.workers == 1:
            move()

    def save_model_with(self, folder: str, save: Callable[[dict[str, Tensor] | None], None]) -> None:
        if self.elastic_sharding.is_sharded:
            save_sharded(self, Path(folder), save)
        else:
            save(None)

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

    def __init__(self, trainer: ElasticTrainer, *, passed_over_checkpoint: bool) -> None:
        self._trainer, self._passed_over_checkpoint = trainer, passed_over_checkpoint

    def on_train_begin(self, *_: Any, **given: Any) -> None:
        trainer = self._trainer
        trainer.elastic_run = run = Run(trainer, given["train_dataloader"], trainer.elastic_sharding)
        run.join()
        if self._passed_over_checkpoint and not trainer.state.global_step:
            run.session.warn("A sharded model cannot resume_from_checkpoint, so training starts at step 0.")

    def on_log(self, *_: Any, **given: Any) -> None:
        run = self._trainer.elastic_run
        # Outside Shoal the Trainer's own printing is enough.
        if not (run and run.in_job) or (run.over and not run.session.is_leader):
            return
        if values := curve_points(given["logs"], self._trainer.state):
            run.session.report(values)
