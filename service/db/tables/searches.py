"""Searches and their trials."""

from sqlalchemy import ForeignKey, Index, UniqueConstraint
from sqlalchemy.orm import Mapped, mapped_column

from shoal.search_spec import SearchSpec, Settings
from shoal.service.db import stored
from shoal.service.db.columns import Json, VersionedJson
from shoal.service.db.tables.base import NEW_IDS, Base, index_unless_null
from shoal.service.db.tables.jobs import Job, Submitted


class Search(Submitted):
    __tablename__ = "searches"
    __table_args__ = (
        UniqueConstraint("tenant", "idempotency_key"),
        Index(None, "state", "number"),
        index_unless_null("deleted_at"),
        NEW_IDS,
    )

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
