"""The types of the JSON in the tables.

They are apart from the messages between processes, so that those can change without changing what is stored.
A field may be added if it has a default. Any other change needs a new version of its column.
"""

from dataclasses import dataclass, field, replace
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import BeforeValidator

BlockState = Literal["starting", "ready", "training", "ending", "ended"]

FAULT_MEMORY_S = 3600


@dataclass(frozen=True)
class Node:
    """What a node offers."""

    id: str
    cpus: int
    gpus: int
    memory_gb: float
    gpu_type: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    spot: bool = False
    draining: bool = False
    mismatch: str | None = None
    """Which other release of Shoal the node runs, as a sentence, if the leader cannot talk to it."""
    host: str | None = None

    @property
    def why_closed(self) -> str | None:
        return self.mismatch or ("It is draining." if self.draining else None)


@dataclass(frozen=True)
class _Fault:
    at: float

    def is_recent(self, now: float) -> bool:
        return now - self.at < FAULT_MEMORY_S


@dataclass(frozen=True)
class NodeFault(_Fault):
    """The last time that a tenant's job lost a block to a node's hardware."""

    tenant: str
    job: str
    reason: str


@dataclass(frozen=True)
class JobFault(_Fault):
    """One of a job's tries that has ended in a hardware fault."""

    samples: int
    nodes: list[str]
    verdict: tuple[str, str] | None = None
    """If the job is to be given up: the last fault's reason, and its whole error."""


@dataclass(frozen=True)
class WorkerShape:
    """What each of a block's workers holds."""

    cpus: int
    gpus: int | float
    memory_gb: float


@dataclass(frozen=True)
class Worker:
    """A process that is training now."""

    node: str
    block: str
    rank: int
    pid: int
    host: str | None = None


@dataclass(frozen=True)
class TrainingStatus:
    """The progress that a job last reported."""

    samples: int
    total_samples: int
    dataset_size: int
    epoch: int
    epochs: int
    base_batch_size: int
    batch_size: int
    local_steps: int
    block_rounds: int
    overlap: bool = False
    fragments: int | None = None
    compression: str = "none"
    samples_per_s: float | None = None
    noise_scale: float | None = None
    raw_samples: int | None = None
    """The samples that it has trained on, once the other counts are of effective samples."""
    holding: str | None = None
    """Why its workers are not training, such as being fewer than `workers.min`."""
    finishing: bool = False
    """The loop is over, and the code after it is running."""
    time_s: dict[str, float] = field(default_factory=dict)
    """Its workers' seconds by activity, over all attempts."""
    sent_bytes: int = 0
    """The bytes sent between its blocks, over all attempts."""
    earlier_time_s: dict[str, float] = field(default_factory=dict)
    earlier_sent_bytes: int = 0
    """The parts of those two totals that are from before the latest attempt."""
    inherited: bool = False
    """The latest attempt has not reported yet, so this is where the one before it ended."""
    unit: Literal["samples", "steps"] = "samples"
    """What positions count. A script without a session counts steps of its own, as batches of one."""

    def for_next_attempt(self) -> Self:
        """What a new attempt starts with: the position and totals of this one, but not its activity."""
        idle = replace(self, samples_per_s=None, holding=None, finishing=False)
        return replace(idle, earlier_time_s=self.time_s, earlier_sent_bytes=self.sent_bytes, inherited=True)


@dataclass(frozen=True)
class InspectedWorker:
    block: str
    rank: int
    host: str | None


@dataclass(frozen=True)
class InspectionRequest:
    workers: list[InspectedWorker]
    command: list[str] | None
    """None if the workers' stacks are asked for."""
    time_limit_s: float
    gpus: bool = False


@dataclass(frozen=True)
class Thread:
    pid: int
    process: str
    name: str
    active: bool


@dataclass(frozen=True)
class Stack:
    frames: list[str]
    threads: list[Thread]


@dataclass(frozen=True)
class Answer:
    """A part of what a worker says to an inspection."""

    stdout: str = ""
    stderr: str = ""
    stacks: list[Stack] = field(default_factory=list)
    exit_status: int | None = None
    problem: str | None = None


@dataclass(frozen=True)
class Inheritance:
    """What a job has from the one that it continues."""

    first_job: str
    """The job with which the line began."""
    last_point: int = 0
    """The id of the last of the parent's metric points that has been copied, or passed over."""
    complete: bool = False
    """Whether it has its own copy of the parent's checkpoints, outputs and curves."""


class TrialResult(NamedTuple):
    """A trial's value on entering another grace period. It is stored as an array, since there are many."""

    order: int
    """The id of its metric point."""
    periods: int
    samples: int
    value: float


TrialResults = list[Annotated[TrialResult, BeforeValidator(lambda items: items[: len(TrialResult._fields)])]]
"""In an array, the fields that a later release has added are those at the end."""
