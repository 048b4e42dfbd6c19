"""The ledger of samples: which are committed, which are leased, and which are still to be dealt."""

from shoal.protocol.progress import Budget, Progress, Span


def count(spans: list[Span]) -> int:
    return sum(end - start for start, end in spans)


def cut(spans: list[Span], samples: int) -> tuple[list[Span], list[Span]]:
    """The first so many samples, and the rest."""
    head: list[Span] = []
    for index, (start, end) in enumerate(spans):
        if samples < end - start:
            if samples:
                head.append((start, start + samples))
            return head, [(start + samples, end), *spans[index + 1 :]]
        head.append((start, end))
        samples -= end - start
    return head, []


def share(spans: list[Span], parts: int) -> list[list[Span]]:
    """Consecutive parts whose sizes differ by one at most, the larger ones first."""
    size, extra = divmod(count(spans), parts)
    shares = []
    for index in range(parts):
        part, spans = cut(spans, size + (index < extra))
        shares.append(part)
    return shares


class Ledger:
    """Each sample of the epoch is in one place: pending, leased or committed."""

    def __init__(self, budget: Budget, progress: Progress | None = None) -> None:
        self.budget = budget
        self.epoch = progress.epoch if progress else 0
        self.samples = progress.samples if progress else 0
        self.pending = list(progress.pending) if progress else [(0, self.epoch_size)]
        self.leased = 0

    @property
    def total(self) -> int:
        return self.budget.samples

    @property
    def position(self) -> int:
        """Where the job will stand once all that is leased has been committed."""
        return self.samples + self.leased

    @property
    def done(self) -> bool:
        return self.epoch >= self.budget.epochs

    @property
    def epoch_size(self) -> int:
        size = self.budget.dataset_size
        left = self.total - self.epoch * size
        return left if 0 < left < size else size

    def lease(self, samples: int) -> list[Span]:
        spans, self.pending = cut(self.pending, samples)
        self.leased += count(spans)
        return spans

    def give_back(self, spans: list[Span]) -> None:
        self.leased -= count(spans)
        merged: list[Span] = []
        for start, end in sorted(self.pending + spans):
            if merged and merged[-1][1] == start:
                start = merged.pop()[0]
            merged.append((start, end))
        self.pending = merged

    def commit(self, samples: int) -> None:
        self.leased -= samples
        self.samples += samples

    def next_epoch(self) -> None:
        self.epoch += 1
        self.pending = [(0, self.epoch_size)]

    def progress(self) -> Progress:
        """The ledger to store with a checkpoint, which is taken while nothing is leased."""
        return Progress(self.epoch, self.samples, self.budget.dataset_size, list(self.pending))
