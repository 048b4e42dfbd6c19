"""What the REST API returns about the storage that tenants and jobs use."""

from datetime import datetime

from pydantic import Field

from shoal.wire import JobState, Page, Reply


class Stored(Reply):
    """An amount of storage, by kind."""

    checkpoint_bytes: int = Field(description="Without those that are models.")
    output_bytes: int
    log_bytes: int = Field(description="Logs lie in the database.")
    model_bytes: int = Field(description="Registered checkpoints, and models' copies of outputs.")
    total_bytes: int


class JobStorage(Stored):
    """What one job keeps, without the uploads and frozen weights that jobs share."""

    job: str
    name: str
    owner: str | None
    search: str | None = Field(description="The search of which it is a trial, and with which it is deleted.")
    state: JobState
    finished_at: datetime | None


class TenantStorage(Stored):
    """What a tenant keeps. Its checkpoints include frozen weights, and those held from deleted jobs."""

    tenant: str
    upload_bytes: int
    quota_bytes: int | None
    delete_after_days: float | None


class StorageReport(Page[JobStorage], TenantStorage):
    """What a tenant keeps: in all, and by job, the largest first."""
