"""How much a job is to train, and how far it has come. Checkpoints store `Progress` and `Verdicts`."""

from dataclasses import dataclass

Span = tuple[int, int]
"""A half-open range of positions in an epoch. The worker's source of samples says what is at a position."""


@dataclass(frozen=True)
class Budget:
    """The training that a script declares."""

    dataset_size: int
    batch_size: int
    samples: int
    """The total over all epochs. The last epoch may be a partial one."""
    in_epochs: bool = True
    """Whether the script gave its budget in epochs, and not in steps or samples."""
    batch_norm: bool = False
    """Whether the model has BatchNorm, which may be unable to train on a lone sample."""
    batch_norm_1d: bool = False
    """Whether the model has BatchNorm1d, which nearly always fails on a lone sample."""

    @property
    def epochs(self) -> int:
        return -(-self.samples // self.dataset_size)


@dataclass(frozen=True)
class Progress:
    """The ledger as of a commit."""

    epoch: int
    samples: int
    dataset_size: int
    pending: list[Span]


@dataclass(frozen=True)
class Verdicts:
    """What the stop rule and the checks for divergence have found so far. A restore rolls these back too."""

    stop_reason: str | None = None
    best_score: float | None = None
    """The best value of the stop rule's metric, signed so that higher is better."""
    stale: int = 0
    """The number of epochs, or of values, since the last improvement."""
    epoch_improved: bool | None = None
    """None until this epoch has had a value."""
    judged_at: int = 0
    """The position of the last value that was judged."""
    skipped_samples: int = 0
    """The number of samples in steps whose gradient was not finite."""
