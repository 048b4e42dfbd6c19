"""What the REST API takes and returns, apart from the job spec."""

import json
import math
from datetime import datetime
from enum import StrEnum
from typing import Annotated, Generic, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer

from shoal.spec import MAX_LABELS, MAX_PRIORITY, JobSpec, LabelName, LabelValue
from shoal.spec_fields import Label, Section

MAX_PAGE = 10_000


def _spell_non_finite(value: float) -> float | str:
    return value if math.isfinite(value) else json.dumps(value)


Number = Annotated[
    float, PlainSerializer(_spell_non_finite, float | Literal["NaN", "Infinity", "-Infinity"], "json")
]
"""A value that a script reported. JSON has no NaN or infinity, so those travel as strings."""

SpecWarnings = Annotated[list[str], Field(description="Settings of the spec that will not do what they say.")]

Unit = Literal["samples", "steps"]
"""A job with a `Loop` is measured in samples. Any other script counts steps of its own."""

WARNING_KINDS = ("warning", "skipped", "differed")
"""The kinds of event that cast doubt on a job's result, even if it succeeds."""

Item = TypeVar("Item")


class Reply(BaseModel):
    """What the API returns. Like a `Section`, it builds its validator on first use."""

    model_config = ConfigDict(defer_build=True)


class Page(Reply, Generic[Item]):
    """Part of a list."""

    items: list[Item]
    next: str | None = Field(None, description="The cursor of the next page; null on the last.")


class Problem(Reply):
    """An error, as RFC 9457 has it."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str = Field(description="The cause, written for the user.")


class JobState(StrEnum):
    """Where a job is in its life."""

    QUEUED = "queued"
    STARTING = "starting"
    RUNNING = "running"
    PAUSED = "paused"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def final(self) -> bool:
        """Whether the job is over. Its logs, metrics and events are then complete."""
        return self in (JobState.SUCCEEDED, JobState.FAILED, JobState.CANCELLED)


class Worker(Reply):
    """A process that is training now."""

    node: str
    host: str | None = Field(None, description="Its node's host name.")
    block: str
    rank: int = Field(description="Its rank within its block.")
    pid: int


class Periods(Reply):
    """The periods of hierarchical local SGD, and how averages travel. 1 and 1 is exact training."""

    local_steps: int
    block_rounds: int
    overlap: bool = False
    fragments: int | None = None
    compression: str = "none"


class Job(Reply):
    """A job as it stands. Fields that come from its script are null until the script has reported."""

    id: str
    name: str
    tenant: str
    owner: str | None = Field(None, description="Who submitted it, or its search.")
    continues: str | None = Field(None, description="The job whose state it has gone on from.")
    state: JobState
    reason: str = Field(description="Why it is in this state, or has this size.")
    error: str | None = Field(None, description="The script's last failure, its own traceback first.")
    metrics: dict[str, Number] = Field({}, description="The latest value of each metric.")
    unit: Unit = Field("samples", description="What `samples` counts, here and in its metrics and events.")
    samples: int = Field(0, description="Samples committed, over all epochs; or the script's own step.")
    total_samples: int | None = Field(None, description="For a stream it is an estimate, or missing.")
    raw_samples: int | None = Field(
        None, description="The samples trained on, once `samples` and `samples_per_s` count effective ones."
    )
    epoch: int | None = Field(None, description="How many epochs are complete.")
    epochs: int | None = None
    batch_size: int | None = Field(None, description="The global batch in force.")
    sync: Periods | None = Field(None, description="The plan in force.")
    samples_per_s: float | None = None
    time_left_s: float | None = None
    time_s: dict[str, float] = Field({}, description="Its workers' seconds by activity, over all attempts.")
    sent_bytes: int = Field(0, description="Bytes sent between its blocks, over all attempts.")
    workers: list[Worker] = []
    allocated: int = Field(0, description="Workers held, those starting and leaving included.")
    attempts: int = 0
    ran_s: float = Field(0, description="How long it has run, without waits. `time_limit_s` limits this.")
    worker_hours: float = 0
    cost: float = 0
    submitted_at: datetime
    started_at: datetime | None = None
    finished_at: datetime | None = None
    estimated_start_at: datetime | None = None
    estimated_finish_at: datetime | None = None
    spec: JobSpec
    warnings: SpecWarnings = []


class Forecast(Reply):
    """What would become of a spec if it were submitted now."""

    workers: int = Field(description="How many workers it would get at once.")
    reason: str
    estimated_start_at: datetime | None
    spec: JobSpec = Field(description="The spec with its defaults. For a search, one trial's spec.")
    warnings: SpecWarnings = []


class WorkerRange(Section):
    """New bounds. If only one is given and it crosses the other, the other follows."""

    min: int | None = Field(None, ge=1)
    max: int | None = Field(None, ge=1)
    per_block: int | None = Field(
        None, ge=1, description="Of a sharded job. A bound that is not given moves to a multiple of it."
    )


class NamingPatch(Section):
    """What a job or search is known by, which can be changed after it has ended too."""

    name: Label | None = None
    labels: dict[LabelName, LabelValue | None] = Field(
        {}, max_length=2 * MAX_LABELS, description="A null removes a label. Those that are not listed stay."
    )

    @property
    def only_renames(self) -> bool:
        """Whether it gives a name or labels, and nothing else."""
        return bool(self.model_fields_set) and self.model_fields_set <= NamingPatch.model_fields.keys()


class JobPatch(NamingPatch):
    """The fields of a job that can be changed after it is submitted."""

    workers: WorkerRange | None = None
    priority: int | None = None


class Event(Reply):
    """Something that happened to a job."""

    id: int = Field(description="Pass it as `cursor` to get the later items.")
    at: datetime
    kind: str
    message: str
    samples: int = Field(description="The job's committed samples at the time.")
    cost_s: float = Field(0, description="How long training stood still for it.")
    cost_samples: int = Field(0, description="Samples that had to be done again.")


class MetricPoint(Reply):
    """One value of one metric."""

    id: int = Field(description="Pass it as `cursor` to get the later items.")
    at: datetime
    name: str
    samples: int = Field(description="Its position, in the job's `unit`.")
    value: Number
    attempt: int
    rolled_back: bool = Field(False, description="The job went back to a position before it.")


class LogLine(Reply):
    """A line that a worker printed."""

    id: int = Field(description="Pass it as `cursor` to get the later items.")
    at: datetime
    attempt: int
    block: str
    rank: int
    text: str


class Checkpoint(Reply):
    """A saved state of a job."""

    name: str
    created_at: datetime
    epoch: int
    samples: int
    metrics: dict[str, Number]
    size_bytes: int = Field(description="What it stores, without the frozen weights that checkpoints share.")
    files: list[str]
    pinned: bool = False
    held: bool = Field(False, description="It is kept as a model, or as another job's start.")
    best: bool = Field(False, description="The best by the spec's `checkpoints.best`.")


class CheckpointPatch(Section):
    """A pinned checkpoint is kept until it is unpinned."""

    pinned: bool


class Output(Reply):
    """A file that a job left in its output folder."""

    path: str
    size_bytes: int


class Upload(Reply):
    """A stored folder. A spec refers to it by `code: DIGEST`."""

    digest: str
    size_bytes: int


class Resources(Reply):
    """An amount of the cluster."""

    gpus: float = 0
    cpus: float = 0
    memory_gb: float = 0


class Quota(Section):
    """A guarantee or a ceiling. A resource that is left out is neither promised nor limited."""

    gpus: float | None = Field(None, ge=0)
    cpus: float | None = Field(None, ge=0)
    memory_gb: float | None = Field(None, ge=0)


Name = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9_-]*$", max_length=63)]
Weight = Annotated[float, Field(ge=1e-6, le=1e6, description="Its share of what guarantees leave over.")]
MaxPriority = Annotated[
    int, Field(ge=0, le=MAX_PRIORITY, description="The highest priority that a member may set.")
]
StorageQuota = Annotated[
    float, Field(ge=0, le=1e9, description="Past it, new uploads, jobs and copies for models are refused.")
]
DeleteAfter = Annotated[
    float, Field(gt=0, le=1e5, description="Jobs and searches are deleted this long after they end.")
]


class NewTenant(Section):
    """A tenant and its terms."""

    name: Name
    guarantee: Quota = Quota()
    ceiling: Quota = Quota()
    weight: Weight = 1
    user_ceiling: Quota = Field(Quota(), description="The most that any one of its users may hold.")
    max_priority: MaxPriority | None = None
    storage_quota_gb: StorageQuota | None = None
    delete_after_days: DeleteAfter | None = None


class TenantPatch(Section):
    """Only what is given changes, resource by resource. A limit set to null is lifted."""

    guarantee: Quota | None = None
    ceiling: Quota | None = None
    weight: Weight | None = None
    user_ceiling: Quota | None = None
    max_priority: MaxPriority | None = None
    storage_quota_gb: StorageQuota | None = None
    delete_after_days: DeleteAfter | None = None


class Tenant(Reply):
    """A team, its terms, and what it holds and has used."""

    name: str
    guarantee: Quota
    ceiling: Quota
    weight: float
    user_ceiling: Quota = Quota()
    max_priority: int | None = None
    storage_quota_gb: float | None = None
    delete_after_days: float | None = None
    in_use: Resources
    recent_share: float = Field(description="Its share of the cluster, with the past decayed.")
    jobs: dict[JobState, int] = Field(description="How many unfinished jobs it has, by state.")
    worker_hours: float
    cost: float


class JobUsage(Reply):
    """What one job used in a period."""

    job: str
    name: str
    worker_hours: float
    gpu_hours: float
    cost: float
    owner: str | None = None


class OwnerUsage(Reply):
    """What one owner's jobs used in a period."""

    owner: str | None = Field(description="Null stands for the jobs whose owner is unknown.")
    worker_hours: float
    gpu_hours: float
    cost: float


class Usage(Page[JobUsage]):
    """What a tenant used in a period: in all, by owner, and by job."""

    tenant: str
    worker_hours: float
    gpu_hours: float
    cost: float
    owners: list[OwnerUsage] = []


class NodeBlock(Reply):
    """A block's part of a node."""

    block: str | None = Field(description="Its name in the job that it serves, if it serves one.")
    state: Literal["starting", "working", "leaving", "idle"]
    workers: int
    tenant: str
    job: str | None


class Node(Reply):
    """A machine, and who holds it."""

    id: str
    host: str | None = Field(None, description="Its host name, which on Kubernetes is its pod's.")
    capacity: Resources
    in_use: Resources = Field(description="Idle blocks do not count: they give way at once.")
    gpu_type: str | None
    labels: dict[str, str]
    spot: bool
    closed: str | None = Field(description="Why nothing new is placed on it.")
    blocks: list[NodeBlock]


Price = Annotated[float, Field(ge=0, le=1e9)]


class Pool(Section):
    """A kind of node that the cluster's autoscaler can add."""

    name: Name
    cpus: int = Field(ge=1, le=10**6)
    gpus: int = Field(0, ge=0, le=10**6)
    memory_gb: float = Field(0, ge=0)
    gpu_type: str | None = None
    labels: dict[str, str] = Field(default_factory=dict)
    spot: bool = False
    max_nodes: int = Field(ge=0, le=100_000, description="Counting those that already run.")
    price: Price | None = Field(
        None,
        description="Of one node for an hour. Without it, the cluster's `prices` count.",
        exclude_if=lambda price: price is None,  # Release 0.1.0 refuses the field.
    )


class PoolSupply(Reply):
    """What the scheduler knows of a pool when it buys. The totals halve with each day."""

    pool: str
    nodes: int
    price: float | None = Field(description="Of one node for an hour: its own, or at the cluster's `prices`.")
    node_hours: float
    preemptions: float
    preemption_rate: float = Field(description="The nodes that it is expected to lose in a node-hour.")
    sold_out: bool = Field(description="It has lately failed to deliver a node.")


class Prices(Section):
    """What an hour of each resource costs, in any one currency."""

    gpu_hour: Price = 0
    cpu_hour: Price = 0
    memory_gb_hour: Price = 0
    gpu_types: dict[str, Price] = Field({}, description="In place of `gpu_hour`, by GPU type.")
    spot_factor: Price = Field(1, description="Multiplies the prices on spot nodes.")


class ClusterPatch(Section):
    """Only what is given changes. `pools` is replaced whole; a null `max_nodes` lifts the cap."""

    policy: str | None = None
    max_nodes: int | None = Field(None, ge=0, le=100_000)
    pools: list[Pool] | None = None
    prices: Prices | None = None
    webhook_hosts: list[str] | None = Field(
        None, max_length=1000, description="Replaces the list of where webhooks may go: `HOST[:PORT]`."
    )
    reopen: list[Annotated[str, Field(min_length=1)]] = Field(
        default=[], max_length=1000, description="Nodes whose failures to forget, by the start of their ids."
    )


class Cluster(Reply):
    """The nodes, who holds them, and the admin's choices."""

    policy: str
    max_nodes: int | None = Field(description="The autoscaler is asked for no nodes beyond this many.")
    pools: list[Pool]
    prices: Prices
    webhook_hosts: list[str] = Field([], description="The hosts that tenants' webhooks may go to.")
    reachable: bool = Field(description="If not, the nodes are as they were last seen.")
    capacity: Resources
    in_use: Resources
    nodes: list[Node]
    nodes_wanted: dict[str, int] = Field(description="What is asked of the autoscaler, by pool.")
    supply: list[PoolSupply] = Field([], description="One entry for each pool.")
    autoscaler_up: bool | None = Field(
        None, description="Whether Ray's autoscaler v2 is at work. Null without pools, or without Ray."
    )
