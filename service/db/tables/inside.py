"""What a job's workers use, and requests to look inside them."""

from sqlalchemy import Index
from sqlalchemy.orm import Mapped, mapped_column

from shoal.service.db import stored
from shoal.service.db.columns import VersionedJson
from shoal.service.db.tables.base import NEW_IDS
from shoal.service.db.tables.history import JobRecord


class WorkerUse(JobRecord):
    """What one worker used in the `seconds` before `at`. A worker's rows are in the order of their ids."""

    __tablename__ = "worker_use"
    __table_args__ = (
        Index(None, "job_id", "id"),
        Index(None, "job_id", "block", "rank", "id"),
        Index(None, "job_id", "step_s", "at"),
        NEW_IDS,
    )
    block: Mapped[str]
    rank: Mapped[int]
    step_s: Mapped[int]
    """The length of the periods within which rows were merged into this one. It is 0 for a measurement."""
    seconds: Mapped[float]
    cpus: Mapped[float]
    memory_bytes: Mapped[int]
    gpu_busy: Mapped[float | None]
    gpu_memory_bytes: Mapped[int | None]
    gpu_with_others: Mapped[bool]


class Inspection(JobRecord):
    """A request for some workers' stacks, or to run a command beside one."""

    __tablename__ = "inspections"
    __table_args__ = (Index(None, "job_id", "id"), NEW_IDS)
    attempt: Mapped[int]
    """Only this attempt's coordinator is sent it, which is why it can never be carried out twice."""
    request: Mapped[stored.InspectionRequest] = mapped_column(
        VersionedJson(stored.InspectionRequest, version=1)
    )
    unanswered: Mapped[int] = mapped_column(index=True)
    """How many of its workers have yet to give their last answer."""
    deadline: Mapped[float]
    """When it is given up; or once all have answered, when the last did."""
    cancelled: Mapped[bool] = mapped_column(default=False)


class InspectionAnswer(JobRecord):
    __tablename__ = "inspection_answers"
    __table_args__ = (Index(None, "job_id", "inspection", "id"), NEW_IDS)
    inspection: Mapped[int]
    block: Mapped[str]
    rank: Mapped[int]
    last: Mapped[bool]
    answer: Mapped[stored.Answer] = mapped_column(VersionedJson(stored.Answer, version=1, cached=False))
    """It is read once, and thousands of them would fill the server's memory."""
