"""Jobs, and what they have recorded."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Query, Response
from fastapi.responses import StreamingResponse

from shoal.api.rest.bodies import Body
from shoal.api.rest.inputs import Caller, IdempotencyKey, LongPaging, Paging, States, TheService
from shoal.api.rest.routes.files import CsvResponse
from shoal.errors import Invalid
from shoal.search_spec import SearchSpec
from shoal.service import dry_run
from shoal.service.history import history
from shoal.service.jobs import jobs
from shoal.spec import MAX_WORKERS, JobSpec
from shoal.wire import MAX_PAGE, Event, Forecast, Job, JobPatch, LogLine, MetricPoint, Page

router = APIRouter(prefix="/jobs", tags=["jobs"])


@router.post("", status_code=201)
async def submit_job(
    service: TheService,
    caller: Caller,
    spec: Body[JobSpec],
    response: Response,
    idempotency_key: IdempotencyKey = None,
) -> Job:
    """Queues a job. The same spec with the same `Idempotency-Key` gives the same job."""
    if isinstance(spec, SearchSpec):
        raise Invalid("search: a job has no such section; send a search to /v1/searches")
    job = await asyncio.wrap_future(jobs.begin_submit(service, caller, spec, idempotency_key))
    response.headers["Location"] = f"/v1/jobs/{job.id}"
    return job


@router.post("/dry-run")
def dry_run_job(service: TheService, caller: Caller, spec: Body[JobSpec]) -> Forecast:
    """Checks a job's or a search's spec as a submit would, and says when it would start. Nothing is made."""
    return dry_run.forecast(service, caller, spec)


@router.get("")
def list_jobs(
    service: TheService,
    caller: Caller,
    page: Paging,
    tenant: str | None = None,
    state: States = None,
    name: str | None = None,
    owner: str | None = None,
    label: Annotated[
        list[str] | None, Query(max_length=50, description="`NAME=VALUE` or `NAME`. All must hold.")
    ] = None,
) -> Page[Job]:
    """Jobs, newest first."""
    return jobs.list_jobs(
        service, caller, tenant=tenant, states=state or (), name=name, owner=owner, labels=label or (), **page
    )


@router.get("/{job_id}")
def get_job(service: TheService, caller: Caller, job_id: str) -> Job:
    """The job as it stands."""
    return jobs.get(service, caller, job_id)


@router.patch("/{job_id}")
def patch_job(service: TheService, caller: Caller, job_id: str, body: Body[JobPatch]) -> Job:
    """Changes a job's name or labels, or an unfinished one's size or priority, without stopping it."""
    return jobs.patch(service, caller, job_id, body)


@router.post("/{job_id}/cancel")
def cancel_job(service: TheService, caller: Caller, job_id: str) -> Job:
    """Ends the job. Its state changes once its workers are gone. Safe to repeat."""
    return jobs.cancel(service, caller, job_id)


@router.post("/{job_id}/pause")
def pause_job(service: TheService, caller: Caller, job_id: str) -> Job:
    """Saves the job and frees its workers. Safe to repeat."""
    return jobs.pause(service, caller, job_id)


@router.post("/{job_id}/resume")
def resume_job(service: TheService, caller: Caller, job_id: str) -> Job:
    """Queues a paused job again. Safe to repeat."""
    return jobs.resume(service, caller, job_id)


@router.get("/{job_id}/events")
def list_events(service: TheService, caller: Caller, job_id: str, page: LongPaging) -> Page[Event]:
    """What happened, why, and what it cost. Oldest first."""
    return history.events(service, caller, job_id, **page)


@router.get("/{job_id}/metrics")
def list_metrics(
    service: TheService,
    caller: Caller,
    job_id: str,
    page: LongPaging,
    name: str | None = None,
    rolled_back: Annotated[bool, Query(description="Also those undone by a return to a checkpoint.")] = False,
) -> Page[MetricPoint]:
    """The job's metric points, oldest first."""
    return history.metrics(service, caller, job_id, name=name, rolled_back=rolled_back, **page)


@router.get("/{job_id}/metrics.csv", response_class=CsvResponse)
def export_metrics(service: TheService, caller: Caller, job_id: str, name: str | None = None) -> Response:
    """The job's metric points that were not undone, safe to open in a spreadsheet."""
    pieces = history.metrics_csv(service, caller, job_id, name=name)
    headers = {"Content-Disposition": f'attachment; filename="{job_id}.csv"'}
    return StreamingResponse(pieces, headers=headers, media_type=CsvResponse.media_type)


@router.get("/{job_id}/logs")
def list_logs(
    service: TheService,
    caller: Caller,
    job_id: str,
    page: LongPaging,
    attempt: Annotated[int | None, Query(ge=1, le=10**9)] = None,
    block: str | None = None,
    rank: Annotated[int | None, Query(ge=0, le=MAX_WORKERS)] = None,
    tail: Annotated[
        int | None, Query(ge=1, le=MAX_PAGE, description="Start this many lines from the end.")
    ] = None,
) -> Page[LogLine]:
    """What the workers of every attempt printed. Oldest first."""
    return history.logs(service, caller, job_id, attempt=attempt, block=block, rank=rank, tail=tail, **page)
