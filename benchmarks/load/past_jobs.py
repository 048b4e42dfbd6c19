"""Finished jobs, made up and written straight to the database, with the rows that a real one leaves."""

import time
from typing import Any

from sqlalchemy import func, insert, literal, select, text
from sqlalchemy.orm import Session

from shoal.service.db import tables
from shoal.service.db.database import Database, insert_many
from shoal.service.db.stored import TrainingStatus
from shoal.service.jobs import admission
from shoal.spec import JobSpec
from shoal.wire import JobState

TENANTS = [f"team-{number}" for number in range(10)]
SPEC = {"command": "python train.py", "params": {"lr": 0.1, "epochs": 90}, "workers": {"max": 4, "gpus": 0}}
_BATCH = 10_000


def job_id(number: int) -> str:
    return f"j{number:010x}"


def add(database: Database, numbers: range) -> None:
    """Adds jobs, one in ten failed. All ran `SPEC`, so each counts as an earlier run of a new submit."""
    now, spec = time.time(), JobSpec.model_validate(SPEC)
    common = {
        "spec": spec,
        "fingerprint": admission.fingerprint(spec),
        "request_sha256": "0" * 64,
        "reason": "The script finished.",
        "metrics": {"loss": 0.1, "accuracy": 0.9},
        "training": TrainingStatus(1000, 1000, 100, 10, 10, 10, 10, 2, 4, samples_per_s=50.0, finishing=True),
        "attempts": 1,
    } | dict.fromkeys(("submitted_at", "wanted_at", "started_at", "finished_at"), now)
    with database.write() as session:
        for name in TENANTS:
            session.merge(tables.Tenant(name=name))
        before = session.scalar(select(func.max(tables.Job.number))) or 0
        for start in range(0, len(numbers), _BATCH):
            rows = [
                common
                | {"id": job_id(number), "name": f"run-{number}", "tenant": TENANTS[number % len(TENANTS)]}
                | {"state": JobState.SUCCEEDED if number // 10 % 10 else JobState.FAILED}
                for number in numbers[start : start + _BATCH]
            ]
            insert_many(session, tables.Job, rows)
        _add_histories(session, before, now)
    if database.is_shared:
        with database.write() as session:
            session.execute(text("ANALYZE"))  # As autovacuum would have, had they come one by one.


def _add_histories(session: Session, before: int, now: float) -> None:
    def each(table: type[tables.Base], **values: Any) -> None:
        columns = [literal(value, table.__table__.c[name].type) for name, value in values.items()]
        made = select(tables.Job.id, *columns).where(tables.Job.number > before)
        session.execute(insert(table).from_select(["job_id", *values], made))

    for kind in ("queued", "running", "succeeded"):
        each(tables.Event, at=now, kind=kind, message="", samples=0)
    each(tables.Attempt, number=1, secret="", started_at=now, ended_at=now)
    each(tables.Assignment, attempt=1, nodes=["gone"], pids=[], phase_at=now, ended_at=now)
    each(tables.MetricPoint, at=now, attempt=1, name="loss", samples=1000, value=0.1)
    shape = dict.fromkeys(("workers", "nodes", "blocks", "batch_size", "local_steps", "block_rounds"), 1)
    each(tables.StepTiming, **shape, steps=100, step_s=0.1, sync_s=0.01, measured_at=now)
