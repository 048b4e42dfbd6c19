"""The one interface between the reconciler and the cluster."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, Protocol

from shoal.protocol.version import PROTOCOL
from shoal.service.coordinator.control import AttemptSettings
from shoal.service.tuning.protocol import SearchDriver
from shoal.spec import JobSpec


class ClusterUnreachable(Exception):
    """The cluster did not answer. What runs on it may well be fine."""


class ClusterIncompatible(ClusterUnreachable):
    """The cluster's head, or a coordinator, speaks another protocol. The message says what to do about it."""


@dataclass(frozen=True)
class Node:
    id: str
    cpus: int
    gpus: int
    memory_gb: float
    gpu_type: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    spot: bool = False
    draining: bool = False
    protocol: int = PROTOCOL
    """The protocol of the node's Shoal. Until the node has answered, it is taken to be this release's."""
    host: str | None = None


@dataclass(frozen=True)
class WorkerShape:
    cpus: int
    gpus: float
    memory_gb: float


@dataclass(frozen=True)
class BlockOrder:
    """A block to start. It holds its resources from then until it is stopped, whatever job it serves."""

    name: str
    nodes: list[str]
    """The node of each worker, by rank: all the same, except for a job that is sharded or not elastic."""
    worker: WorkerShape
    device: str | None = None
    """For a worker with a part of a GPU: a name for that GPU. Blocks with one name get the same GPU, and no
    other block gets it until `release_device`."""


@dataclass(frozen=True)
class Assignment:
    """One stretch of a block's work for a job."""

    id: str
    """The name by which the job's coordinator knows the block."""
    job_id: str
    attempt: int
    spec: JobSpec
    coordinator: str
    secret: str
    storage: str
    secrets: dict[str, str] = field(default_factory=dict, repr=False)
    """The values of the spec's `secrets`, as far as they can be read."""
    start_from: tuple[str, str] | None = None
    """The job and checkpoint that the spec's `start_from` stands for."""
    job_name: str = field(kw_only=True)
    """The name that the job is listed under, which it has even if its spec gives none."""
    search_id: str | None = None
    """The search of which the job is a trial."""
    unpassed_params: list[str] = field(default_factory=list, kw_only=True)
    """A trial's parameters that no placeholder passes to its script."""
    first_workers: int | None = None
    """The job's `workers.min` at its first start. By default, the spec's."""
    first_job: str | None = field(default=None, kw_only=True)
    """If the job continues others, the first of them."""
    site: str | None = None
    """In a federated job, the site of the block's node."""

    @property
    def block_is_world(self) -> bool:
        """Whether the block's workers run as under torchrun: one process group, and a folder to a node."""
        return self.spec.workers.sharded or not self.spec.elastic


@dataclass(frozen=True)
class BlockView:
    state: Literal["starting", "idle", "busy", "dead"]
    assignment: str | None = None
    """The id of the latest assignment that the block was given."""
    error: str | None = None


@dataclass(frozen=True)
class NodeDemand:
    """Room wanted from the autoscaler."""

    worker: WorkerShape
    workers: int
    spot: bool
    labels: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class ClusterView:
    """What exists now. It includes all that was started before the call, and what an earlier server left."""

    nodes: list[Node]
    blocks: dict[str, BlockView]
    coordinators: dict[str, str | None]
    """The address of each living coordinator by name; None while it starts."""
    lost_nodes: frozenset[str] = frozenset()
    """The ids of the nodes that the head has seen die, other than those given back for being idle."""
    autoscaler_up: bool = True
    """Whether an autoscaler that understands `Runtime.demand` has been at work lately."""
    devices: frozenset[str] = frozenset()
    """The names of the GPUs that are held for blocks to share."""


class Runtime(Protocol):
    """Calls return promptly, are safe to repeat, and may raise `ClusterUnreachable`."""

    def observe(self) -> ClusterView: ...

    def start_coordinator(self, name: str, settings: AttemptSettings) -> None: ...

    def stop_coordinator(self, name: str) -> None: ...

    def start_block(self, order: BlockOrder) -> None: ...

    def assign(self, block: str, assignment: Assignment) -> None:
        """Has each of the block's workers run the job's command, as soon as the block has started."""

    def stop_block(self, name: str) -> None:
        """Ends the block's processes and frees its resources. It is observed until that is done."""

    def release_device(self, name: str) -> None:
        """Frees a GPU that blocks have shared."""

    def demand(self, wanted: list[NodeDemand]) -> None:
        """Replaces what is asked of the autoscaler."""

    def start_search_driver(self, search_id: str, wake: Callable[[], None]) -> SearchDriver:
        """Starts a new one at each call. It ends with this process, and calls `wake` when it has news."""

    def close(self) -> None:
        """Lets go of the cluster, and ends it if it is the runtime's own."""
