"""The ledger for data of a known length. A position is a place in the epoch's order."""

from shoal.protocol.ledger.base import Ledger
from shoal.protocol.progress import Budget, Progress
from shoal.protocol.spans import count


class IndexedLedger(Ledger):
    def __init__(self, budget: Budget, progress: Progress | None) -> None:
        super().__init__(budget, progress)
        if progress is None:
            self.pending = [(0, self.epoch_end)]
        elif progress.steps is None:
            self._count_steps_so_far()

    @property
    def done(self) -> bool:
        return self.epoch >= self.epochs

    @property
    def left_batches_out(self) -> bool:
        return self.samples < self.total

    def next_epoch(self) -> None:
        super().next_epoch()
        self.pending = [(0, self.epoch_end)]

    @property
    def epoch_end(self) -> int:
        """The size of this epoch. The last may be a partial one."""
        left = self.total - self.epoch * self.epoch_size
        return left if 0 < left < self.epoch_size else self.epoch_size

    def _count_steps_so_far(self) -> None:
        """For a checkpoint of Shoal 0.1.0, which has only samples."""
        self._samples_before = self.samples - (self.epoch_end - count(self.pending))
        epochs, rest = divmod(self._samples_before, self.epoch_size)
        batch_size = self.budget.batch_size
        self._steps_before = epochs * -(-self.epoch_size // batch_size) + -(-rest // batch_size)
        self.committed_step = self.dealt_step
