"""Warnings for the owner of a job that cannot do as its spec says."""

from collections.abc import Iterator

from shoal.protocol.progress import BatchOrder, Budget
from shoal.service.coordinator.boundary.best_weights import BestWeights
from shoal.service.coordinator.metrics import stop_rule
from shoal.service.coordinator.metrics.curves import LOSS
from shoal.service.coordinator.state import TrainingState
from shoal.spec import JobSpec
from shoal.text import counted

IDLE_WORKERS = "BatchNorm1d needs two samples on a worker, so some workers get none. Ask for fewer workers."


def too_few_batches(batches: int) -> str:
    return (
        f"A step has work for only {counted(batches, 'worker')}, because this script's loss needs each "
        "per-device batch whole. Lower workers.max, or use a smaller batch with more accumulation."
    )


def orders_differ(pass_number: int) -> str:
    return (
        f"The sampler gave different orders for pass {pass_number} on two workers, or before and after a "
        "restart. Seed any generator of its own, and change its weights only between passes, alike everywhere"
    )


def at_start(spec: JobSpec, budget: Budget) -> Iterator[str]:
    bounds = spec.adaptive_batch
    if bounds and isinstance(budget.order, BatchOrder):
        yield "adaptive_batch has no effect, because the script's batch_sampler decides each batch."
    elif bounds and bounds.effective_samples and (least := bounds.min or bounds.max) < budget.batch_size:
        yield (
            f"adaptive_batch allows a batch of {least}, but with effective_samples the batch never "
            f"falls below the script's {budget.batch_size}. Lower the script's batch instead."
        )
    rule, best = spec.stop, spec.checkpoints.best
    if rule and rule.patience and stop_rule.counts_epochs(budget) and budget.epochs <= rule.patience:
        yield (
            f"stop.patience is {rule.patience} epochs and the job has only {budget.epochs}, so it cannot "
            "end training. With a budget in steps and no steps_per_epoch, patience counts values."
        )
    for field, goal in (
        ("stop.patience", rule if rule and rule.patience else None),
        ("checkpoints.best", best),
    ):
        if goal and goal.metric == LOSS and budget.epochs == 1:
            yield (
                f"{field} judges the loop's own loss only at the end of an epoch, and this job has one. "
                "It works only if the script reports `loss` itself."
            )


def at_end(spec: JobSpec, state: TrainingState, best: BestWeights) -> Iterator[str]:
    if warning := best.warning_if_lost():
        yield warning
    if not (reported := list(state.curves.latest)) or spec.check:
        return
    names = ", ".join(reported[:10])
    rule, goal = spec.stop, spec.checkpoints.best
    if rule and rule.metric not in reported and not state.verdicts.judged_at:
        yield f"The stop rule had nothing to judge: the script reported {names}, but not {rule.metric}."
    if goal and best.score is None:
        yield f"There is no best checkpoint: the leader reported {names}, but no finite {goal.metric}."
