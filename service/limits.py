"""The limits that an admin can change. Those that are fixed stand beside the code that they protect."""

from pydantic import Field
from pydantic_settings import BaseSettings, SettingsConfigDict


class Limits(BaseSettings):
    """Each is read from the environment: `max_queued_jobs` from `SHOAL_MAX_QUEUED_JOBS`, and so on."""

    model_config = SettingsConfigDict(env_prefix="SHOAL_", env_ignore_empty=True)

    max_requests_per_s: int = Field(500, ge=1, description="For each token, on each replica.")
    max_queued_jobs: int = Field(10_000, ge=1, description="For each tenant, paused jobs included.")
    max_running_searches: int = Field(8, ge=1, description="Over all tenants: each has a driver process.")
    max_log_bytes: int = Field(200_000_000, ge=1, description="For each job, over all its attempts.")
    max_idle_gpu_s: float = Field(1800, gt=0, description="Before the job gets an event. It trains on.")
    max_metric_points: int = Field(5_000_000, ge=1, description="For each job, over all its attempts.")
