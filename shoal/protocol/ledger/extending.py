"""Moves a checkpoint's place in the data into another budget, for a job that continues an earlier one.

A budget can end within an epoch, which the ledger then closes. Under a larger budget that epoch is opened
again, so that the samples go on in the order of a job that had the larger budget from the start.
"""

from dataclasses import replace

from shoal.protocol.ledger import ledger_for
from shoal.protocol.progress import Budget, Progress, SiteOrder
from shoal.protocol.spans import merged


def extended(progress: Progress, earlier_total: int, budget: Budget) -> Progress:
    """`earlier_total` is the budget, in samples, under which the checkpoint was saved."""
    if isinstance(budget.order, SiteOrder):  # Its epochs are rounds, which are always whole.
        return progress
    if budget.order:
        return _in_stream(progress, budget)
    return progress if budget.samples == earlier_total else _by_index(progress, earlier_total, budget)


def _by_index(progress: Progress, earlier_total: int, budget: Budget) -> Progress:
    earlier = replace(budget, length=earlier_total, unit="samples")
    progress, size = ledger_for(earlier, progress).progress(), budget.epoch_size
    last_epoch, last_end = divmod(earlier_total, size)
    if last_end and progress.epoch > last_epoch and budget.samples > earlier_total:
        start = progress.samples - last_end, (progress.steps or 0) - last_end // budget.batch_size
        # With effective samples, what is pending runs on beyond the epoch, and counts from its start.
        pending = [(first + size, end + size) for first, end in progress.pending if progress.effective]
        progress = replace(progress, epoch=last_epoch, pending=pending, epoch_start=start)
    if progress.effective:
        return progress
    left_out = [(last_end, size)] if last_end and progress.epoch == last_epoch else []
    left = budget.samples - progress.epoch * size
    pending = [(first, min(end, left)) for first, end in merged(progress.pending + left_out) if first < left]
    if not pending and budget.samples <= progress.samples:
        return replace(progress, epoch=max(progress.epoch, budget.epochs), pending=[])
    return replace(progress, pending=pending)


def _in_stream(progress: Progress, budget: Budget) -> Progress:
    stream = replace(progress.stream, done=False, unfinished=None)
    if not progress.stream.done:
        return progress
    if last := progress.stream.unfinished:
        within = replace(stream, unopened=last.unopened, open=last.open, queued=last.queued)
        reopened = replace(progress, epoch=progress.epoch - 1, epoch_start=last.start, stream=within)
        if _has_more(reopened, budget):
            return reopened
    next_epoch = replace(progress, stream=stream)
    return next_epoch if _has_more(next_epoch, budget) else progress


def _has_more(progress: Progress, budget: Budget) -> bool:
    counts_epochs = budget.unit == "epochs" or (budget.unit == "steps" and budget.steps_per_epoch)
    return not (counts_epochs and progress.epoch >= budget.epochs) and ledger_for(budget, progress).has_more
