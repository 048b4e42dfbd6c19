"""Looking inside a job: what its workers use, their stacks, and commands beside them."""

from typing import Annotated

from fastapi import APIRouter, Path, Query

from shoal.api.rest.bodies import Body
from shoal.api.rest.inputs import Caller, Cursor, LongPaging, TheService
from shoal.inside_wire import Exec, NewExec, NewStacks, Stacks, WorkerName, WorkerUse
from shoal.service.history import worker_use
from shoal.service.jobs import inspections
from shoal.wire import Page

router = APIRouter(prefix="/jobs/{job_id}", tags=["jobs"])

RequestId = Annotated[int, Path(ge=1, le=10**15)]


@router.get("/worker-use")
def list_worker_use(
    service: TheService,
    caller: Caller,
    job_id: str,
    page: LongPaging,
    worker: WorkerName | None = None,
    latest: Annotated[bool, Query(description="Only the last point of each of its latest workers.")] = False,
) -> Page[WorkerUse]:
    """The CPU, memory and GPU use of the job's workers, oldest first."""
    return worker_use.points(service, caller, job_id, worker=worker, latest=latest, **page)


@router.post("/stacks", status_code=201)
def request_stacks(service: TheService, caller: Caller, job_id: str, body: Body[NewStacks]) -> Stacks:
    """Asks the job's workers for their Python stacks. Read the request until it is `done`."""
    return inspections.request_stacks(service, caller, job_id, body)


@router.get("/stacks/{stacks_id}")
def get_stacks(service: TheService, caller: Caller, job_id: str, stacks_id: RequestId) -> Stacks:
    """The stacks, once every worker has answered or been given up."""
    return inspections.stacks(service, caller, job_id, stacks_id)


@router.post("/execs", status_code=201)
def start_exec(service: TheService, caller: Caller, job_id: str, body: Body[NewExec]) -> Exec:
    """Runs a command beside one worker, at most once. For the job's owner and the tenant's admins."""
    return inspections.start_exec(service, caller, job_id, body)


@router.get("/execs/{exec_id}")
def get_exec(
    service: TheService, caller: Caller, job_id: str, exec_id: RequestId, cursor: Cursor = None
) -> Exec:
    """The command's output after the cursor, and once it is `done`, how it ended."""
    return inspections.read_exec(service, caller, job_id, exec_id, cursor)


@router.post("/execs/{exec_id}/cancel")
def cancel_exec(service: TheService, caller: Caller, job_id: str, exec_id: RequestId) -> Exec:
    """Ends the command, or keeps it from starting. Safe to repeat."""
    return inspections.cancel_exec(service, caller, job_id, exec_id)
