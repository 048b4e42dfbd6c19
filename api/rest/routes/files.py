"""Uploads, checkpoints and outputs."""

from typing import Annotated, Any
from urllib.parse import quote

from fastapi import APIRouter, Depends, Response
from fastapi.responses import StreamingResponse
from starlette.convertors import PathConvertor, register_url_convertor

from shoal.api.rest.bodies import ArchiveBody, Body
from shoal.api.rest.inputs import Caller, LongPaging, Paging, TheService
from shoal.service.artifacts import files, uploads
from shoal.upload import archive
from shoal.wire import Checkpoint, CheckpointPatch, Output, Page, Upload

router = APIRouter(tags=["files"])

_BINARY = {"schema": {"type": "string", "format": "binary"}}
_TAKES_ARCHIVE = {"requestBody": {"required": True, "content": {"application/gzip": _BINARY}}}
GIVES_FILE: dict[int | str, dict[str, Any]] = {200: {"content": {"application/octet-stream": _BINARY}}}


class _FilePath(PathConvertor):
    """Unlike Starlette's `path`, it takes a name with a line break as it is."""

    regex = "(?s:.*)"


register_url_convertor("file_path", _FilePath())


class CsvResponse(Response):
    media_type = "text/csv"


def _upload_tenant(service: TheService, caller: Caller, tenant: str | None = None) -> str:
    return uploads.tenant_for(service, caller, tenant)


UploadTenant = Annotated[str, Depends(_upload_tenant)]
"""The tenant that uploads. It comes before the body, so that a refused upload is never read."""


@router.post("/uploads", status_code=201, openapi_extra=_TAKES_ARCHIVE)
def upload(service: TheService, caller: Caller, tenant: UploadTenant, body: ArchiveBody) -> Upload:
    """Stores a folder, sent as a gzipped tar archive, for a spec to name by `code: DIGEST`."""
    archive.check(body)
    body.seek(0)
    return uploads.store(service, caller, body, tenant)


@router.get("/jobs/{job_id}/checkpoints")
def list_checkpoints(service: TheService, caller: Caller, job_id: str, page: Paging) -> Page[Checkpoint]:
    """The job's checkpoints, newest first."""
    return files.checkpoints(service, caller, job_id, **page)


@router.patch("/jobs/{job_id}/checkpoints/{name}")
def patch_checkpoint(
    service: TheService, caller: Caller, job_id: str, name: str, body: Body[CheckpointPatch]
) -> Checkpoint:
    """Pins or unpins a checkpoint."""
    return files.pin(service, caller, job_id, name, body.pinned)


@router.get(
    "/jobs/{job_id}/checkpoints/{name}/{file}", response_class=StreamingResponse, responses=GIVES_FILE
)
def get_checkpoint_file(
    service: TheService, caller: Caller, job_id: str, name: str, file: str
) -> StreamingResponse:
    """One file of a checkpoint, whose name may also be `latest` or `best`."""
    return attachment(files.checkpoint_file(service, caller, job_id, name, file), file)


@router.get("/jobs/{job_id}/outputs")
def list_outputs(service: TheService, caller: Caller, job_id: str, page: LongPaging) -> Page[Output]:
    """The files that the job left in `./output`, and in its spec's `outputs`."""
    return files.outputs(service, caller, job_id, **page)


@router.get("/jobs/{job_id}/outputs/{path:file_path}", response_class=StreamingResponse, responses=GIVES_FILE)
def get_output(service: TheService, caller: Caller, job_id: str, path: str) -> StreamingResponse:
    """One of the job's outputs."""
    return attachment(files.output_file(service, caller, job_id, path), path.rpartition("/")[2])


def csv_attachment(table: str, stem: str) -> CsvResponse:
    return CsvResponse(table, headers={"Content-Disposition": f'attachment; filename="{stem}.csv"'})


def attachment(download: files.Download, name: str) -> StreamingResponse:
    """A file as a download. A browser never shows it as a page, whatever its name or content."""
    quoted = quote(name, safe="")
    headers = {
        "Content-Length": str(download.size_bytes),
        "Content-Disposition": f"attachment; filename=\"{quoted}\"; filename*=UTF-8''{quoted}",
        "X-Content-Type-Options": "nosniff",
    }
    return StreamingResponse(download.chunks, headers=headers, media_type="application/octet-stream")
