"""A job's events, metric points and log."""

from sqlalchemy import ForeignKey, Index
from sqlalchemy.orm import Mapped, mapped_column

from shoal.service.db.columns import ExactText, FloatOrNan, Serial
from shoal.service.db.tables.base import NEW_IDS, Base
from shoal.service.db.tables.jobs import Job


class JobRecord(Base):
    """A row of a job's history. Ids rise within a job, since writers hold the lock on its row."""

    __abstract__ = True
    id: Mapped[int] = mapped_column(Serial, primary_key=True, sort_order=-1)
    job_id: Mapped[str] = mapped_column(ForeignKey(Job.id), sort_order=-1)
    at: Mapped[float] = mapped_column(sort_order=-1)


class Event(JobRecord):
    __tablename__ = "events"
    __table_args__ = (Index(None, "job_id", "id"), NEW_IDS)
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
        NEW_IDS,
    )
    attempt: Mapped[int]
    name: Mapped[str]
    samples: Mapped[int]
    value: Mapped[float] = mapped_column(FloatOrNan, nullable=True)
    rolled_back: Mapped[bool] = mapped_column(default=False)


class LogLine(JobRecord):
    __tablename__ = "log_lines"
    __table_args__ = (Index(None, "job_id", "id"), NEW_IDS)
    attempt: Mapped[int]
    block: Mapped[str]
    rank: Mapped[int]
    text: Mapped[str] = mapped_column(ExactText)
