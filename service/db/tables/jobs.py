"""Jobs: what their users want, how they stand, and what they have used."""

from typing import Any, Literal

from sqlalchemy import Enum, ForeignKey, Index, UniqueConstraint, false, null
from sqlalchemy.orm import Mapped, mapped_column

from shoal import wire
from shoal.service.db import stored
from shoal.service.db.columns import Json, SafeText, Serial, VersionedJson
from shoal.service.db.tables.base import NEW_IDS, Base, index_unless_null
from shoal.service.db.tables.cluster import Tenant
from shoal.spec import JobSpec

Wanted = Literal["run", "pause", "cancel"]


class Submitted(Base):
    """The columns that a job and a search have in common."""

    __abstract__ = True
    number: Mapped[int] = mapped_column(Serial, primary_key=True)
    id: Mapped[str] = mapped_column(unique=True)
    tenant: Mapped[str] = mapped_column(ForeignKey(Tenant.name))
    name: Mapped[str]
    owner: Mapped[str | None]
    """Who submitted it, or its search. It is null where release 0.1.0 wrote the row, and empty if unknown."""
    idempotency_key: Mapped[str | None]
    request_sha256: Mapped[str]
    submitted_at: Mapped[float]
    ready_at: Mapped[float | None]
    """Since when it has had no parent to wait for."""
    wanted: Mapped[Wanted] = mapped_column(SafeText, default="run")
    state: Mapped[wire.JobState] = mapped_column(Enum(wire.JobState, native_enum=False, length=16))
    reason: Mapped[str]
    finished_at: Mapped[float | None]
    worker_s: Mapped[float] = mapped_column(default=0)
    deleted_at: Mapped[float | None]
    """Once this is set, no list or route may show it. The row goes when nothing of it is left."""

    @classmethod
    def kind(cls) -> str:
        return cls.__name__.lower()

    @property
    def awaits_parents(self: Any) -> bool:
        """Whether a job that it has to follow has not succeeded. This stays true if it ends meanwhile."""
        return self.ready_at is None and bool(self.spec.parents)


class Job(Submitted):
    __tablename__ = "jobs"
    __table_args__ = (
        UniqueConstraint("tenant", "idempotency_key"),
        Index(None, "state", "number"),
        Index(None, "tenant", "number"),
        Index(None, "tenant", "state", "number"),
        Index(None, "name", "number"),
        Index(None, "owner", "number"),
        Index(None, "history_expired", "finished_at"),
        Index(None, "fingerprint", "started_at"),
        index_unless_null("deleted_at"),
        index_unless_null("measure_at"),
        NEW_IDS,
    )
    fingerprint: Mapped[str]
    """This is equal for runs of the same program, which will have the same speeds."""

    # What the user wants.
    spec: Mapped[JobSpec] = mapped_column(VersionedJson(JobSpec, version=1, marked=False))
    submitted_name: Mapped[str | None]
    """The name that its script is given, if it has been renamed. A script may name its files after that."""
    wanted_at: Mapped[float]
    stop: Mapped[str | None]
    """Why its search wants its training ended now."""
    continues: Mapped[str | None]
    """The id of the job whose state it goes on from. That job may have been deleted since."""
    inheritance: Mapped[stored.Inheritance | None] = mapped_column(
        VersionedJson(stored.Inheritance, version=1)
    )

    # Its status.
    error: Mapped[str | None]
    started_at: Mapped[float | None]
    first_workers: Mapped[int | None]
    """Its `workers.min` when it was first given workers."""
    ran_s: Mapped[float] = mapped_column(default=0, server_default="0")
    """How long its commands have run, over all attempts, as its coordinators have measured it."""
    workers: Mapped[list[stored.Worker]] = mapped_column(Json(list[stored.Worker]), default=list)
    allocated: Mapped[int] = mapped_column(default=0)
    training: Mapped[stored.TrainingStatus | None] = mapped_column(
        VersionedJson(stored.TrainingStatus, version=1)
    )
    metrics: Mapped[dict[str, float]] = mapped_column(Json(dict[str, float]), default=dict)
    rollbacks: Mapped[int] = mapped_column(default=0)
    cost: Mapped[float] = mapped_column(default=0)
    clean_up_at: Mapped[float | None] = mapped_column("tidy_at", index=True)
    """When its checkpoints are next due to be cleaned up, or a deleted job to be purged."""
    start_released: Mapped[bool] = mapped_column(default=False, server_default=false())
    """It is deleted, and has let go of the checkpoint that it started from."""
    output_bytes: Mapped[int] = mapped_column(default=0, server_default="0")
    measure_at: Mapped[float | None] = mapped_column(default=null(), server_default="0")
    """When `output_bytes` is next due to be measured. That is at once where release 0.1.0 wrote the row."""

    # How much of its history is stored.
    log_bytes: Mapped[int] = mapped_column(default=0)
    log_full: Mapped[bool] = mapped_column(default=False)
    metric_points: Mapped[int] = mapped_column(default=0)
    metrics_reach: Mapped[int] = mapped_column(default=-1)
    """No stored point is at more samples than this, so a new point beyond it replaces none."""
    metrics_full: Mapped[bool] = mapped_column(default=False)
    history_expired: Mapped[bool] = mapped_column(default=False)
    """Its logs and metric points have been deleted, because of their age."""

    # What has gone wrong.
    attempts: Mapped[int] = mapped_column(default=0)
    failures: Mapped[int] = mapped_column(default=0)
    """The script's own failures, which alone count against `retries`."""
    losses_in_a_row: Mapped[int] = mapped_column("setbacks", default=0)
    """How many of its blocks or coordinators have been lost with no progress between the losses."""
    last_loss: Mapped[str] = mapped_column("last_setback", default="")
    retry_at: Mapped[float] = mapped_column(default=0)
    faults: Mapped[list[stored.JobFault]] = mapped_column(
        Json(list[stored.JobFault]), default=list, server_default="[]"
    )

    # What the scheduler decided, and what its moves have cost.
    planned_workers: Mapped[int] = mapped_column(default=0)
    planned_batch: Mapped[int | None]
    planned_cause: Mapped[str | None]
    planned_reason: Mapped[str | None]
    estimated_start_at: Mapped[float | None]
    estimated_finish_at: Mapped[float | None]
    start_cost_s: Mapped[float | None]
    stop_cost_s: Mapped[float | None]
    """How long a resumable job takes to save and to have its files stored."""
    earlier_run_s: Mapped[float | None]
    """The longest `ran_s` among the last few jobs that did the same work."""

    @property
    def awaits_inheritance(self) -> bool:
        """Whether it still needs the job that it continues. This stays true if it ends meanwhile."""
        return self.inheritance is not None and not self.inheritance.complete

    @property
    def is_held(self) -> bool:
        """Whether it may not start yet, for want of what other jobs are to give it."""
        return self.awaits_parents or self.awaits_inheritance

    @property
    def samples(self) -> int:
        return self.training.samples if self.training else 0

    @property
    def unit(self) -> wire.Unit:
        return self.training.unit if self.training else "samples"

    @property
    def spent_budget(self) -> bool:
        return self.training is not None and 0 < self.training.total_samples <= self.samples

    @property
    def stopped_early(self) -> str | None:
        """A stop that came after the last sample has cut nothing short."""
        return None if self.spent_budget else self.stop

    @property
    def has_loop(self) -> bool:
        return self.training is not None and self.training.unit == "samples"

    @property
    def starts_over(self) -> bool:
        """Whether it loses its work when it is stopped: it is not resumable, and has shown no Loop."""
        return not (self.has_loop or self.spec.saves_on_sigterm)

    @property
    def out_of_time(self) -> bool:
        return self.spec.time_limit_s is not None and self.ran_s >= self.spec.time_limit_s

    @property
    def timed_out(self) -> bool:
        """Whether it was ended by its time limit, and not by an error."""
        return self.state == wire.JobState.FAILED and self.out_of_time and self.error is None


class JobLabel(Base):
    """One of a spec's labels, for lists to filter by."""

    __tablename__ = "job_labels"
    __table_args__ = (Index(None, "name", "value"),)
    job_id: Mapped[str] = mapped_column(ForeignKey(Job.id), primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    value: Mapped[str]


class StepTiming(Base):
    """A job's mean speed in one configuration."""

    __tablename__ = "paces"
    job_id: Mapped[str] = mapped_column(ForeignKey(Job.id), primary_key=True)
    workers: Mapped[int] = mapped_column(primary_key=True)
    nodes: Mapped[int] = mapped_column(primary_key=True)
    blocks: Mapped[int] = mapped_column(primary_key=True)
    batch_size: Mapped[int] = mapped_column(primary_key=True)
    local_steps: Mapped[int] = mapped_column(primary_key=True)
    block_rounds: Mapped[int] = mapped_column(primary_key=True)
    steps: Mapped[int]
    """How many steps the mean is over. It is 0 if the mean was taken over from an earlier run."""
    step_s: Mapped[float]
    sync_s: Mapped[float]
    measured_at: Mapped[float]


class Usage(Base):
    """What a job used in one hour. The row outlives the job, and its last three columns then describe it."""

    __tablename__ = "usage"
    __table_args__ = (Index(None, "tenant", "hour_at"),)
    job_id: Mapped[str] = mapped_column(primary_key=True)
    hour_at: Mapped[int] = mapped_column(primary_key=True)
    tenant: Mapped[str] = mapped_column(ForeignKey(Tenant.name))
    worker_s: Mapped[float]
    gpu_s: Mapped[float]
    cost: Mapped[float]
    job_number: Mapped[int | None]
    name: Mapped[str | None]
    owner: Mapped[str | None]
