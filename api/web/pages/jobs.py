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

Order = Literal["asc", "desc"]

_FIRST_ORDERS: dict[browse.Sort, Order] = {
    "submitted": "desc",
    "name": "asc",
    "state": "asc",
    "tenant": "asc",
    "owner": "asc",
    "workers": "desc",
    "used": "desc",
    "start": "asc",
}
"""How each column sorts until it is turned round: names from A, and amounts from the largest."""


@router.get("/jobs")
def show(
    request: Request,
    service: TheService,
    viewer: Viewer,
    q: Annotated[str, Query(max_length=200)] = "",
    tenant: str = "",
    owner: str = "",
    label: str = "",
    state: JobState | None = None,
    sort: browse.Sort = "submitted",
    order: Order | None = None,
    page: int = 1,
) -> Response:
    order = order or _FIRST_ORDERS[sort]
    listing = browse.browse(
        service,
        viewer,
        text=q,
        tenant=tenant or None,
        owner=owner or None,
        label=label or None,
        state=state,
        sort=sort,
        descending=order == "desc",
        page=page,
    )
    return render(
        request,
        "jobs.html",
        listing=listing,
        asked={"q": q, "tenant": tenant, "owner": owner, "label": label, "state": state},
        sort=sort,
        order=order,
        first_orders=_FIRST_ORDERS,
        states=list(JobState),
        tenants=tenants.list_tenants(service, viewer, limit=MAX_PAGE).items,
    )
