"""A job's stop rule, as functions from the verdicts so far to the next."""

import math
from dataclasses import replace

from shoal.protocol.progress import Budget, Verdicts
from shoal.service.coordinator.control import MetricPoint
from shoal.spec import StopRule


def counts_epochs(budget: Budget) -> bool:
    """Whether patience is in epochs. A run of one epoch, or one that never names epochs, counts values."""
    return (budget.unit == "epochs" or bool(budget.steps_per_epoch)) and budget.epochs > 1


def after_value(
    rule: StopRule, verdicts: Verdicts, point: MetricPoint, *, by_epochs: bool, target_only: bool
) -> Verdicts:
    # A value at position 0 is from before training. A second at one position is the same value again.
    if point.name != rule.metric or verdicts.stop_reason or point.samples in (0, verdicts.judged_at):
        return verdicts
    score = rule.score(point.value) if math.isfinite(point.value) else -math.inf
    if rule.target is not None and score >= rule.score(rule.target):
        reason = f"{point.name} reached {point.value:.6g}, and its target was {rule.target:g}"
        return replace(verdicts, stop_reason=reason)
    if target_only:
        return verdicts
    improved = score > (-math.inf if verdicts.best_score is None else verdicts.best_score + rule.min_delta)
    verdicts = replace(
        verdicts, judged_at=point.samples, best_score=score if improved else verdicts.best_score
    )
    if by_epochs:
        return replace(verdicts, epoch_improved=improved or bool(verdicts.epoch_improved))
    return _count(rule, verdicts, improved, "values")


def after_epoch(rule: StopRule, verdicts: Verdicts) -> Verdicts:
    """An epoch without a value says nothing either way."""
    if verdicts.epoch_improved is None or verdicts.stop_reason:
        return verdicts
    return _count(rule, replace(verdicts, epoch_improved=None), verdicts.epoch_improved, "epochs")


def _count(rule: StopRule, verdicts: Verdicts, improved: bool, unit: str) -> Verdicts:
    stale = 0 if improved else verdicts.stale + 1
    spent = rule.patience and stale >= rule.patience
    reason = f"{rule.metric} has not improved for {stale} {unit}" if spent else None
    return replace(verdicts, stale=stale, stop_reason=reason)
