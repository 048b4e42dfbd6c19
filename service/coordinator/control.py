"""What the control plane and a job's coordinator say to each other: a `Poll` is answered by a `Status`."""

from contextlib import closing
from dataclasses import dataclass, field
from typing import Literal

from pydantic import BaseModel

from shoal.protocol.channel import Channel, Decoder
from shoal.service.coordinator.supervision import Answered, Inspect, Used
from shoal.spec import JobSpec
from shoal.storage.checkpoints import Manifest


class AttemptSettings(BaseModel):
    """All that a coordinator is started with."""

    job_id: str
    attempt: int
    secret: str
    spec: JobSpec
    storage: str
    silence_s: float = 3.5
    """How long a block may go without a heartbeat before it is presumed dead."""
    newest_checkpoint: str | None = None
    """The newest checkpoint that earlier attempts left, and that training can resume from."""
    best_value: float | None = None
    """The metric's value in the best checkpoint of earlier attempts."""
    ran_s: float = 0
    """How long earlier attempts have run."""
    last_steps: dict[str, int] = {}
    """Where earlier attempts left each curve of a resumable job."""
    idle_gpus_s: float = 1800
    """How long a GPU may be idle before an event says so."""


@dataclass(frozen=True)
class Rung:
    """Where a search next judges a trial by its metric."""

    metric: str
    at: float
    in_epochs: bool
    """Whether `at` counts epochs. Otherwise it counts samples."""


@dataclass(frozen=True)
class DesiredState:
    """What the control plane wants. It is sent whole each time, so repeating it is harmless."""

    min_workers: int
    retire: dict[str, str] = field(default_factory=dict)
    """Blocks to leave at the next round boundary, with the reasons. The last saves a checkpoint first."""
    dead: dict[str, str] = field(default_factory=dict)
    """Blocks to end at once, or known to be gone, with the reasons."""
    batch_size: int | None = None
    """The scheduler's choice, for a job with an adaptive batch."""
    stop: str | None = None
    """Why training should end now, as it does under a stop rule."""
    rung: Rung | None = None
    assigned: list[str] = field(default_factory=list)
    """The blocks that the job has been given. A check waits for them all."""


@dataclass(frozen=True)
class Inspection:
    """A request to look inside some workers. It comes with each poll until all their answers are stored."""

    order: Inspect
    workers: list[tuple[str, int]]
    """The block and rank of each."""
    stop: bool
    """It is to end now, or not to begin."""


@dataclass(frozen=True)
class Poll:
    secret: str
    desired: DesiredState
    acknowledged: int
    """The `Records.through` of the last records that are safely stored."""
    inspections: list[Inspection] = field(default_factory=list)


BlockState = Literal["starting", "ready", "training", "ending", "ended"]
"""Its commands run; each has made its `Loop`; it is a member; it has left; its commands are gone."""

Ending = Literal["finished", "retired", "lost", "failed"]


@dataclass(frozen=True)
class HardwareFault:
    """A block seems to have been lost to its hardware. That rests on what its script did and printed."""

    rank: int | None
    """The worker whose node is suspected, if one can be singled out."""
    reason: str
    error: str
    """The job's error, should the fault follow it."""


@dataclass(frozen=True)
class BlockStatus:
    block: str
    state: BlockState
    pids: list[int]
    """By rank, the script's own where it has a `Loop`."""
    working: bool
    """Whether these are the job's workers: it is a member, or has started and training has yet to begin."""
    ending: Ending | None
    """Final once it has ended. After `finished` or `retired` the block can serve another job."""
    reason: str
    notice: str | None
    """Why it is being taken away. It retires by itself; its replacement is up to the control plane."""
    fault: HardwareFault | None = None


@dataclass(frozen=True)
class LogLine:
    at: float
    block: str
    rank: int
    text: str


@dataclass(frozen=True)
class MetricPoint:
    """A value, which may be NaN. It replaces an earlier one of the same name and position."""

    at: float
    name: str
    samples: int
    value: float
    rewinds: bool = False
    """The script has started again, or gone back: the name's points from this position on are rolled back."""


@dataclass(frozen=True)
class Event:
    """Kinds: started, restored, joined, retired, lost, notice, waiting, stopping, hang, storage, checkpoint,
    skipped, differed, warning, idle_gpus.

    After `restored`, whatever was recorded past `samples` has been rolled back.
    """

    at: float
    kind: str
    message: str
    samples: int
    cost_s: float = 0
    cost_samples: int = 0


@dataclass(frozen=True)
class StepTiming:
    """The speed measured over the last few seconds, in one membership."""

    at: float
    blocks: list[str]
    batch_size: int
    local_steps: int
    block_rounds: int
    steps: int
    step_s: float
    """Per global batch, including `sync_s`."""
    sync_s: float


@dataclass(frozen=True)
class Damaged:
    """A checkpoint that has failed its checksums."""

    name: str


@dataclass(frozen=True)
class WorkerUse:
    at: float
    block: str
    rank: int
    used: Used


@dataclass(frozen=True)
class WorkerAnswer:
    at: float
    block: str
    rank: int
    answered: Answered


@dataclass(frozen=True)
class Records:
    """The oldest of what has not been acknowledged. Store them and `through` in one transaction."""

    through: int
    more: bool
    logs: list[LogLine]
    metrics: list[MetricPoint]
    events: list[Event]
    timings: list[StepTiming]
    checkpoints: list[Manifest]
    damaged: list[Damaged] = field(default_factory=list)
    use: list[WorkerUse] = field(default_factory=list)
    answers: list[WorkerAnswer] = field(default_factory=list)


@dataclass(frozen=True)
class TrainingStatus:
    """Where a job stands. A stream's sizes are estimates, and are 0 while there is none."""

    samples: int
    total_samples: int
    dataset_size: int
    """The samples in an epoch."""
    epoch: int
    epochs: int
    base_batch_size: int
    batch_size: int
    local_steps: int
    block_rounds: int
    samples_per_s: float | None
    noise_scale: float | None
    holding: str | None
    """Why the members are not training, such as being fewer than `workers.min`."""
    finishing: bool
    """The loop is over and the code after it is running: the job needs no new blocks."""
    time_s: dict[str, float] = field(default_factory=dict)
    """What the workers of this attempt have spent their time on, summed over them."""
    sent_bytes: int = 0
    """Between blocks, in this attempt's committed rounds."""
    unit: Literal["samples", "steps"] = "samples"
    """What positions count. A script without a session counts steps of its own, as batches of one."""
    overlap: bool = False
    fragments: int | None = None
    compression: str = "none"
    raw_samples: int | None = None
    """The samples that it has trained on, once the other counts are of effective samples."""


@dataclass(frozen=True)
class Status:
    """An attempt outlives its blocks: when the last has gone, the next to come restores a checkpoint."""

    outcome: Literal["succeeded", "failed"] | None
    """Set once every block has ended. Only the script's own errors are `failed`."""
    error: str | None
    blocks: list[BlockStatus]
    """Those that have called in. One that is still being started is not listed."""
    training: TrainingStatus | None
    storage_error: str | None
    records: Records
    conclusion: str | None = None
    """Why training is over, in sentences for the reason of a job that succeeds."""
    ran_s: float = 0
    """For how long some block has had its commands or pip running, in this attempt and the earlier ones."""


_DECODER: Decoder[Status] = Decoder(Status)


def poll(address: str, request: Poll, timeout_s: float = 2) -> Status:
    """Raises `OSError` if the coordinator does not answer, which alone does not show that it is dead."""
    with closing(Channel(address, _DECODER, timeout_s)) as channel:
        channel.send(request)
        return channel.receive()
