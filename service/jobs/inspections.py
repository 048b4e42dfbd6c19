"""Requests for a job's stacks, or to run a command beside one of its workers.

A request is a row. The reconciler takes it to the job's coordinator, and stores the answers as rows too, so
any replica can take a request and any other can give its result.
"""

import shlex
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Select, delete, func, select
from sqlalchemy.orm import Session

from shoal import inside_wire as wire
from shoal.access_wire import Role
from shoal.errors import Conflict, Forbidden, NotFound
from shoal.service.context import Context
from shoal.service.db import stored, tables
from shoal.service.db.job_state import add_event
from shoal.service.db.paging import paginate
from shoal.service.db.replies import from_row
from shoal.service.identity import audit
from shoal.service.identity.auth import Caller, find_job
from shoal.service.jobs.jobs import changing

PATIENCE_S = 60.0
"""How long a request may take to reach its workers, and their answers to come back."""
KEPT_S = 3600.0
MOST_OPEN = 16
MOST_KEPT = 100

_STACKS_S = 20.0
_PAGE_ANSWERS = 20
_PRUNED_AT_ONCE = 20
_MOST_NAMED = 8


def request_stacks(context: Context, caller: Caller, job_id: str, new: wire.NewStacks) -> wire.Stacks:
    with changing(context, caller, tables.Job, job_id) as (session, job):
        row = _add(
            session, job, stored.InspectionRequest(_workers(session, job, new.worker), None, _STACKS_S)
        )
        audit.record(session, caller, "job.stacks", job.tenant, job.id, new.worker or "")
    return from_row(wire.Stacks, row, done=False)


def stacks(context: Context, caller: Caller, job_id: str, stacks_id: int) -> wire.Stacks:
    """The stacks, each with all the threads that have it. Main threads come first, and then the rarest."""
    with context.database.read() as session:
        job = find_job(session, caller, job_id)
        caller.require(Role.MEMBER, job.tenant)
        row = _find(session, job, stacks_id, is_exec=False)
        given_up = _why_given_up(session, row)
        if row.unanswered and not given_up:
            return from_row(wire.Stacks, row, done=False)
        last = session.scalars(_answers_to(row).filter_by(last=True))
        answers = {(one.block, one.rank): one.answer for one in last}
    threads: dict[tuple[str, ...], list[wire.Thread]] = defaultdict(list)
    problems: dict[str, list[str]] = defaultdict(list)
    for worker in row.request.workers:
        answer = answers.get((worker.block, worker.rank)) or stored.Answer(problem=given_up)
        if answer.problem:
            problems[answer.problem].append(_name(worker))
        for stack in answer.stacks:
            threads[tuple(stack.frames)] += [
                from_row(wire.Thread, one, worker=_name(worker), host=worker.host) for one in stack.threads
            ]
    found = [wire.Stack(frames=list(frames), threads=own) for frames, own in threads.items()]
    return from_row(wire.Stacks, row, done=True, stacks=sorted(found, key=_interest), problems=problems)


def start_exec(context: Context, caller: Caller, job_id: str, new: wire.NewExec) -> wire.Exec:
    with changing(context, caller, tables.Job, job_id) as (session, job):
        _require_owner(caller, job)
        worker = _workers(session, job, new.worker)[0]
        row = _add(session, job, stored.InspectionRequest([worker], new.command, new.time_limit_s, new.gpus))
        where = f"on {_name(worker)}{', with its GPUs' * new.gpus}"
        audit.record(session, caller, "job.exec", job.tenant, job.id, f"{where}: {shlex.join(new.command)}")
        # The command may change the job's files. Its words are for the audit trail, which fewer can read.
        add_event(session, job, "requested", f"{caller.name} asked to run a command {where}.", row.at)
    return _describe(row)


def read_exec(
    context: Context, caller: Caller, job_id: str, exec_id: int, cursor: str | None = None
) -> wire.Exec:
    """The command's output after the cursor, and with the last of that, how it ended."""
    with context.database.read() as session:
        job = find_job(session, caller, job_id)
        _require_owner(caller, job)
        row = _find(session, job, exec_id, is_exec=True)
        # This is read first, so that no output can be stored between the last page and the end.
        given_up = _why_given_up(session, row)
        page = paginate(session, _answers_to(row), tables.InspectionAnswer.id, cursor, _PAGE_ANSWERS)
        is_over = page.next is None and (given_up or not row.unanswered)
        last = session.scalar(_answers_to(row).filter_by(last=True)) if is_over else None
    output = [
        wire.Printed(stream=stream, text=text)
        for one in page.items
        for stream in ("stdout", "stderr")
        if (text := getattr(one.answer, stream))
    ]
    described = _describe(row, output=output, cursor=str(page.items[-1].id) if page.items else cursor or "0")
    if is_over:
        ending = last.answer if last and not row.unanswered else stored.Answer(problem=given_up)
        described.done, described.exit_status, described.problem = True, ending.exit_status, ending.problem
    return described


def cancel_exec(context: Context, caller: Caller, job_id: str, exec_id: int) -> wire.Exec:
    with changing(context, caller, tables.Job, job_id) as (session, job):
        _require_owner(caller, job)
        row = _find(session, job, exec_id, is_exec=True)
        if row.unanswered and not row.cancelled:
            row.cancelled = True
            audit.record(
                session, caller, "job.exec_cancel", job.tenant, job.id, _name(row.request.workers[0])
            )
    return _describe(row)


def prune(context: Context, now: float) -> None:
    """Deletes the requests that have been over for `KEPT_S`, with their answers."""
    due = select(tables.Inspection).where(tables.Inspection.deadline < now - KEPT_S).limit(_PRUNED_AT_ONCE)
    while True:
        with context.lease.write() as session:
            if not (rows := session.scalars(due).all()):
                return
            _delete(session, rows)


def _require_owner(caller: Caller, job: tables.Job) -> None:
    caller.require(Role.MEMBER, job.tenant)
    if not caller.manages(job.owner, job.tenant):
        raise Forbidden(f"Only the job's owner and the admins of tenant {job.tenant} may run commands in it.")


def _workers(session: Session, job: tables.Job, chosen: str | None) -> list[stored.InspectedWorker]:
    """Those that are starting or leaving count too, since that is when a job often hangs."""
    query = select(tables.Assignment).filter_by(job_id=job.id, ended_at=None).order_by(tables.Assignment.id)
    blocks = [one for one in session.scalars(query) if one.called_in and one.phase != "dead"]
    workers = [
        stored.InspectedWorker(block.name, rank, block.hosts.get(node))
        for block in sorted(blocks, key=lambda block: not block.working)
        for rank, node in enumerate(block.nodes)
    ]
    if not workers:
        raise Conflict(f"Job {job.id} has no workers to look inside: it is in state {job.state}.")
    if found := [worker for worker in workers if chosen in (None, worker.block, _name(worker))]:
        return found
    names = ", ".join(map(_name, workers[:_MOST_NAMED])) + ", and more" * (len(workers) > _MOST_NAMED)
    raise NotFound(f"Job {job.id} has no worker {chosen} now. It has {names}.")


def _add(session: Session, job: tables.Job, request: stored.InspectionRequest) -> tables.Inspection:
    table, now = tables.Inspection, time.time()
    is_open = (table.attempt == job.attempts) & (table.unanswered > 0) & (table.deadline > now)
    if session.execute(select(func.count()).where(table.job_id == job.id, is_open)).scalar_one() >= MOST_OPEN:
        raise Conflict(f"Job {job.id} already has {MOST_OPEN} commands or requests for stacks under way.")
    over = select(table).where(table.job_id == job.id, ~is_open).order_by(table.id.desc())
    _delete(session, session.scalars(over.offset(MOST_KEPT)).all())
    row = table(
        job_id=job.id,
        at=now,
        attempt=job.attempts,
        request=request,
        unanswered=len(request.workers),
        deadline=now + PATIENCE_S,
    )
    session.add(row)
    session.flush()
    return row


def _delete(session: Session, rows: Sequence[tables.Inspection]) -> None:
    for row in rows:
        session.execute(delete(tables.InspectionAnswer).filter_by(job_id=row.job_id, inspection=row.id))
        session.execute(delete(tables.Inspection).filter_by(id=row.id))


def _find(session: Session, job: tables.Job, row_id: int, *, is_exec: bool) -> tables.Inspection:
    row = session.scalar(select(tables.Inspection).filter_by(job_id=job.id, id=row_id))
    if row is None or bool(row.request.command) != is_exec:
        what = "command" if is_exec else "request for stacks"
        raise NotFound(f"Job {job.id} has no {what} {row_id}. Each is kept for an hour at most.")
    return row


def _why_given_up(session: Session, row: tables.Inspection) -> str | None:
    """Why the answers that are missing will not come, if so. It brings the row up to date."""
    attempt = session.get_one(tables.Attempt, (row.job_id, row.attempt))
    session.refresh(row)  # An attempt's last answers may have been stored in the turn that ended it.
    if attempt.ended_at is not None:
        return "The worker has ended."
    if time.time() > row.deadline:
        return "The worker did not answer in time. The job's coordinator or the cluster may be cut off."
    return None


def _answers_to(row: tables.Inspection) -> Select[tables.InspectionAnswer]:
    return select(tables.InspectionAnswer).filter_by(job_id=row.job_id, inspection=row.id)


def _describe(row: tables.Inspection, **fields: Any) -> wire.Exec:
    worker = row.request.workers[0]
    return wire.Exec(id=row.id, worker=_name(worker), host=worker.host, **fields)


def _name(worker: stored.InspectedWorker) -> str:
    return f"{worker.block}/{worker.rank}"


def _interest(stack: wire.Stack) -> tuple[bool, bool, int]:
    """The worker that is somewhere else than the others is usually the one that they wait for."""
    main = [thread for thread in stack.threads if thread.name == "MainThread"]
    return not main, all(thread.process == "pt_data_worker" for thread in main), len(stack.threads)
