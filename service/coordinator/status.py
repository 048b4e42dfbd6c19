"""Describes a job's training and its blocks for the control plane."""

from shoal.protocol.ledger import EffectiveLedger
from shoal.service.coordinator.block import BlockHandle
from shoal.service.coordinator.control import BlockState, BlockStatus, TrainingStatus
from shoal.service.coordinator.training import Phase, TrainingController


def training_status(training: TrainingController) -> TrainingStatus:
    ledger, rounds, pacing = training.state.ledger, training.rounds, training.pacing
    plan = rounds.open[0].plan if rounds.open else training.next_plan()
    return TrainingStatus(
        samples=ledger.samples,
        total_samples=ledger.total,
        dataset_size=ledger.epoch_size,
        epoch=min(ledger.epoch, ledger.epochs - 1) if ledger.epochs else ledger.epoch,
        epochs=ledger.epochs,
        base_batch_size=ledger.budget.batch_size,
        batch_size=plan.batch_size,
        local_steps=plan.local_steps,
        block_rounds=plan.block_rounds,
        overlap=plan.overlap,
        fragments=plan.fragments.count if plan.fragments else None,
        compression=plan.compression,
        samples_per_s=pacing.samples_per_s if rounds.members and not training.waiting.reason else None,
        noise_scale=pacing.noise_scale,
        holding=training.waiting.reason,
        finishing=training.phase is Phase.FINISHING,
        time_s=dict(pacing.time_s),
        sent_bytes=pacing.sent_bytes,
        raw_samples=ledger.raw_samples if isinstance(ledger, EffectiveLedger) else None,
    )


def block_status(block: BlockHandle, training: TrainingController | None) -> BlockStatus:
    pids = {rank: one.pid for rank, one in (block.supervisors | block.workers).items()}
    state: BlockState
    if block.out:
        state, working = "ended" if block.ended else "ending", block.out == "finishing" and not block.ended
    elif training and block in training.rounds.members:
        state, working = "training", True
    else:
        installing = any(one.started_at is None for one in block.supervisors.values())
        state = "ready" if block.ready else "starting"
        working = len(pids) == block.size and not (installing or (training and training.rounds.dealt))
    by_rank = [pid for _, pid in sorted(pids.items())]
    ending = block.ending()
    fault = block.fault if ending == "lost" else None
    return BlockStatus(block.name, state, by_rank, working, ending, block.cause, block.notice, fault)
