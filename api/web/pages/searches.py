"""Searches: the list, and one with its leaderboard and charts."""

from typing import Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from shoal.api.formats import format_among
from shoal.api.leaderboard import Leaderboard
from shoal.api.rest.inputs import TheService
from shoal.api.rest.routes.searches import export_trials
from shoal.api.web import figures, parallel
from shoal.api.web.guards import Viewer
from shoal.api.web.pages.job import Zoom
from shoal.api.web.paging import PAGE_SIZE, TheTrail
from shoal.api.web.rendering import redirect, render
from shoal.service.history import downsampling
from shoal.service.jobs import browse
from shoal.service.searches import searches

router = APIRouter(prefix="/searches")

_BUCKETS = 100  # Trials' curves are thinned more than a job's, since there may be a thousand.


@router.get("")
def show_all(request: Request, service: TheService, viewer: Viewer, trail: TheTrail) -> Response:
    page = searches.list_searches(service, viewer, cursor=trail.cursor, limit=PAGE_SIZE)
    best = format_among(one.best.value for one in page.items if one.best and one.best.value is not None)
    return render(
        request, "searches.html", searches=page.items, format_best=best, trail=trail, next=page.next
    )


@router.get("/{search_id}")
def show(request: Request, service: TheService, viewer: Viewer, search_id: str) -> Response:
    search = searches.get(service, viewer, search_id)
    deleted = browse.deleted_among(service, viewer, search.spec.parents)
    return render(request, "search.html", search=search, board=Leaderboard(search), deleted=deleted)


@router.get("/{search_id}/charts/curves")
def curves(service: TheService, viewer: Viewer, search_id: str, zoom: Zoom) -> Response:
    search = searches.get(service, viewer, search_id)
    if (metric := search.spec.search.metric) is None:
        return JSONResponse(figures.curves([]))
    series = []
    for trial in reversed(search.leaderboard):  # The best is drawn last, on top.
        curve = downsampling.curve(service, viewer, trial.id, metric, buckets=_BUCKETS, **zoom)
        colour, stopped = figures.rank_colour(trial.rank), trial.stopped_early is not None
        series.append(figures.Series(f"trial {trial.number}", curve, colour, stopped, unit=trial.unit))
    return JSONResponse(figures.curves(series))


@router.get("/{search_id}/charts/settings")
def settings(service: TheService, viewer: Viewer, search_id: str) -> Response:
    search = searches.get(service, viewer, search_id)
    return JSONResponse(parallel.coordinates(Leaderboard(search), search.spec.search.metric or ""))


@router.get("/{search_id}/trials.csv")
def trials(service: TheService, viewer: Viewer, search_id: str) -> Response:
    return export_trials(service, viewer, search_id)


@router.post("/{search_id}/{action}")
def act(
    service: TheService, viewer: Viewer, search_id: str, action: Literal["pause", "resume", "cancel"]
) -> Response:
    actions = {"pause": searches.pause, "resume": searches.resume, "cancel": searches.cancel}
    actions[action](service, viewer, search_id)
    return redirect(f"/searches/{search_id}")
