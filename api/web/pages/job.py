"""One job: its page, charts, log and files, and what can be done to it."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse

from shoal import specfile
from shoal.api.formats import format_log, shortened
from shoal.api.rest.inputs import Cursor, TheService
from shoal.api.rest.routes.files import get_checkpoint_file, get_output
from shoal.api.web import figures, forms
from shoal.api.web.guards import Form, Viewer
from shoal.api.web.rendering import redirect, render
from shoal.errors import Unavailable
from shoal.service.artifacts import files
from shoal.service.history import downsampling, history, timelines
from shoal.service.jobs import browse, jobs
from shoal.wire import MAX_PAGE, WARNING_KINDS, JobPatch

router = APIRouter(prefix="/jobs/{job_id}")

_EVENTS_SHOWN = 200
_WARNINGS_SHOWN = 10
_LINES_SHOWN = 1000
_BLOCKS_SHOWN = 500

Samples = Annotated[int, Query(ge=0, le=downsampling.MOST_SAMPLES)]


async def _zoom(start: Samples = 0, end: Samples = downsampling.MOST_SAMPLES) -> dict[str, int]:
    return {"start": start, "end": end}


Zoom = Annotated[dict[str, int], Depends(_zoom)]
"""The samples that a chart shows. The narrower they are, the less its curves are thinned."""


@router.get("")
def show(
    request: Request, service: TheService, viewer: Viewer, job_id: str, saves: Literal["all"] | None = None
) -> Response:
    job = jobs.get(service, viewer, job_id)
    if saves:
        timeline = timelines.Timeline(timelines.latest_events(service, viewer, job_id, limit=_EVENTS_SHOWN))
    else:
        timeline = timelines.notable_events(service, viewer, job_id, limit=_EVENTS_SHOWN)
    periods = timelines.work_periods(service, viewer, job_id)
    checkpoints = files.checkpoints(service, viewer, job_id)
    try:
        outputs, storage_error = files.outputs(service, viewer, job_id, limit=200), None
    except Unavailable as error:  # The rest of the page is needed most when the storage is down.
        outputs, storage_error = None, str(error)
    return render(
        request,
        "job.html",
        job=job,
        trial=browse.trial_of(service, viewer, job_id),
        deleted=browse.deleted_among(service, viewer, [job.continues, *job.spec.parents]),
        events=timeline.events,
        saves_left_out=timeline.saves_left_out,
        all_saves=bool(saves),
        events_shown=_EVENTS_SHOWN,
        warnings=timelines.latest_events(service, viewer, job_id, kinds=WARNING_KINDS, limit=_WARNINGS_SHOWN),
        warnings_shown=_WARNINGS_SHOWN,
        work_periods=periods[-_BLOCKS_SHOWN:],
        blocks_left_out=len(periods[:-_BLOCKS_SHOWN]),
        checkpoints=checkpoints.items,
        has_more_checkpoints=checkpoints.next is not None,
        outputs=outputs,
        storage_error=storage_error,
    )


@router.get("/charts/curve")
def curve(service: TheService, viewer: Viewer, job_id: str, metric: str, zoom: Zoom) -> Response:
    points = downsampling.curve(service, viewer, job_id, metric, **zoom)
    series = figures.Series(
        shortened(metric, 48), points, "--accent", unit=jobs.get(service, viewer, job_id).unit
    )
    events = timelines.latest_events(service, viewer, job_id, kinds=figures.EVENT_MARKERS)
    in_view = [event for event in events if zoom["start"] <= event.samples <= zoom["end"]]
    return JSONResponse(figures.curves([series], in_view))


@router.get("/charts/workers")
def workers(service: TheService, viewer: Viewer, job_id: str) -> Response:
    return JSONResponse(figures.workers(timelines.work_periods(service, viewer, job_id)[-_BLOCKS_SHOWN:]))


@router.get("/log")
def log(
    request: Request,
    service: TheService,
    viewer: Viewer,
    job_id: str,
    worker: Annotated[str, Query(pattern=r"^(\w+/[0-9]{1,6})?$")] = "",
    cursor: Cursor = None,
) -> Response:
    """The lines after a cursor, for the page to append. If they are too many, it skips to the last."""
    block, _, rank = worker.partition("/")
    read = partial(
        history.logs, service, viewer, job_id, block=block or None, rank=int(rank) if rank else None
    )
    page = read(cursor=cursor or "0", limit=_LINES_SHOWN)
    lines = read(tail=_LINES_SHOWN, limit=_LINES_SHOWN).items if page.next else page.items
    return render(request, "log_lines.html", job_id=job_id, lines=lines, skips=page.next is not None)


@router.get("/log.txt")
def whole_log(service: TheService, viewer: Viewer, job_id: str) -> Response:
    job = jobs.get(service, viewer, job_id)

    def chunks() -> Iterator[str]:
        cursor: str | None = "0"
        while cursor:
            page = history.logs(service, viewer, job.id, cursor=cursor, limit=MAX_PAGE)
            yield "".join(f"{format_log(line)}\n" for line in page.items)
            cursor = page.next

    headers = {"Content-Disposition": f'attachment; filename="{job.id}.log"'}
    return StreamingResponse(chunks(), headers=headers, media_type="text/plain")


@router.get("/checkpoints/{name}/{file}")
def checkpoint_file(service: TheService, viewer: Viewer, job_id: str, name: str, file: str) -> Response:
    return get_checkpoint_file(service, viewer, job_id, name, file)


@router.get("/outputs/{path:path}")
def output(service: TheService, viewer: Viewer, job_id: str, path: str) -> Response:
    return get_output(service, viewer, job_id, path)


@router.post("/checkpoints/{name}")
def pin(service: TheService, viewer: Viewer, job_id: str, name: str, form: Form) -> Response:
    files.pin(service, viewer, job_id, name, "pinned" in form)
    return redirect(f"/jobs/{job_id}")


@router.post("/scale")
def scale(service: TheService, viewer: Viewer, job_id: str, form: Form) -> Response:
    fields = "workers.min", "workers.max", "workers.per_block"
    change = specfile.validate(JobPatch, forms.document(form, scalars=fields))
    jobs.patch(service, viewer, job_id, change)
    return redirect(f"/jobs/{job_id}")


@router.post("/{action}")
def act(
    service: TheService, viewer: Viewer, job_id: str, action: Literal["pause", "resume", "cancel"]
) -> Response:
    {"pause": jobs.pause, "resume": jobs.resume, "cancel": jobs.cancel}[action](service, viewer, job_id)
    return redirect(f"/jobs/{job_id}")
