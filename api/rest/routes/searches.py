"""Searches. Their trials are jobs, and have the routes of jobs."""

from fastapi import APIRouter, Response

from shoal.api.rest.bodies import Body
from shoal.api.rest.inputs import Caller, IdempotencyKey, Paging, States, TheService
from shoal.api.rest.routes.files import CsvResponse, csv_attachment
from shoal.search_spec import SearchSpec
from shoal.search_wire import Search, SearchPatch, SearchSummary, Trial
from shoal.service.searches import export, searches
from shoal.wire import Page

router = APIRouter(prefix="/searches", tags=["searches"])


@router.post("", status_code=201)
def submit_search(
    service: TheService,
    caller: Caller,
    spec: Body[SearchSpec],
    response: Response,
    idempotency_key: IdempotencyKey = None,
) -> Search:
    """Starts a search. The same spec with the same `Idempotency-Key` gives the same search."""
    search = searches.submit(service, caller, spec, idempotency_key)
    response.headers["Location"] = f"/v1/searches/{search.id}"
    return search


@router.get("")
def list_searches(
    service: TheService,
    caller: Caller,
    page: Paging,
    tenant: str | None = None,
    state: States = None,
    owner: str | None = None,
) -> Page[SearchSummary]:
    """Searches, newest first and without their trials."""
    return searches.list_searches(service, caller, tenant=tenant, states=state or (), owner=owner, **page)


@router.get("/{search_id}")
def get_search(service: TheService, caller: Caller, search_id: str) -> Search:
    """The search as it stands, with all its trials."""
    return searches.get(service, caller, search_id)


@router.patch("/{search_id}")
def extend_search(service: TheService, caller: Caller, search_id: str, body: Body[SearchPatch]) -> Search:
    """Changes the name, labels, priority or budgets. With more budget, one that has succeeded runs on."""
    return searches.extend(service, caller, search_id, body)


@router.post("/{search_id}/cancel")
def cancel_search(service: TheService, caller: Caller, search_id: str) -> Search:
    """Ends the search and its open trials. Safe to repeat."""
    return searches.cancel(service, caller, search_id)


@router.post("/{search_id}/pause")
def pause_search(service: TheService, caller: Caller, search_id: str) -> Search:
    """Pauses the open trials, and makes no more. Safe to repeat."""
    return searches.pause(service, caller, search_id)


@router.post("/{search_id}/resume")
def resume_search(service: TheService, caller: Caller, search_id: str) -> Search:
    """Resumes a paused search. Safe to repeat."""
    return searches.resume(service, caller, search_id)


@router.get("/{search_id}/leaderboard")
def get_leaderboard(service: TheService, caller: Caller, search_id: str) -> Page[Trial]:
    """All trials in one page, the best first."""
    return Page[Trial](items=searches.get(service, caller, search_id).leaderboard)


@router.get("/{search_id}/trials.csv", response_class=CsvResponse)
def export_trials(service: TheService, caller: Caller, search_id: str) -> CsvResponse:
    """The leaderboard, safe to open in a spreadsheet."""
    search = searches.get(service, caller, search_id)
    return csv_attachment(export.to_csv(search), search.id)
