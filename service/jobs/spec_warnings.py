"""Settings that a spec may have, but that will not do what their author expects."""

from collections.abc import Iterator

from pydantic import BaseModel

from shoal.recipes import RECIPE_METRICS
from shoal.spec import JobSpec
from shoal.sync_spec import Sync

_NEED_A_LOOP = ("sync", "checkpoints", "adaptive_batch")
_NEED_LOCAL_STEPS = ("outer", "overlap", "fragments", "compression", "balance", "staleness", "correct_adam")
_NEED_TWO_BLOCKS = ("overlap", "fragments", "compression", "balance", "staleness")


def find(spec: JobSpec) -> list[str]:
    """A sentence for each such setting. A default is never warned of, since copied specs spell those out."""
    return [*_about_fixed_size(spec), *_about_sync(spec), *_about_metrics(spec), *_about_recipe(spec)]


def _about_fixed_size(spec: JobSpec) -> Iterator[str]:
    if spec.elastic:
        if spec.resumable:
            yield (
                "`resumable` does nothing in an elastic job, whose workers can be taken back already. "
                "For a script without a Loop, set `elastic: false`."
            )
        return
    if spec.command and not spec.workers.sharded:  # A recipe has a Loop, and `sharded` is for one.
        for name in _changed(spec, *_NEED_A_LOOP):
            yield (
                f"`{name}` does nothing unless the script trains through a Loop, "
                "and `elastic: false` is for scripts that do not."
            )
    if spec.workers.max > spec.workers.min:
        yield "`workers.max` does nothing with `elastic: false`: the job runs at `workers.min`."
    if (spec.workers.per_block or spec.workers.min) < spec.workers.min:
        yield "`workers.per_block` does nothing with `elastic: false`: all workers are one block."


def _about_sync(spec: JobSpec) -> Iterator[str]:
    if spec.federated:  # It is refused whatever would do nothing.
        return
    sync, one_block = spec.sync, not spec.elastic or spec.workers.max == spec.workers.per_replica
    for name, cause in _unused_sync_fields(sync, one_block=one_block).items():
        if _changed(sync, name) and getattr(sync, name) is not False:
            yield f"`sync.{name}` does nothing {cause}."


def _unused_sync_fields(sync: Sync, *, one_block: bool) -> dict[str, str]:
    """The fields that would have no effect, each with the cause."""
    unused: dict[str, str] = {}
    round_steps, lengthens = sync.local_steps * sync.block_rounds, sync.auto or sync.qsr_alpha is not None
    if round_steps == 1 and not lengthens:
        cause = "in exact training: raise `sync.local_steps` or `sync.block_rounds`, or set `sync.auto`"
        unused |= dict.fromkeys(_NEED_LOCAL_STEPS, cause)
    elif sync.warmup == 1:
        cause = "while `sync.warmup` is 1, which is the share of training that is exact"
        unused |= dict.fromkeys(
            (*_NEED_LOCAL_STEPS, "local_steps", "block_rounds", "auto", "qsr_alpha"), cause
        )
    elif round_steps >= sync.max_period:
        cause = "while the periods already make a round of `sync.max_period` steps"
        unused |= dict.fromkeys(("auto", "qsr_alpha"), cause)
    # `sync: auto` sets them for whatever size the job has. Otherwise no other periods would help.
    if one_block and not sync.auto:
        unused |= dict.fromkeys(_NEED_TWO_BLOCKS, "in a job of one block, since it acts between blocks")
    if not (lengthens or sync.fragments):
        unused["max_period"] = "without `sync.auto`, `sync.qsr_alpha` or `sync.fragments`"
    for name, compression in (("density", "topk"), ("rank", "powersgd")):
        if sync.compression != compression:
            unused[name] = f"unless `sync.compression` is `{compression}`"
    return unused


def _about_metrics(spec: JobSpec) -> Iterator[str]:
    reported = RECIPE_METRICS.get(spec.recipe or "")
    for name, goal in (("stop", spec.stop), ("checkpoints.best", spec.checkpoints.best)):
        if goal and reported and goal.metric not in reported:
            yield f"`{name}` does nothing: the recipe reports {' and '.join(reported)}, not {goal.metric!r}."
        elif goal and goal.metric.lower().endswith("accuracy") and goal.mode == "min":
            yield f"`{name}` takes a lower {goal.metric} to be better: set `{name}.mode` to `max`."


def _about_recipe(spec: JobSpec) -> Iterator[str]:
    if spec.recipe != "image-classification":
        return
    params = spec.params
    if "depth" in params and params.get("model", "cnn") not in ("cnn", "mlp"):
        yield "`params.depth` does nothing unless `params.model` is `cnn` or `mlp`."
    if "momentum" in params and params.get("optimizer", "sgd") not in ("sgd", "lars"):
        yield "`params.momentum` does nothing unless `params.optimizer` is `sgd` or `lars`."
    if "base_batch_size" in params and params.get("lr_scaling", "none") == "none":
        yield "`params.base_batch_size` does nothing without `params.lr_scaling`."


def _changed(section: BaseModel, *names: str) -> list[str]:
    """Those of the named fields whose values are not the defaults."""
    fields = type(section).model_fields
    return [
        name
        for name in names
        if getattr(section, name) != fields[name].get_default(call_default_factory=True)
    ]
