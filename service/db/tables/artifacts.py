"""What is in storage: uploads, checkpoints and models."""

from typing import Literal

from sqlalchemy import ForeignKey, UniqueConstraint
from sqlalchemy.orm import Mapped, mapped_column

from shoal.service.db.columns import Json, SafeText, Serial
from shoal.service.db.tables.base import Base
from shoal.service.db.tables.cluster import Tenant
from shoal.service.db.tables.jobs import Job


class Upload(Base):
    __tablename__ = "uploads"
    digest: Mapped[str] = mapped_column(primary_key=True)
    tenant: Mapped[str] = mapped_column(ForeignKey(Tenant.name), primary_key=True)
    size_bytes: Mapped[int]
    created_at: Mapped[float]
    state: Mapped[Literal["arriving", "stored", "sweeping"]] = mapped_column(
        SafeText, server_default="stored"
    )
    unused_since: Mapped[float | None] = mapped_column(index=True)
    """When it was last sent, or a job that used it went.

    It is null once the sweep has found it in use, and if release 0.1.0 stored it, which promised to keep it.
    """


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
    """How many models refer to it, plus the jobs and searches that start from it and are not deleted."""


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
    job_id: Mapped[str] = mapped_column(index=True)
    """The job's row stays until the model is removed, even if the job is deleted."""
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
