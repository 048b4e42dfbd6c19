"""What all forms of the ledger share."""

from abc import ABC, abstractmethod

from shoal.protocol.progress import Budget, Progress, Span
from shoal.protocol.spans import count, cut, merged


class Ledger(ABC):
    """Each sample of the epoch is in one place: pending, leased, committed, or still to be scouted."""

    failure: str | None = None
    """Why the data cannot be trained on."""

    def __init__(self, budget: Budget, progress: Progress | None) -> None:
        progress = progress or Progress(0, 0, budget.dataset_size, [], steps=0)
        self.budget = budget
        self.epoch = progress.epoch
        self.samples = progress.samples
        self.committed_step = progress.steps or 0
        """The job's `global_step`, as of the last commit."""
        self.pending = list(progress.pending)
        """In the order in which they will be dealt."""
        self.leased = 0
        self._samples_before, self._steps_before = progress.epoch_start

    # The job's size. For a stream these may be estimates, and are 0 while there is none.

    @property
    def total(self) -> int:
        return self.budget.samples

    @property
    def epochs(self) -> int:
        return self.budget.epochs

    @property
    def epoch_size(self) -> int:
        return self.budget.epoch_size

    # Where the job stands.

    @property
    def raw_samples(self) -> int:
        """The samples that have been trained on. It is more than `samples` if those are effective ones."""
        return self.samples

    @property
    def position(self) -> int:
        """Where the job will stand once all that is leased has been committed."""
        return self.samples + self.leased

    @property
    def dealt_step(self) -> int:
        """The `global_step` at that position: a step for each batch's worth, and one for a short last batch.

        It falls when samples are given back. `committed_step` does not.
        """
        full, rest = divmod(self._dealt, self.budget.batch_size)
        return self._steps_before + full + bool(rest and not self.has_more)

    @property
    def has_more(self) -> bool:
        """Whether the epoch has samples left to deal."""
        return bool(self.pending)

    @property
    def dealable(self) -> int:
        """How many samples the epoch can certainly deal without more scouting."""
        return count(self.pending)

    @property
    @abstractmethod
    def done(self) -> bool: ...

    @property
    @abstractmethod
    def left_batches_out(self) -> bool:
        """Once it is done: whether the script broke out of an epoch."""

    @property
    def _dealt(self) -> int:
        return self.position - self._samples_before

    # Scouting. A stream's samples can be dealt only once workers have found that they exist.

    def prepare(self, steps: int, batch_size: int, workers: int) -> list[list[Span]]:
        """Gets a round's samples ready. Returns nothing, or else what each worker must first scout."""
        return []

    def note_scouted(self, asked: list[Span], reached: list[int]) -> None:  # noqa: B027
        """`reached` has, for each span, its end or else the end of its segment."""

    @property
    def open_segments(self) -> list[int]:
        """The shards that samples may still be dealt from."""
        return []

    # Dealing.

    def lease(self, samples: int) -> list[Span]:
        """Takes the next step's samples."""
        spans, self.pending = self._next_step(self._step_size(samples))
        self.leased += count(spans)
        return spans

    def _next_step(self, size: int) -> tuple[list[Span], list[Span]]:
        """A step's samples, and what is then still pending."""
        return cut(self.pending, size)

    def _step_size(self, wanted: int) -> int:
        """Samples that are dealt again shift the batches, which must not leave BatchNorm a batch of one."""
        budget = self.budget
        if not budget.batch_norm or budget.batch_size == 1:
            return max(1, wanted)
        size, left = max(2, wanted), count(self.pending)
        return size + (left == size + 1 and (self._dealt + left) % budget.batch_size != 1)

    def give_back(self, spans: list[Span]) -> None:
        self.leased -= count(spans)
        self.pending = self._requeued(spans)

    def _requeued(self, spans: list[Span]) -> list[Span]:
        return merged(self.pending + spans)

    def commit(self, samples: int, global_step: int) -> None:
        self.leased -= samples
        self.samples += self._count_committed(samples)
        self.committed_step = max(self.committed_step, global_step)

    def _count_committed(self, samples: int) -> int:
        """Returns what these samples count towards the budget."""
        return samples

    def next_epoch(self) -> None:
        self.epoch += 1
        self._samples_before, self._steps_before = self.samples, self.committed_step

    def progress(self) -> Progress:
        """The ledger to store with a checkpoint, which is taken while nothing is leased."""
        start = (self._samples_before, self._steps_before)
        return Progress(
            self.epoch, self.samples, self.budget.dataset_size, list(self.pending), self.committed_step, start
        )
