"""What tenants and their jobs keep in storage, and the pages that confirm a deletion."""

from urllib.parse import urlencode

from fastapi import APIRouter, Request, Response

from shoal.api.rest.inputs import TheService
from shoal.api.web.guards import Viewer
from shoal.api.web.paging import PAGE_SIZE, TheTrail
from shoal.api.web.rendering import redirect, render
from shoal.service.artifacts import storage_use
from shoal.service.db import tables
from shoal.service.deletion import marking
from shoal.wire import MAX_PAGE

router = APIRouter()


@router.get("/storage")
def show(
    request: Request, service: TheService, viewer: Viewer, trail: TheTrail, tenant: str = ""
) -> Response:
    tenants = storage_use.list_tenants(service, viewer, limit=MAX_PAGE).items
    chosen = tenant or (max(tenants, key=lambda one: one.total_bytes).tenant if tenants else None)
    report = (
        storage_use.of_tenant(service, viewer, chosen, cursor=trail.cursor, limit=PAGE_SIZE)
        if chosen
        else None
    )
    return render(
        request, "storage.html", tenants=tenants, report=report, trail=trail, next=report and report.next
    )


@router.get("/jobs/{job_id}/delete")
def confirm_job(
    request: Request, service: TheService, viewer: Viewer, job_id: str, storage_of: str = ""
) -> Response:
    preview = marking.preview(service, viewer, tables.Job, job_id)
    return render(
        request,
        "delete.html",
        kind="job",
        path=f"/jobs/{job_id}",
        id=job_id,
        preview=preview,
        storage_of=storage_of,
    )


@router.post("/jobs/{job_id}/delete")
def delete_job(service: TheService, viewer: Viewer, job_id: str, storage_of: str = "") -> Response:
    marking.delete(service, viewer, tables.Job, job_id)
    return _back("/jobs", storage_of)


@router.get("/searches/{search_id}/delete")
def confirm_search(
    request: Request, service: TheService, viewer: Viewer, search_id: str, storage_of: str = ""
) -> Response:
    preview, path = marking.preview(service, viewer, tables.Search, search_id), f"/searches/{search_id}"
    return render(
        request, "delete.html", kind="search", path=path, id=search_id, preview=preview, storage_of=storage_of
    )


@router.post("/searches/{search_id}/delete")
def delete_search(service: TheService, viewer: Viewer, search_id: str, storage_of: str = "") -> Response:
    marking.delete(service, viewer, tables.Search, search_id)
    return _back("/searches", storage_of)


def _back(to_list: str, storage_of: str) -> Response:
    """Whoever came from a tenant's storage returns there, since they may have more to clear."""
    return redirect(f"/storage?{urlencode({'tenant': storage_of})}" if storage_of else to_list)
