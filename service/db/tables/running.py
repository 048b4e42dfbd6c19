"""What runs on the cluster for a job: its coordinators and its blocks."""

from typing import Literal

from sqlalchemy import ForeignKey
from sqlalchemy.orm import Mapped, mapped_column

from shoal.service.db import stored
from shoal.service.db.columns import Json, SafeText, Serial, VersionedJson
from shoal.service.db.tables.base import NEW_IDS, Base
from shoal.service.db.tables.cluster import Tenant
from shoal.service.db.tables.jobs import Job


class Attempt(Base):
    """An attempt is the life of one of a job's coordinators."""

    __tablename__ = "attempts"
    job_id: Mapped[str] = mapped_column(ForeignKey(Job.id), primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    secret: Mapped[str]
    address: Mapped[str | None]
    acknowledged: Mapped[int] = mapped_column(default=0)
    concluding: Mapped[bool] = mapped_column(default=False)
    """Its script has finished or failed on some block, so it has no use for more."""
    storage_error: Mapped[str | None]
    started_at: Mapped[float]
    ended_at: Mapped[float | None] = mapped_column(index=True)
    ending: Mapped[str | None]

    @property
    def coordinator(self) -> str:
        return f"coordinator-{self.job_id}-{self.number}"


class Block(Base):
    """A worker group on the cluster, whichever job it serves. Its row goes when it has gone."""

    __tablename__ = "blocks"
    __table_args__ = NEW_IDS
    id: Mapped[int] = mapped_column(Serial, primary_key=True)
    tenant: Mapped[str] = mapped_column(ForeignKey(Tenant.name))
    nodes: Mapped[list[str]] = mapped_column(Json(list[str]))
    worker: Mapped[stored.WorkerShape] = mapped_column(VersionedJson(stored.WorkerShape, version=1))
    device: Mapped[int] = mapped_column(default=0, server_default="0")
    """With a part of a GPU: which of its tenant's shared GPUs on the node it lies on."""
    seen: Mapped[bool] = mapped_column(default=False)
    """Whether the cluster has shown the block, which tells one that has vanished from one yet to start."""
    idle_since: Mapped[float | None]
    stopping_since: Mapped[float | None]

    @property
    def name(self) -> str:
        return f"block-{self.id}"


Phase = Literal["wanted", "superseded", "retiring", "dead"]
"""A `wanted` block is in the plan, and a `superseded` one retires once its replacement works.

A `retiring` block leaves at the next round boundary, and a `dead` one is ended at once.
"""


class Assignment(Base):
    """A period of a block's work for one job. It is planned first, and given a block when there is room."""

    __tablename__ = "assignments"
    __table_args__ = NEW_IDS
    id: Mapped[int] = mapped_column(Serial, primary_key=True)
    job_id: Mapped[str] = mapped_column(ForeignKey(Job.id), index=True)
    attempt: Mapped[int]
    block_id: Mapped[int | None]
    nodes: Mapped[list[str]] = mapped_column(Json(list[str]))
    """The node of each worker, by rank."""
    hosts: Mapped[dict[str, str]] = mapped_column(Json(dict[str, str]), default=dict, server_default="{}")
    """The host names of those nodes, by their ids. A node's own row goes when the node does."""
    device: Mapped[int] = mapped_column(default=0, server_default="0")
    """The `Block.device` that the plan names."""
    phase: Mapped[Phase] = mapped_column(SafeText, default="wanted")
    phase_at: Mapped[float]
    reason: Mapped[str] = mapped_column(default="")
    reported_state: Mapped[stored.BlockState | None] = mapped_column("standing", SafeText)
    """The block's state as its coordinator last reported it."""
    pids: Mapped[list[int]] = mapped_column(Json(list[int]), default=list)
    working: Mapped[bool] = mapped_column(default=False)
    working_at: Mapped[float | None]
    samples_at_start: Mapped[int] = mapped_column(default=0)
    launched_at: Mapped[float | None]
    """When the assignment was given its block. It is cleared once that block trains."""
    charged_at: Mapped[float | None]
    ended_at: Mapped[float | None] = mapped_column(index=True)

    @property
    def name(self) -> str:
        """What users and the coordinator call the block while it does this work."""
        return f"b{self.id}"

    @property
    def called_in(self) -> bool:
        """Whether the block has reached its coordinator."""
        return self.reported_state is not None
