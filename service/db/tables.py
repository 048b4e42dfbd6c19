"""The tables. Times are seconds since the Unix epoch. A change here needs a migration.

A few columns keep a name from the first release, which is given where it differs from the attribute's.
"""

from typing import Any, ClassVar, Literal

from sqlalchemy import BigInteger, Double, Enum, ForeignKey, Index, MetaData, UniqueConstraint
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from shoal import wire
from shoal.access_wire import Role
from shoal.schedulers.pools.supply import Supply
from shoal.search_spec import SearchSpec, Settings
from shoal.service.db import stored
from shoal.service.db.columns import ExactText, FloatOrNan, Json, SafeText, Serial, VersionedJson
from shoal.spec import JobSpec

Wanted = Literal["run", "pause", "cancel"]

# Without this, SQLite gives the id of a deleted row to the next one.
_NEW_IDS = {"sqlite_autoincrement": True}
_ROLE = Enum(Role, native_enum=False, length=16)


class Base(DeclarativeBase):
    # Constraints need names that a later migration can alter them by.
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        }
    )
    type_annotation_map: ClassVar[dict[Any, Any]] = {str: SafeText, int: BigInteger, float: Double}


class Cluster(Base):
    """One row: the admin's choices, and how the cluster last answered."""

    __tablename__ = "cluster"
    id: Mapped[str] = mapped_column(primary_key=True)
    """The id marks all that this service starts on Ray, so that it stops nothing of another service's."""
    policy: Mapped[str] = mapped_column(default="shoal")
    max_nodes: Mapped[int | None]
    pools: Mapped[list[wire.Pool]] = mapped_column(Json(list[wire.Pool]), default=list)
    prices: Mapped[wire.Prices] = mapped_column(Json(wire.Prices), default=wire.Prices())
    reachable: Mapped[bool] = mapped_column(default=False)
    nodes_wanted: Mapped[dict[str, int]] = mapped_column(Json(dict[str, int]), default=dict)
    pool_supply: Mapped[list[Supply]] = mapped_column(Json(list[Supply]), default=list, server_default="[]")
    autoscaler_up: Mapped[bool | None]


class Node(Base):
    """A node as last seen, and its recent failures."""

    __tablename__ = "nodes"
    id: Mapped[str] = mapped_column(primary_key=True)
    offer: Mapped[stored.Node] = mapped_column(VersionedJson(stored.Node, version=1))
    losses: Mapped[list[float]] = mapped_column(Json(list[float]), default=list)
    """The times at which it recently lost a block."""
    avoided_until: Mapped[float] = mapped_column("shunned_until", default=0)
    avoided_for: Mapped[str] = mapped_column("shunned_for", default="")
    faults: Mapped[list[stored.NodeFault]] = mapped_column(
        Json(list[stored.NodeFault]), default=list, server_default="[]"
    )

    def recent_faults(self, now: float) -> list[stored.NodeFault]:
        return [fault for fault in self.faults if fault.is_recent(now)]

    def closes_to(self, tenant: str | None, now: float) -> bool:
        """A script can print any error, so it closes a node to others only if another tenant's agrees."""
        tenants = {fault.tenant for fault in self.recent_faults(now)}
        return tenant in tenants or len(tenants) > 1


class Tenant(Base):
    __tablename__ = "tenants"
    name: Mapped[str] = mapped_column(primary_key=True)
    guarantee: Mapped[wire.Quota] = mapped_column(Json(wire.Quota), default=wire.Quota())
    ceiling: Mapped[wire.Quota] = mapped_column(Json(wire.Quota), default=wire.Quota())
    weight: Mapped[float] = mapped_column(default=1)
    user_ceiling: Mapped[wire.Quota] = mapped_column(
        Json(wire.Quota), default=wire.Quota(), server_default="{}"
    )
    max_priority: Mapped[int | None]
    recent_share: Mapped[float] = mapped_column(default=0)
    user_shares: Mapped[dict[str, float]] = mapped_column(
        Json(dict[str, float]), default=dict, server_default="{}"
    )
    """The part of `recent_share` that is each user's."""
    recent_share_at: Mapped[float] = mapped_column(default=0)
    worker_s: Mapped[float] = mapped_column(default=0)
    cost: Mapped[float] = mapped_column(default=0)


class User(Base):
    __tablename__ = "users"
    name: Mapped[str] = mapped_column(primary_key=True)
    cluster_admin: Mapped[bool]


class Member(Base):
    __tablename__ = "members"
    user: Mapped[str] = mapped_column(ForeignKey(User.name, ondelete="CASCADE"), primary_key=True)
    tenant: Mapped[str] = mapped_column(ForeignKey(Tenant.name), primary_key=True)
    role: Mapped[Role] = mapped_column(_ROLE)


class Token(Base):
    """A token acts as its user, or else as a service with one role in one tenant. Revoking deletes it."""

    __tablename__ = "tokens"
    id: Mapped[str] = mapped_column(primary_key=True)
    sha256: Mapped[str] = mapped_column(unique=True)
    name: Mapped[str]
    user: Mapped[str | None] = mapped_column(ForeignKey(User.name, ondelete="CASCADE"))
    tenant: Mapped[str | None] = mapped_column(ForeignKey(Tenant.name))
    role: Mapped[Role | None] = mapped_column(_ROLE)
    created_by: Mapped[str]
    created_at: Mapped[float]
    expires_at: Mapped[float | None]


class SignIn(Base):
    """A secret that stands in for a token, in a browser's cookie or in a link."""

    __tablename__ = "sign_ins"
    sha256: Mapped[str] = mapped_column(primary_key=True)
    token_id: Mapped[str] = mapped_column(ForeignKey(Token.id, ondelete="CASCADE"))
    is_ticket: Mapped[bool]
    expires_at: Mapped[float]


class AuditEntry(Base):
    """An entry has no foreign keys, so that it outlives whatever it is about."""

    __tablename__ = "audit_entries"
    __table_args__ = (Index(None, "tenant", "id"), Index(None, "target", "id"), _NEW_IDS)
    id: Mapped[int] = mapped_column(Serial, primary_key=True)
    at: Mapped[float]
    actor: Mapped[str]
    token: Mapped[str]
    action: Mapped[str]
    tenant: Mapped[str | None]
    target: Mapped[str]
    detail: Mapped[str]


class Secret(Base):
    __tablename__ = "secrets"
    tenant: Mapped[str] = mapped_column(ForeignKey(Tenant.name), primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    sealed: Mapped[str]
    set_by: Mapped[str]
    set_at: Mapped[float]


class Upload(Base):
    __tablename__ = "uploads"
    digest: Mapped[str] = mapped_column(primary_key=True)
    tenant: Mapped[str] = mapped_column(ForeignKey(Tenant.name), primary_key=True)
    size_bytes: Mapped[int]
    created_at: Mapped[float]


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
        Index(None, "history_expired", "finished_at"),
        Index(None, "fingerprint", "started_at"),
        _NEW_IDS,
    )
    fingerprint: Mapped[str]
    """This is equal for runs of the same program, which will have the same speeds."""

    # What the user wants.
    spec: Mapped[JobSpec] = mapped_column(VersionedJson(JobSpec, version=1, marked=False))
    wanted_at: Mapped[float]
    stop: Mapped[str | None]
    """Why its search wants its training ended now."""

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
    """When its checkpoints are next due to be cleaned up."""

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
    def starts_over(self) -> bool:
        """Whether it loses its work when it is stopped: it is not resumable, and has shown no Loop."""
        has_loop = self.training is not None and self.training.unit == "samples"
        return not (has_loop or self.spec.saves_on_sigterm)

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
    __table_args__ = _NEW_IDS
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
    __table_args__ = _NEW_IDS
    id: Mapped[int] = mapped_column(Serial, primary_key=True)
    job_id: Mapped[str] = mapped_column(ForeignKey(Job.id), index=True)
    attempt: Mapped[int]
    block_id: Mapped[int | None]
    nodes: Mapped[list[str]] = mapped_column(Json(list[str]))
    """The node of each worker, by rank."""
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


class JobRecord(Base):
    """A row of a job's history. Ids rise within a job, since writers hold the lock on its row."""

    __abstract__ = True
    id: Mapped[int] = mapped_column(Serial, primary_key=True, sort_order=-1)
    job_id: Mapped[str] = mapped_column(ForeignKey(Job.id), sort_order=-1)
    at: Mapped[float] = mapped_column(sort_order=-1)


class Event(JobRecord):
    __tablename__ = "events"
    __table_args__ = (Index(None, "job_id", "id"), _NEW_IDS)
    kind: Mapped[str]
    """This may be any word, since a coordinator may have kinds that this release does not know."""
    message: Mapped[str]
    samples: Mapped[int]
    cost_s: Mapped[float] = mapped_column(default=0)
    cost_samples: Mapped[int] = mapped_column(default=0)


class MetricPoint(JobRecord):
    __tablename__ = "metric_points"
    __table_args__ = (
        Index(None, "job_id", "id"),
        Index(None, "job_id", "name", "samples", "rolled_back", "value"),  # A chart reads this alone.
        _NEW_IDS,
    )
    attempt: Mapped[int]
    name: Mapped[str]
    samples: Mapped[int]
    value: Mapped[float] = mapped_column(FloatOrNan, nullable=True)
    rolled_back: Mapped[bool] = mapped_column(default=False)


class LogLine(JobRecord):
    __tablename__ = "log_lines"
    __table_args__ = (Index(None, "job_id", "id"), _NEW_IDS)
    attempt: Mapped[int]
    block: Mapped[str]
    rank: Mapped[int]
    text: Mapped[str] = mapped_column(ExactText)


class Checkpoint(Base):
    __tablename__ = "checkpoints"
    job_id: Mapped[str] = mapped_column(ForeignKey(Job.id), primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    created_at: Mapped[float]
    epoch: Mapped[int]
    samples: Mapped[int]
    metrics: Mapped[dict[str, float]] = mapped_column(Json(dict[str, float]))
    size_bytes: Mapped[int]
    files: Mapped[list[str]] = mapped_column(Json(list[str]))
    pinned: Mapped[bool] = mapped_column(default=False)
    discarded: Mapped[bool] = mapped_column(default=False)
    """This is set before its files are deleted, so that nobody pins what is half gone."""
    holds: Mapped[int] = mapped_column(default=0)
    """How many models refer to it, plus the jobs and searches that were submitted to start from it."""


class Model(Base):
    """A model's version. The row outlives its removal, so that its number is never given to other weights."""

    __tablename__ = "models"
    __table_args__ = (UniqueConstraint("tenant", "name", "version"),)
    id: Mapped[int] = mapped_column(Serial, primary_key=True)
    tenant: Mapped[str] = mapped_column(ForeignKey(Tenant.name))
    name: Mapped[str]
    version: Mapped[int]
    description: Mapped[str]
    created_at: Mapped[float]
    created_by: Mapped[str]
    job_id: Mapped[str] = mapped_column(ForeignKey(Job.id))
    checkpoint: Mapped[str]
    """It is empty if the model is a copy of output files, which the last four columns describe."""
    removed: Mapped[bool] = mapped_column(default=False)
    output: Mapped[str | None]
    copy_id: Mapped[str | None]
    file_count: Mapped[int | None]
    size_bytes: Mapped[int | None]

    @property
    def reference(self) -> str:
        return f"{self.tenant}/{self.name}:{self.version}"


class ModelMetric(Base):
    """One of a model's finite metrics, for lists to sort by."""

    __tablename__ = "model_metrics"
    model_id: Mapped[int] = mapped_column(ForeignKey(Model.id), primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    value: Mapped[float]


class ModelShare(Base):
    __tablename__ = "model_shares"
    model_id: Mapped[int] = mapped_column(ForeignKey(Model.id), primary_key=True)
    tenant: Mapped[str] = mapped_column(ForeignKey(Tenant.name), primary_key=True)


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
    """What a job used in one hour."""

    __tablename__ = "usage"
    __table_args__ = (Index(None, "tenant", "hour_at"),)
    job_id: Mapped[str] = mapped_column(ForeignKey(Job.id), primary_key=True)
    hour_at: Mapped[int] = mapped_column(primary_key=True)
    tenant: Mapped[str] = mapped_column(ForeignKey(Tenant.name))
    worker_s: Mapped[float]
    gpu_s: Mapped[float]
    cost: Mapped[float]


class Search(Submitted):
    __tablename__ = "searches"
    __table_args__ = (UniqueConstraint("tenant", "idempotency_key"), Index(None, "state", "number"), _NEW_IDS)

    # What the user wants.
    spec: Mapped[SearchSpec] = mapped_column(VersionedJson(SearchSpec, version=1, marked=False))
    wanted_passed_on: Mapped[bool] = mapped_column("wish_passed_on", default=True)
    """Whether the open trials have been asked for what `wanted` says."""

    # Its status.
    made: Mapped[int] = mapped_column(default=0)
    ended: Mapped[int] = mapped_column(default=0)
    peak: Mapped[float | None]
    """The best value that any trial has ever reported."""
    elapsed_s: Mapped[float] = mapped_column(default=0)
    """How long it had run before `running_since`."""
    running_since: Mapped[float | None]
    ending: Mapped[str | None]
    """Which budget has run out."""


class Trial(Base):
    """A job's place in a search. These rows are all that a new driver needs."""

    __tablename__ = "trials"
    search_id: Mapped[str] = mapped_column(ForeignKey(Search.id), primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    job_id: Mapped[str] = mapped_column(ForeignKey(Job.id), unique=True)
    settings: Mapped[Settings] = mapped_column(Json(Settings))
    results: Mapped[list[stored.TrialResult]] = mapped_column(Json(stored.TrialResults), default=list)
    read_through: Mapped[int] = mapped_column(default=0)
    """The id of the last of its job's metric points that has been looked at."""
    value: Mapped[float | None]
    predicted: Mapped[float | None]
    counted_s: Mapped[float] = mapped_column(default=0)
    """How many of its worker-seconds are in its search's."""
    over_ceiling_since: Mapped[float | None] = mapped_column("barred_since")
    """When its tenant's ceiling fell below its minimum."""
    ended: Mapped[bool] = mapped_column(default=False)
