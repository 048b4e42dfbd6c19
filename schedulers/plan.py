"""What a policy decides."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from shoal.schedulers.snapshot import Layout


class Cause(StrEnum):
    """Why a job has the size it has. It changes seldom, so a change is worth an event."""

    FULL = "full"  # It has all that it asked for.
    CEILING = "ceiling"  # Its tenant may have no more.
    USER_CEILING = "user_ceiling"  # Its user may have no more in this tenant.
    GUARANTEE = "guarantee"  # Other tenants are using what they are guaranteed.
    FAIR_SHARE = "fair_share"  # Other tenants are using their share of the rest.
    USER_SHARE = "user_share"  # Its tenant's other users are using their share of what the tenant has.
    PRIORITY = "priority"  # Its tenant's jobs of higher priority come first.
    PROGRESS = "progress"  # Other jobs gain more from the workers.
    NO_GAIN = "no_gain"  # More workers would not speed it up enough.
    CAPACITY = "capacity"  # The nodes that suit it are full, or absent.
    RESERVED = "reserved"  # Room is being kept for a job that has waited longer.


@dataclass(frozen=True, slots=True)
class JobPlan:
    """One job's blocks. Any block that it holds and `keep` does not name is retired.

    New blocks may need the room of blocks that this same plan retires, so retire first.
    """

    workers: int
    keep: tuple[str, ...]
    start: tuple[Layout, ...]
    batch: int | None  # None unless the scheduler chooses this job's batch.
    cause: Cause
    reason: str
    starts_at_s: float | None = None  # Estimates, None when unknown; a running job has no start.
    finishes_at_s: float | None = None
    device: int = 0  # The `Block.device` of a job that shares a GPU.


@dataclass(frozen=True, slots=True)
class Plan:
    """A decision for every job of the snapshot, by id, and the nodes to add, by pool."""

    jobs: Mapping[str, JobPlan]
    nodes_wanted: Mapping[str, int] = field(default_factory=dict)
