"""The audit trail, of one tenant or of all that the viewer administers."""

from fastapi import APIRouter, Request, Response

from shoal.api.rest.inputs import TheService
from shoal.api.web.guards import Viewer
from shoal.api.web.paging import PAGE_SIZE, TheTrail
from shoal.api.web.rendering import render
from shoal.service.identity import audit

router = APIRouter(prefix="/audit")


@router.get("")
def show(
    request: Request,
    service: TheService,
    viewer: Viewer,
    trail: TheTrail,
    tenant: str = "",
    actor: str = "",
    action: str = "",
    target: str = "",
) -> Response:
    asked = {"actor": actor.strip(), "action": action.strip(), "target": target.strip()}
    filters = {name: value or None for name, value in (asked | {"tenant": tenant}).items()}
    page = audit.list_entries(service, viewer, cursor=trail.cursor, limit=PAGE_SIZE, **filters)
    return render(
        request, "audit.html", tenant=tenant, asked=asked, entries=page.items, trail=trail, next=page.next
    )
