"""How much a job is to train, and how far it has come. Checkpoints store `Progress` and `Verdicts`."""

from dataclasses import dataclass, field
from typing import Literal

from shoal.spec import Federated

Span = tuple[int, int]
"""A half-open range of positions in an epoch. The worker's source of samples says what is at a position."""


@dataclass(frozen=True)
class ShardOrder:
    """The data is a stream, in shards whose lengths are found by reading them."""

    shards: int
    interleave: int
    """How many shards each batch takes samples from."""
    drop_last: bool = False


@dataclass(frozen=True)
class BatchOrder:
    """A batch sampler decides each batch. The budget's sizes are then those of a typical pass and batch."""

    batches: int


@dataclass(frozen=True)
class SiteOrder:
    """The job is federated. The budget's sizes are then those of this site's own data."""

    site: str
    seed: int
    """It draws each round's sites."""
    federated: Federated


@dataclass(frozen=True)
class Budget:
    """The training that a script declares. A size of 0 is one that only reading the data can tell."""

    dataset_size: int
    """The samples in one pass over the data."""
    batch_size: int
    length: int
    unit: Literal["samples", "steps", "epochs"] = "samples"
    steps_per_epoch: int | None = None
    """Without it, an epoch is a pass."""
    order: ShardOrder | BatchOrder | SiteOrder | None = None
    optimizers: int = 1
    batch_norm: bool = False
    """Whether the model has BatchNorm, which may be unable to train on a lone sample."""
    batch_norm_1d: bool = False
    """Whether the model has BatchNorm1d, which nearly always fails on a lone sample."""
    adam: bool = False
    """Whether an optimiser is Adam or AdamW, for which the default `sync` differs."""
    grain: int = 1
    """Workers share a batch in runs of this many samples, for a loss that cannot be cut finer."""
    average_every: tuple[int, ...] = ()
    """A round ends at each multiple of these steps, where the script evaluates or saves its weights."""
    keeps_up_when_idle: bool = False
    """Whether all of the script's state moves in hooks, so that a worker without samples misses nothing."""

    @property
    def epoch_size(self) -> int:
        return self.steps_per_epoch * self.batch_size if self.steps_per_epoch else self.dataset_size

    @property
    def samples(self) -> int:
        """The total over all epochs. The last epoch may be a partial one."""
        return self.length * {"epochs": self.epoch_size, "steps": self.batch_size, "samples": 1}[self.unit]

    @property
    def epochs(self) -> int:
        if self.unit == "epochs":
            return self.length
        return self.epoch_size and -(-self.samples // self.epoch_size)

    def averages_within(self, global_steps: list[int]) -> bool:
        """Whether a round that goes through these steps has come to one of `average_every`."""
        return any(global_steps[0] // period < global_steps[-1] // period for period in self.average_every)

    def offset(self, epoch: int) -> int:
        """What makes an epoch's positions count from the job's start. A stream's positions already do."""
        return 0 if self.order else epoch * self.epoch_size


@dataclass(frozen=True)
class UnfinishedEpoch:
    """Where a stream stood in the epoch that the budget ended. The fields are those of the classes below."""

    unopened: int
    open: list[Span]
    queued: int
    start: tuple[int, int]


@dataclass(frozen=True)
class StreamProgress:
    """How far a stream of shards or of batches has been read. Both are called its segments."""

    unopened: int = 0
    """The first position of the next segment."""
    open: list[Span] = field(default_factory=list)
    """What remains of each open shard."""
    queued: int = 0
    """The batches that this epoch has taken from a batch sampler."""
    measured_shards: int = 0
    measured_samples: int = 0
    """The samples in those shards of the first pass that have been read to their ends."""
    left_batches_out: bool = False
    done: bool = False
    unfinished: UnfinishedEpoch | None = None
    """Set once it is done, if a larger budget might go on within the last epoch."""


@dataclass(frozen=True)
class SiteProgress:
    """How far one site of a federated job has come."""

    size: int
    """The samples in a pass over its data."""
    trained: int = 0
    missed: int = 0
    """The samples that it did not train on, in rounds that it was drawn for."""


@dataclass(frozen=True)
class EffectiveProgress:
    """How far the data has been read, in a job whose other counts are in effective samples."""

    raw_samples: int
    pass_start: tuple[int, int]
    """The pass in which the batch was first raised, and the samples before it."""
    pass_size: int = 0
    """For a stream: the samples in that pass, once it has been read to its end."""


@dataclass(frozen=True)
class Progress:
    """The ledger as of a commit."""

    epoch: int
    samples: int
    dataset_size: int
    pending: list[Span]
    steps: int | None = None
    """The job's `global_step`. Shoal 0.1.0 stored neither this nor what follows."""
    epoch_start: tuple[int, int] = (0, 0)
    """The samples and the steps before this epoch."""
    stream: StreamProgress = field(default_factory=StreamProgress)
    sites: dict[str, SiteProgress] = field(default_factory=dict)
    effective: EffectiveProgress | None = None
    """Set once a sample has counted less than one."""


@dataclass(frozen=True)
class Verdicts:
    """What the stop rule and the checks on training have found so far. A restore rolls these back too."""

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
    sampler_orders: dict[int, int] = field(default_factory=dict)
    """A checksum of the order that the script's sampler gave, for each of the latest passes."""
