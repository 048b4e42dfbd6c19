"""The cluster: its nodes, its tenants and its queue."""

from datetime import UTC, datetime
from typing import Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from shoal.api.rest.inputs import TheService
from shoal.api.web import figures
from shoal.api.web.guards import Viewer
from shoal.api.web.rendering import render
from shoal.service import cluster
from shoal.service.history import timelines
from shoal.service.jobs import browse, jobs
from shoal.service.tenants import tenants
from shoal.wire import MAX_PAGE, JobState

router = APIRouter(prefix="/cluster")

Resource = Literal["gpus", "cpus", "memory_gb"]
Period = Literal["hour", "day", "week"]

_UNITS = {"gpus": "GPUs", "cpus": "CPUs", "memory_gb": "GB of memory"}
_PERIODS_S = {"hour": 3600, "day": 86400, "week": 7 * 86400}


@router.get("")
def show(
    request: Request,
    service: TheService,
    viewer: Viewer,
    resource: Resource | None = None,
    period: Period = "hour",
) -> Response:
    view = cluster.view(service, viewer)
    holding = jobs.list_jobs(service, viewer, states=[JobState.STARTING, JobState.RUNNING], limit=MAX_PAGE)
    visible = tenants.list_tenants(service, viewer, limit=MAX_PAGE).items
    since = timelines.start_of_usage(_PERIODS_S[period])
    spent = timelines.spent_since(service, viewer, since)
    return render(
        request,
        "cluster.html",
        cluster=view,
        tenants=visible,
        since=datetime.fromtimestamp(since, UTC),
        spent={tenant.name: spent.get(tenant.name, timelines.Spent()) for tenant in visible},
        colours={tenant.name: index % figures.SERIES_COLOURS for index, tenant in enumerate(visible)},
        names={job.id: job.name for job in holding.items},
        queue=browse.browse(
            service, viewer, state=JobState.QUEUED, sort="start", descending=False, page_size=20
        ),
        resource=resource or ("gpus" if view.capacity.gpus else "cpus"),
        units=_UNITS,
        period=period,
        periods=_PERIODS_S,
    )


@router.get("/charts/use")
def use(service: TheService, viewer: Viewer, tenant: str, resource: Resource, period: Period) -> Response:
    terms = tenants.get(service, viewer, tenant)
    held = timelines.tenant_use(service, viewer, tenant, resource, period_s=_PERIODS_S[period])
    limits = {"guarantee": getattr(terms.guarantee, resource), "ceiling": getattr(terms.ceiling, resource)}
    return JSONResponse(figures.tenant_use(held, limits))
