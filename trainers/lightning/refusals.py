"""Refuses, before any training, what an elastic job could not do as Lightning does."""

import inspect
from typing import Any, NoReturn

from torch import Tensor
from torch.utils.data import DataLoader

from shoal.spec import FIXED_SIZE_ADVICE
from shoal.trainers import arguments
from shoal.trainers.lightning import internals
from shoal.trainers.lightning.package import pl

_CALLBACKS = {
    "BatchSizeFinder": "changes the batch, which is fixed for the job",
    "GradientAccumulationScheduler": "changes the batch, which is fixed for the job",
    "LearningRateFinder": "trains by itself before the job does",
    "ModelPruning": "gives the model parameters that a new worker would not have",
    "StochasticWeightAveraging": "replaces the schedule and adds an epoch (WeightAveraging does not)",
}


def refuse(reason: str) -> NoReturn:
    raise TypeError(
        f"ElasticStrategy cannot resize this script: {reason}. To run it at a fixed size, "
        f"leave ElasticStrategy out, and {FIXED_SIZE_ADVICE}"
    )


def check_version() -> None:
    version = pl.__version__  # type: ignore[attr-defined]
    if tuple(map(int, version.split(".")[:2])) < (2, 6):
        refuse(f"it needs Lightning 2.6 or later, and this is {version}. Upgrade that")


def check_trainer(trainer: pl.Trainer) -> None:
    module = trainer.lightning_module
    if not module.automatic_optimization:
        refuse("it has automatic_optimization = False. Shoal's Loop can resize several optimisers")
    if "dataloader_iter" in inspect.signature(module.training_step).parameters:
        refuse("training_step takes dataloader_iter, and it is the job that deals the batches")
    if trainer.reload_dataloaders_every_n_epochs:  # type: ignore[attr-defined]
        refuse("it sets reload_dataloaders_every_n_epochs, and a job's data is fixed")
    if internals.validates_by_time(trainer):
        refuse("val_check_interval is a time, on which workers would disagree. Give a number of batches")
    if internals.syncs_batch_norm(trainer):
        refuse("it sets sync_batchnorm, and workers do not wait for each other within a forward pass")
    if trainer.limit_train_batches == 0:
        refuse("limit_train_batches is 0, so it has nothing to train on")
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        for name, reason in _CALLBACKS.items():
            if isinstance(callback, getattr(pl.callbacks, name)):
                refuse(f"{name} {reason}")


def checked_loader(loader: object) -> DataLoader[Any]:
    if not isinstance(loader, DataLoader):
        refuse(f"its training data must be one DataLoader, not a {type(loader).__name__}")
    if type(loader).__iter__ is not DataLoader.__iter__:
        refuse(
            f"{type(loader).__name__} has an __iter__ of its own, and it is the job that loads the batches. "
            "Use a plain DataLoader, and change batches in collate_fn or on_after_batch_transfer"
        )
    return loader


def check_model(trainer: pl.Trainer) -> None:
    try:
        if arguments.is_sharded(arguments.plain_model(trainer.lightning_module)):
            raise arguments.NotResizable("ElasticStrategy cannot resize a sharded model, as a Loop can")
        arguments.check_optimizers(trainer.optimizers)
    except arguments.NotResizable as error:
        refuse(error.reason)


def check_loss(loss: Tensor) -> None:
    """A sum over a part of a batch would be taken for its mean, and so count too little."""
    if internals.has_summed_term(loss):
        raise ValueError(
            "training_step returns a sum over its batch, and workers that share a batch average their "
            "losses. Divide the loss by the batch's length, or use ElasticStrategy(whole_batches=True)"
        )
