"""Continuing a job that is over, as a new job."""

from fastapi import APIRouter, Response

from shoal.api.rest.bodies import Body
from shoal.api.rest.inputs import Caller, IdempotencyKey, TheService
from shoal.continue_wire import ContinueRequest
from shoal.service.jobs import continuing
from shoal.wire import Job

router = APIRouter(prefix="/jobs", tags=["jobs"])


@router.post("/{job_id}/continue", status_code=201)
def continue_job(
    service: TheService,
    caller: Caller,
    job_id: str,
    body: Body[ContinueRequest],
    response: Response,
    idempotency_key: IdempotencyKey = None,
) -> Job:
    """Queues a new job with this one's state. The same request and `Idempotency-Key` give the same job."""
    settings = body.settings | ({"code": body.code} if body.code else {})
    job = continuing.continue_job(service, caller, job_id, settings, idempotency_key)
    response.headers["Location"] = f"/v1/jobs/{job.id}"
    return job
