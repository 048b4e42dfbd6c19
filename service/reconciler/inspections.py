"""Carries requests to look inside a job to its coordinator, and stores the answers."""

from collections import defaultdict
from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from shoal.service.active.rows import ActiveRows
from shoal.service.coordinator import control
from shoal.service.coordinator.supervision import Inspect
from shoal.service.db import tables
from shoal.service.jobs.inspections import PATIENCE_S
from shoal.service.reconciler import to_stored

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


def store_answers(rows: ActiveRows, job: tables.Job, records: Sequence[control.WorkerAnswer]) -> None:
    if not records:
        return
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
