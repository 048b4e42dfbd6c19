"""A job's workers: what each uses, and their stacks."""

from typing import Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from shoal import specfile
from shoal.api import inside_formats
from shoal.api.rest.inputs import TheService
from shoal.api.rest.routes.inside import RequestId
from shoal.api.web import figures
from shoal.api.web.guards import Form, Viewer
from shoal.api.web.rendering import redirect, render
from shoal.document import Document
from shoal.inside_wire import NewStacks, WorkerName, WorkerUse
from shoal.service.history import timelines, worker_use
from shoal.service.jobs import inspections, jobs
from shoal.wire import MAX_PAGE

router = APIRouter(prefix="/jobs/{job_id}/workers")

Measure = Literal["cpus", "memory_bytes", "gpu_busy", "gpu_memory_bytes"]

_WORKERS_LISTED = 1000
_GB = {"title": {"text": "GB"}}
_AXES: dict[Measure, tuple[float, figures.Figure]] = {
    "cpus": (1, {"title": {"text": "cores"}}),
    "memory_bytes": (1e-9, _GB),
    "gpu_busy": (100, {"title": {"text": "%"}, "range": [0, 102]}),
    "gpu_memory_bytes": (1e-9, _GB),
}
"""What each measure is multiplied by, and its axis."""


@router.get("")
def show(
    request: Request, service: TheService, viewer: Viewer, job_id: str, worker: WorkerName | None = None
) -> Response:
    latest = worker_use.points(service, viewer, job_id, worker=worker, latest=True, limit=_WORKERS_LISTED)
    periods = timelines.work_periods(service, viewer, job_id)
    return render(
        request,
        "workers.html",
        job=jobs.get(service, viewer, job_id),
        chosen=worker,
        latest=inside_formats.in_order(latest.items),
        has_more=latest.next is not None,
        blocks=[period.block for period in periods][-_WORKERS_LISTED:],
        drawn=_drawn(periods, worker),
        most_drawn=figures.SERIES_COLOURS,
        formats=inside_formats,
    )


@router.get("/chart")
def chart(
    service: TheService, viewer: Viewer, job_id: str, measure: Measure, worker: WorkerName | None = None
) -> Response:
    scale, axis = _AXES[measure]
    traces = [
        _trace(
            name,
            worker_use.points(service, viewer, job_id, worker=name, limit=MAX_PAGE).items,
            measure,
            scale,
        )
        | {"line": {"color": figures.series_colour(index), "width": 1.75}}
        for index, name in enumerate(_drawn(timelines.work_periods(service, viewer, job_id), worker))
    ]
    times = {"type": "date", "nticks": 4, "tickangle": 0}
    layout = {"showlegend": True, "xaxis": times, "yaxis": {"rangemode": "tozero"} | axis}
    return JSONResponse({"data": traces, "layout": layout})


@router.post("/stacks")
def request_stacks(service: TheService, viewer: Viewer, job_id: str, form: Form) -> Response:
    new = specfile.validate(NewStacks, Document({"worker": form.get("worker")}))
    asked = inspections.request_stacks(service, viewer, job_id, new)
    return redirect(f"/jobs/{job_id}/workers/stacks/{asked.id}")


@router.get("/stacks/{stacks_id}")
def stacks(
    request: Request, service: TheService, viewer: Viewer, job_id: str, stacks_id: RequestId
) -> Response:
    found = inspections.stacks(service, viewer, job_id, stacks_id)
    job = jobs.get(service, viewer, job_id)
    return render(request, "stacks.html", job=job, stacks=found, formats=inside_formats)


def _drawn(periods: list[timelines.WorkPeriod], chosen: str | None) -> list[str]:
    """As many of the chosen workers as there are colours: those at work, and then those that left last."""
    latest_first = sorted(periods, key=lambda period: -(period.ended_at or float("inf")))
    workers = [(period.block, rank) for period in latest_first for rank in range(len(period.nodes))]
    names = [f"{block}/{rank}" for block, rank in workers if chosen in (None, block, f"{block}/{rank}")]
    return names[: figures.SERIES_COLOURS]


def _trace(name: str, points: list[WorkerUse], measure: Measure, scale: float) -> figures.Figure:
    values = [getattr(point, measure) for point in points]
    return {
        "name": name,
        "x": [round(point.at.timestamp() * 1000) for point in points],
        "y": [None if value is None else round(value * scale, 4) for value in values],
        "mode": "lines" if len(points) > 1 else "markers",
        "hovertemplate": "<b>%{y:.3~r}</b> at %{x}",
    }
