"""Several jobs side by side."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import JSONResponse

from shoal.api.formats import distinct_names
from shoal.api.rest.inputs import TheService
from shoal.api.web import figures
from shoal.api.web.guards import Viewer
from shoal.api.web.pages.job import Zoom
from shoal.api.web.rendering import render
from shoal.comparison import differences
from shoal.errors import NotFound
from shoal.service.history import downsampling
from shoal.service.jobs import jobs
from shoal.wire import Job

router = APIRouter(prefix="/compare")


@dataclass(frozen=True)
class _Choice:
    """The jobs that are compared, and the ids of those that were asked for and are not."""

    jobs: list[Job]
    missing: list[str]
    beyond_limit: list[str]


def _choose(service: TheService, viewer: Viewer, job: Annotated[list[str] | None, Query()] = None) -> _Choice:
    """One job too many, or one that has been deleted since it was ticked, does not spoil the comparison."""
    ids = list(dict.fromkeys(job or ()))
    found, errors = [], {}
    for job_id in ids[: figures.SERIES_COLOURS]:
        try:
            found.append(jobs.get(service, viewer, job_id))
        except NotFound as error:
            errors[job_id] = error
    if errors and not found:
        raise errors[ids[0]]
    return _Choice(found, list(errors), ids[figures.SERIES_COLOURS :])


Choice = Annotated[_Choice, Depends(_choose)]


@router.get("")
def show(request: Request, choice: Choice) -> Response:
    return render(
        request,
        "compare.html",
        jobs=choice.jobs,
        names=distinct_names(choice.jobs),
        missing=choice.missing,
        beyond_limit=choice.beyond_limit,
        most=figures.SERIES_COLOURS,
        metrics=sorted({name for job in choice.jobs for name in job.metrics}),
        differences=differences([job.spec for job in choice.jobs]),
    )


@router.get("/charts/curves")
def curves(service: TheService, viewer: Viewer, choice: Choice, metric: str, zoom: Zoom) -> Response:
    series = []
    for index, (job, name) in enumerate(zip(choice.jobs, distinct_names(choice.jobs), strict=True)):
        curve = downsampling.curve(service, viewer, job.id, metric, **zoom)
        series.append(figures.Series(name, curve, figures.series_colour(index), unit=job.unit))
    return JSONResponse(figures.curves(series))
