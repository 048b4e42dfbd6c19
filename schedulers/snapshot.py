"""Everything that a policy may know. Times ending in `_at_s` are on the clock of `Snapshot.now_s`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from shoal.schedulers.resources import Quota, Resources
from shoal.spec import SITE_LABEL

Layout = Mapping[str, int]
"""Workers by node id. Only the block of a rigid or a sharded job names more than one node."""

Curve = tuple[tuple[float, float], ...]
"""A metric's history: points of (samples, value), in order of samples."""


@dataclass(frozen=True, slots=True)
class Node:
    """A machine. `capacity` is all that it offers to workers, in use or not."""

    id: str
    capacity: Resources
    gpu_type: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    spot: bool = False
    closed: bool = False  # It takes no new blocks: it is draining, or keeps failing jobs.
    pool: str | None = None


@dataclass(frozen=True, slots=True)
class Pool:
    """A kind of node that the autoscaler can add. `max_nodes` counts those already there."""

    name: str
    capacity: Resources
    max_nodes: int
    gpu_type: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    spot: bool = False
    boot_s: float = 60.0  # From asking for a node to having it.
    price: float | None = None  # Of one node for an hour.
    preemption_rate: float = 0.0  # The nodes that it loses in a node-hour.
    sold_out: bool = False  # It has lately failed to deliver a node.


@dataclass(frozen=True, slots=True)
class Tenant:
    """A team and its terms. `usage` is its recent share of the cluster; see `decayed_usage`."""

    id: str
    guarantee: Quota = field(default_factory=Quota)
    ceiling: Quota = field(default_factory=Quota)
    weight: float = 1.0
    usage: float = 0.0
    user_ceiling: Quota = field(default_factory=Quota)  # The most that any one of its users may hold.
    user_usage: Mapping[str, float] = field(default_factory=dict)  # Like `usage`, for each user.


@dataclass(frozen=True, slots=True)
class Block:
    """A group of workers that starts and stops as one, and cannot change size."""

    id: str
    layout: Layout
    starting: bool = False
    device: int = 0  # If its job shares a GPU: which of its tenant's shared GPUs on the node it lies on.
    started_at_s: float = 0.0

    @property
    def workers(self) -> int:
        return sum(self.layout.values())


@dataclass(frozen=True, slots=True)
class StepTiming:
    """The mean time of one step of the global batch, as measured in one configuration."""

    workers: int
    nodes: int
    batch: int
    step_s: float
    sync_s: float = 0.0  # The part of `step_s` spent averaging, spread over the steps between averages.
    blocks: int = 1
    local_steps: int = 1
    block_rounds: int = 1
    earlier_run: bool = False  # An earlier job of the same program measured it.


@dataclass(frozen=True, slots=True)
class StopRule:
    """The job ends early when a metric reaches `target`, or has not improved for `patience_samples`."""

    curve: Curve = ()
    mode: Literal["min", "max"] = "min"
    target: float | None = None
    patience_samples: float | None = None
    min_delta: float = 0.0


@dataclass(frozen=True, slots=True)
class MoveCosts:
    """What a change of size costs this job, measured where possible."""

    start_s: float = 20.0  # Until a new block trains. The other blocks train on meanwhile.
    retire_s: float = 0.2  # The others' pause when a whole block leaves.
    restart_s: float = 25.0  # The pause when no block is kept, and the job resumes from a checkpoint.
    always_restarts: bool = False  # Any change stops the whole job, as in systems without blocks.


@dataclass(frozen=True, slots=True)
class Job:
    """An unfinished job that wants to run. Paused jobs are left out of the snapshot."""

    id: str
    tenant: str = "default"
    priority: int = 0  # Higher goes first, within its tenant.
    gives_way: bool = False  # A trial whose search has lowered its priority by 1, for a job that waits.
    submitted_at_s: float = 0.0
    user: str = ""  # Who submitted it. A tenant's jobs without a user count as one user's.

    # What it asks for.
    min_workers: int = 1
    max_workers: int = 1
    preferred_workers: int = 0  # It gets this many where there is room, even if they would not speed it up.
    worker: Resources = field(default=Resources(cpus=1))
    per_block: int | None = None
    sharded: bool = False  # Every block has exactly `per_block` workers, and may span nodes.
    sites: tuple[str, ...] = ()  # It is federated: it counts as sharded, with a block on a node of each site.
    elastic: bool = True  # If not, the job is rigid: it is one block, of a fixed size.
    gpu_type: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    allow_spot: bool = True
    avoided: frozenset[str] = frozenset()  # The ids of the nodes that are closed to this job alone.
    risky_pools: tuple[str, ...] = ()  # Their nodes are in `avoided`, since they are preempted too often.
    weight: float = 1.0  # Against its user's other jobs; the trials of a search can share a weight of 1.
    resumable: bool = False  # It is rigid, but saves when it is stopped, and goes on from there.
    time_limit_s: float | None = None  # It is ended when `ran_s` reaches this.

    # What it holds and has had.
    blocks: tuple[Block, ...] = ()
    service_s: float = 0.0  # The worker-seconds that it has had.
    ran_s: float = 0.0  # The seconds for which it has held any workers, over all its attempts.
    earlier_run_s: float | None = None  # How long its tenant's runs of this program have taken.
    costs: MoveCosts = field(default=MoveCosts())

    # What it reports. None of this is trusted beyond its own tenant's share.
    budget_samples: float | None = None
    done_samples: float = 0.0
    base_batch: int | None = None  # The batch that its script asks for.
    batch: int | None = None  # The batch in force now, if that is not the base batch.
    batch_bounds: tuple[int, int] | None = None  # Set when the scheduler may choose the batch.
    min_worker_batch: int = 1  # The fewest samples of a batch that one worker can take.
    noise_scale: float | None = None  # The gradient noise scale, in samples.
    discounts_samples: bool = False  # Its budget and what it has done are in effective samples.
    local_steps: int = 1
    block_rounds: int = 1
    timings: tuple[StepTiming, ...] = ()
    losses: Curve = ()
    stop: StopRule | None = None

    @property
    def workers(self) -> int:
        """The workers it holds, those still starting included."""
        return sum(block.workers for block in self.blocks)

    @property
    def can_stop(self) -> bool:
        """Whether it keeps its work when it is stopped."""
        return self.elastic or self.resumable

    @property
    def most_workers(self) -> int:
        """A rigid job runs at its minimum or its preferred size, whatever its maximum says."""
        return self.max_workers if self.elastic else max(self.min_workers, self.preferred_workers)

    @property
    def shares_gpu(self) -> bool:
        """Whether it needs only a part of a GPU. Such a job has one worker, and is not sharded."""
        return 0 < self.worker[0] < 1

    @property
    def stride(self) -> int:
        """The fewest workers by which it can grow or shrink. All its sizes are multiples of this."""
        return (self.per_block or self.min_workers) if self.sharded else 1

    @property
    def merges_blocks(self) -> bool:
        """Whether it keeps to the fewest blocks on each node, since GPUs talk far faster within a block."""
        return self.worker.gpus > 0 and self.elastic and not self.sharded

    def usable(self, workers: int) -> int:
        """As many of these workers as make whole strides."""
        return workers - workers % self.stride if self.sharded else workers

    def accepts(self, node: Node | Pool) -> bool:
        """Whether its workers may run on such a node."""
        return (
            (self.allow_spot or not node.spot)
            and (self.gpu_type is None or self.gpu_type == node.gpu_type)
            and self.labels.items() <= node.labels.items()
            and (not self.sites or (isinstance(node, Node) and node.labels.get(SITE_LABEL) in self.sites))
        )


@dataclass(frozen=True, slots=True)
class Snapshot:
    """The cluster at one moment. A tenant that is not listed has no quota and a weight of 1."""

    now_s: float
    nodes: tuple[Node, ...]
    jobs: tuple[Job, ...]
    tenants: tuple[Tenant, ...] = ()
    pools: tuple[Pool, ...] = ()
    max_nodes: int | None = None  # The admin's cap on the whole cluster, beside each pool's own.

    @property
    def capacity(self) -> Resources:
        return Resources(*map(sum, zip(*(node.capacity for node in self.nodes), strict=True)))

    @property
    def tenants_by_id(self) -> dict[str, Tenant]:
        unlisted = {name: Tenant(name) for name in dict.fromkeys(job.tenant for job in self.jobs)}
        return unlisted | {tenant.id: tenant for tenant in self.tenants}
