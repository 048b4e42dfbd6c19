"""What `--check` runs: a few rounds of each kind that the job will meet, around a save and a restore."""

from dataclasses import dataclass, replace

from shoal.protocol.messages import Fragments, RoundPlan
from shoal.protocol.progress import Budget
from shoal.spec import JobSpec

_ROUNDS_BEFORE_RESTORE, _ROUNDS = 3, 5


@dataclass
class CheckPlan:
    spec: JobSpec
    restored: bool = False

    def plan(self, budget: Budget, dealt: int, workers: int) -> RoundPlan:
        """Each worker gets the share, and so needs the memory, that it will at the job's smallest size."""
        sync, batch_size = self.spec.sync, -(-budget.batch_size // self.spec.workers.min) * max(1, workers)
        lengthens = sync.auto or sync.qsr_alpha
        if dealt == 0 and (sync.warmup or lengthens):
            return RoundPlan(batch_size)
        plan = RoundPlan(batch_size, min(sync.local_steps, 2), 2 if lengthens else min(sync.block_rounds, 2))
        if plan.steps == 1:
            return plan
        # Of what `auto` may choose, overlap takes the most memory.
        fragments = Fragments(sync.fragments, 1, 2) if isinstance(sync.fragments, int) else None
        compression = "qsgd8" if sync.compression == "auto" else sync.compression
        overlap = bool(sync.overlap) and not fragments
        return replace(plan, overlap=overlap, compression=compression, fragments=fragments)

    def restore_due(self, dealt: int, *, over: bool) -> bool:
        return not self.restored and (over or dealt >= _ROUNDS_BEFORE_RESTORE)

    def complete(self, dealt: int) -> bool:
        return self.restored and dealt >= _ROUNDS
