"""The list of jobs."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response

from shoal.api.rest.inputs import TheService
from shoal.api.web.guards import Viewer
from shoal.api.web.rendering import render
from shoal.service.jobs import browse
from shoal.service.tenants import tenants
from shoal.wire import MAX_PAGE, JobState

router = APIRouter()


@router.get("/jobs")
def show(
    request: Request,
    service: TheService,
    viewer: Viewer,
    q: Annotated[str, Query(max_length=200)] = "",
    tenant: str = "",
    state: JobState | None = None,
    sort: browse.Sort = "submitted",
    order: Literal["asc", "desc"] = "desc",
    page: int = 1,
) -> Response:
    listing = browse.browse(
        service,
        viewer,
        text=q,
        tenant=tenant or None,
        state=state,
        sort=sort,
        descending=order == "desc",
        page=page,
    )
    return render(
        request,
        "jobs.html",
        listing=listing,
        asked={"q": q, "tenant": tenant, "state": state, "sort": sort, "order": order},
        states=list(JobState),
        tenants=tenants.list_tenants(service, viewer, limit=MAX_PAGE).items,
    )
