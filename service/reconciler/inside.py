"""Takes requests to look inside a job to its coordinator, and stores the answers and its workers' use."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from sqlalchemy import select
from sqlalchemy.orm import Session

from shoal.service.active.rows import ActiveRows
from shoal.service.coordinator import control
from shoal.service.coordinator.supervision import Answered, Inspect
from shoal.service.db import tables
from shoal.service.db.database import insert_many, is_outage
from shoal.service.jobs.inspections import PATIENCE_S
from shoal.service.reconciler import to_stored

_log = logging.getLogger(__name__)

_LOST = "A part of the answer could not be stored. See the server's log."
_OPEN = select(tables.Inspection).where(tables.Inspection.unanswered > 0)


def read_open(session: Session, now: float) -> defaultdict[tuple[str, int], list[control.Inspection]]:
    """The requests that await an answer, by job and attempt."""
    found = defaultdict(list)
    for row in session.scalars(_OPEN):
        request = row.request
        order = Inspect(row.id, request.command, request.time_limit_s, request.gpus)
        workers = [(worker.block, worker.rank) for worker in request.workers]
        # Past its deadline, whoever asked has been told that it failed, and would not expect it to run.
        stop = row.cancelled or now > row.deadline
        found[row.job_id, row.attempt].append(control.Inspection(order, workers, stop))
    return found


def store(rows: ActiveRows, job: tables.Job, records: control.Records) -> None:
    """Drops what cannot be stored, which would otherwise hold up the job's checkpoints and its end."""
    if records.use:
        use = [_use_row(job, one) for one in records.use]
        _succeeds(rows, job, lambda: insert_many(rows.session, tables.WorkerUse, use))
    if records.answers and not _succeeds(rows, job, lambda: _store_answers(rows, job, records.answers)):
        _succeeds(rows, job, lambda: _store_answers(rows, job, [_as_lost(one) for one in records.answers]))


def _succeeds(rows: ActiveRows, job: tables.Job, write: Callable[[], None]) -> bool:
    rows.session.flush()  # A failure of an earlier change must not be passed over.
    try:
        with rows.session.begin_nested():
            write()
    except Exception as error:
        if is_outage(error):
            raise
        _log.exception("Could not store the use or the answers of the workers of job %s.", job.id)
        return False
    return True


def _as_lost(record: control.WorkerAnswer) -> control.WorkerAnswer:
    inspection = record.answered.inspection
    if record.answered.last:
        return replace(record, answered=Answered(inspection, last=True, problem=_LOST))
    return replace(record, answered=Answered(inspection, stderr=f"[shoal] {_LOST}\n"))


def _store_answers(rows: ActiveRows, job: tables.Job, records: Sequence[control.WorkerAnswer]) -> None:
    awaited = {row.id: row for row in rows.session.scalars(_OPEN.filter_by(job_id=job.id))}
    for record in records:
        answered = record.answered
        if (inspection := awaited.get(answered.inspection)) is None:
            continue  # It has been pruned.
        inspection.unanswered -= answered.last
        # It has begun, and so within `PATIENCE_S`. As much again is left for the last answer to arrive.
        latest = inspection.at + inspection.request.time_limit_s + 2 * PATIENCE_S
        inspection.deadline = latest if inspection.unanswered else rows.now
        rows.session.add(
            tables.InspectionAnswer(
                job_id=job.id,
                at=record.at,
                inspection=inspection.id,
                block=record.block,
                rank=record.rank,
                last=answered.last,
                answer=to_stored.answer(answered),
            )
        )


def _use_row(job: tables.Job, record: control.WorkerUse) -> dict[str, object]:
    used = record.used
    busy = [gpu.busy for gpu in used.gpus if gpu.busy is not None]
    held = [gpu.memory_bytes for gpu in used.gpus if gpu.memory_bytes is not None]
    return {
        "job_id": job.id,
        "at": record.at,
        "block": record.block,
        "rank": record.rank,
        "step_s": 0,
        "seconds": used.seconds,
        "cpus": used.cpus,
        "memory_bytes": used.memory_bytes,
        "gpu_busy": sum(busy) / len(busy) if busy else None,
        "gpu_memory_bytes": sum(held) if held else None,
        "gpu_with_others": any(gpu.with_others for gpu in used.gpus),
    }
