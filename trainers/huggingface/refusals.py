"""Refuses what a `Trainer` can do and an elastic job cannot, and says how to run it at a fixed size."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from transformers import Trainer
from transformers.training_args import OptimizerNames

from shoal.protocol.worker_settings import read_worker_settings
from shoal.spec import FIXED_SIZE_ADVICE
from shoal.trainers import arguments
from shoal.trainers.huggingface.internals import LOOP_METHODS, OpenTrainer, model_of
from shoal.trainers.sharding.replica import Replica

OWN_LOOP = "This Trainer has a training loop of its own, in which Shoal cannot deal the samples"
_ONLY_FSDP = "A Trainer's model can be sharded only by FSDP2, and this one has another kind of parallelism"


def not_resizable(reason: str) -> ValueError:
    return ValueError(
        f"{reason}. To run at a fixed size, use the Trainer without elastic(), and {FIXED_SIZE_ADVICE}"
    )


@contextmanager
def as_the_trainers() -> Iterator[None]:
    """Gives the advice for a `Trainer` in the place of that for a `Loop`."""
    try:
        yield
    except arguments.NotResizable as refusal:
        raise not_resizable(refusal.reason) from None


def asks_for_sharding(trainer: Trainer) -> bool:
    return bool(trainer.args.fsdp) or (trainer.model is not None and arguments.is_sharded(trainer.model))


def check_arguments(trainer: Trainer) -> None:
    """Call this before there is an accelerator, which would already set some of these up."""
    args, optim = trainer.args, OptimizerNames(trainer.args.optim).value
    overridden = {
        name
        for kind in type(trainer).__mro__
        if kind not in (OpenTrainer, Trainer)
        for name in LOOP_METHODS
        if name in vars(kind)
    }
    _refuse_any(
        {
            "DeepSpeed cannot be resized, since no worker holds all of its state": args.deepspeed,
            "A parallelism_config spreads each batch over a fixed set of workers": args.parallelism_config,
            "auto_find_batch_size would give each worker another batch": args.auto_find_batch_size,
            f"optim={optim!r} steps before gradients can be averaged": any(
                word in optim for word in ("lomo", "layerwise")
            ),
            f"{OWN_LOOP}: it overrides {' and '.join(sorted(overridden))}": overridden,
        }
    )
    _check_fsdp(trainer)


def _check_fsdp(trainer: Trainer) -> None:
    args, settings = trainer.args, read_worker_settings()
    options = args.fsdp_plugin_args or {}
    loaded = getattr(getattr(trainer.model, "config", None), "distributed_config", None)
    sharded = asks_for_sharding(trainer)
    if settings and settings.sharded and settings.size > 1 and not sharded:
        raise ValueError(
            "The job has `workers.sharded`, and its model is not sharded. Give the TrainingArguments "
            "fsdp=True, or call fully_shard on the model before making the Trainer"
        )
    _refuse_any(
        {
            "FSDP that accelerate's variables turn on cannot be resized, though fsdp=True can": (
                os.environ.get("ACCELERATE_USE_FSDP", "").lower() in ("1", "true")
            ),
            "XLA's FSDP cannot be resized": args.fsdp and not options,
            "FSDP1 cannot be resized, though fsdp_config's version 2 can": options.get("fsdp_version") == 1,
            "FSDP's cpu_offload cannot be resized, since workers exchange shards that are on their devices": (
                options.get("cpu_offload")
            ),
            _ONLY_FSDP: any(getattr(loaded, f"{kind}_size", 1) > 1 for kind in ("tp", "pp", "ep")),
            arguments.NEEDS_SHARDED_BLOCKS: sharded and settings and not settings.sharded,
            f"This process is one of {args.world_size} that a launcher has joined together, without FSDP": (
                args.world_size > 1 and not sharded
            ),
        }
    )


def check_model(trainer: Trainer) -> None:
    """accelerate's own variables and state can turn DeepSpeed and FSDP on."""
    with as_the_trainers():
        arguments.plain_model(model_of(trainer))
    _refuse_any(
        {
            "A model that accelerate shards cannot be resized": (
                trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled
            ),
            "Each worker has one device, and this model's device_map uses others": trainer.is_model_parallel,
        }
    )


def check_before_sharding(trainer: Trainer) -> None:
    if trainer.optimizer is not None:
        raise ValueError(
            "FSDP replaces the model's parameters, and this Trainer already has an optimiser for the old "
            "ones. Pass optimizer_cls_and_kwargs, or call fully_shard yourself before making the optimiser"
        )
    _refuse_any({"Shoal cannot shard a quantised model": getattr(trainer.model, "hf_quantizer", None)})


def check_sharded(trainer: Trainer, replica: Replica) -> None:
    _refuse_any(
        {
            _ONLY_FSDP: replica.parts < replica.workers,
            "transformers' Adafactor cannot step sharded parameters": (
                trainer.args.optim == OptimizerNames.ADAFACTOR
                and not (trainer.optimizer or trainer.optimizer_cls_and_kwargs)
            ),
            "bf16_full_eval and fp16_full_eval cannot convert a sharded model": (
                trainer.args.bf16_full_eval or trainer.args.fp16_full_eval
            ),
        }
    )


def check_resuming_sharded(trainer: Trainer, checkpoint: object) -> None:
    """A script may look for a checkpoint of its job's own, which Shoal's then takes the place of."""
    own = (
        checkpoint is True
        or Path(str(checkpoint)).resolve().parent == Path(str(trainer.args.output_dir)).resolve()
    )
    if not (own and read_worker_settings()):
        raise not_resizable(
            "resume_from_checkpoint cannot load a sharded model and its optimiser, though from_pretrained "
            "can start from a checkpoint's weights"
        )


def _refuse_any(findings: dict[str, object]) -> None:
    for reason, found in findings.items():
        if found:
            raise not_resizable(reason)
