"""What the ledgers of shards and of a batch sampler share: samples are queued as workers find them."""

import math
from abc import abstractmethod
from dataclasses import replace

from shoal.protocol.ledger.base import Ledger
from shoal.protocol.progress import Budget, Progress, Span, StreamProgress, UnfinishedEpoch
from shoal.protocol.spans import PASS, count, cut

SCOUTED_STEPS = 16
"""Workers scout at least this far ahead, so that few rounds wait for it."""


class StreamLedger(Ledger):
    """`pending` holds one round's steps and one more, so the epoch's end is known when it is dealt.

    An epoch is a pass over the data, unless `steps_per_epoch` is given. The passes then follow one another
    with no gap.
    """

    def __init__(self, budget: Budget, progress: Progress | None) -> None:
        super().__init__(budget, progress)
        self._stream = progress.stream if progress else StreamProgress()
        self._pass_over = False

    @property
    def total(self) -> int:
        if self.done and not self.left_batches_out:
            return self.samples
        return self._expected_total and max(self._expected_total, self._least_samples)

    @property
    def epochs(self) -> int:
        if self.done:
            return self.epoch
        return self._most_epochs or (
            self.epoch_size and max(self.epoch + 1, -(-self.total // self.epoch_size))
        )

    @property
    def has_more(self) -> bool:
        return bool(self.pending) or self._can_queue

    @property
    def done(self) -> bool:
        return self._stream.done

    @property
    def left_batches_out(self) -> bool:
        return self._stream.left_batches_out

    def prepare(self, steps: int, batch_size: int, workers: int) -> list[list[Span]]:
        while self._can_queue and not self.failure and not self._holds_more_than(steps, batch_size):
            if not self._queue_step():
                return self._to_scout(max(SCOUTED_STEPS, steps + 1), workers)
        if self._pass_over and not (self.pending or self._dealt):
            self._fail_as_empty()
        return []

    def next_epoch(self) -> None:
        stream, fruitless = self._stream, not self._dealt
        start = self._samples_before, self._steps_before
        ran_out = not (self.has_more or self._pass_over)  # Of room in the budget, and not of data.
        last = UnfinishedEpoch(stream.unopened, stream.open, stream.queued, start) if ran_out else None
        stream = replace(stream, left_batches_out=stream.left_batches_out or self.has_more, queued=0)
        super().next_epoch()
        if not self._passes_run_on:
            stream, self.pending = replace(stream, unopened=self.epoch * PASS, open=[]), []
        self._stream, self._pass_over = stream, False
        self._carry_over()
        # A script that breaks out of every epoch at once would never spend a budget of steps.
        over = self.epoch >= self._most_epochs if self._most_epochs else fruitless or not self.has_more
        self._stream = replace(self._stream, done=over, unfinished=last if over else None)

    def progress(self) -> Progress:
        return replace(super().progress(), stream=self._stream)

    @property
    def _passes_run_on(self) -> bool:
        """Whether one pass follows another with no gap, wherever the epochs end."""
        return bool(self.budget.steps_per_epoch)

    @property
    def _most_epochs(self) -> int:
        """The number of epochs, if the script has fixed it."""
        return self.budget.epochs if self.budget.unit == "epochs" or self.budget.steps_per_epoch else 0

    @property
    def _expected_total(self) -> int:
        return self.budget.samples

    @property
    def _queued_samples(self) -> int:
        return self.position + count(self.pending)

    @property
    def _least_samples(self) -> int:
        """The position that the job is already known to reach."""
        return self._queued_samples + self._can_queue

    @property
    def _can_queue(self) -> bool:
        return not self._pass_over and self._room() > 0

    def _room(self) -> float:
        """How many more samples this epoch may queue."""
        return math.inf if self.budget.unit == "epochs" else self.budget.samples - self._queued_samples

    def _carry_over(self) -> None:
        """What an epoch that was cut short had queued begins the next, as far as that has room."""
        self.pending = cut(self.pending, int(count(self.pending) + min(0, self._room())))[0]

    def _fail_as_empty(self) -> None:
        self.failure = "The data set is empty"

    @abstractmethod
    def _holds_more_than(self, steps: int, batch_size: int) -> bool:
        """Whether `pending` would outlast such a round."""

    @abstractmethod
    def _queue_step(self) -> bool:
        """Queues the next step's samples, or notes that there are none. False if only scouting can tell."""

    @abstractmethod
    def _to_scout(self, steps: int, workers: int) -> list[list[Span]]: ...
