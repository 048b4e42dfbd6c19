"""Refuses what a `Trainer` can do and an elastic job cannot, and says how to run it at a fixed size."""

from transformers import Trainer
from transformers.training_args import OptimizerNames

from shoal.spec import FIXED_SIZE_ADVICE
from shoal.trainers.huggingface.internals import LOOP_METHODS, OpenTrainer, model_of

OWN_LOOP = "This Trainer has a training loop of its own, in which Shoal cannot deal the samples"


def not_resizable(reason: str) -> ValueError:
    return ValueError(
        f"{reason}. To run at a fixed size, use the Trainer without elastic(), and {FIXED_SIZE_ADVICE}"
    )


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
            "FSDP cannot be resized, since no worker holds the whole model": args.fsdp,
            "A parallelism_config spreads each batch over a fixed set of workers": args.parallelism_config,
            "auto_find_batch_size would give each worker another batch": args.auto_find_batch_size,
            f"optim={optim!r} steps before gradients can be averaged": any(
                word in optim for word in ("lomo", "layerwise")
            ),
            f"This process is one of {args.world_size} that a launcher has joined together": args.world_size
            > 1,
            f"{OWN_LOOP}: it overrides {' and '.join(sorted(overridden))}": overridden,
        }
    )


def check_model(trainer: Trainer) -> None:
    """accelerate's own variables can turn DeepSpeed and FSDP on, and a model can come sharded."""
    sharded = any(type(parameter).__name__ == "DTensor" for parameter in model_of(trainer).parameters())
    _refuse_any(
        {
            "A sharded model cannot be resized, since no worker holds all of it": (
                sharded or trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled
            ),
            "Each worker has one device, and this model's device_map uses others": trainer.is_model_parallel,
        }
    )


def _refuse_any(findings: dict[str, object]) -> None:
    for reason, found in findings.items():
        if found:
            raise not_resizable(reason)
