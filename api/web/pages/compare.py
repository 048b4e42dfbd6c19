"""Several jobs side by side."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import JSONResponse

from shoal.api.rest.inputs import TheService
from shoal.api.web import figures
from shoal.api.web.guards import Viewer
from shoal.api.web.pages.job import Zoom
from shoal.api.web.rendering import render
from shoal.comparison import differences
from shoal.errors import Invalid
from shoal.service.history import downsampling
from shoal.service.jobs import jobs
from shoal.wire import Job

router = APIRouter(prefix="/compare")


def _chosen(
    service: TheService, viewer: Viewer, job: Annotated[list[str] | None, Query()] = None
) -> list[Job]:
    ids = dict.fromkeys(job or ())
    if len(ids) > figures.SERIES_COLOURS:
        raise Invalid(f"At most {figures.SERIES_COLOURS} jobs can be compared, not {len(ids)}.")
    return [jobs.get(service, viewer, job_id) for job_id in ids]


Chosen = Annotated[list[Job], Depends(_chosen)]


@router.get("")
def show(request: Request, chosen: Chosen) -> Response:
    metrics = sorted({name for job in chosen for name in job.metrics})
    differing = differences([job.spec for job in chosen])
    return render(request, "compare.html", jobs=chosen, metrics=metrics, differences=differing)


@router.get("/charts/curves")
def curves(service: TheService, viewer: Viewer, chosen: Chosen, metric: str, zoom: Zoom) -> Response:
    series = []
    for index, job in enumerate(chosen):
        curve = downsampling.curve(service, viewer, job.id, metric, **zoom)
        series.append(figures.Series(job.name, curve, figures.series_colour(index), unit=job.unit))
    return JSONResponse(figures.curves(series))
