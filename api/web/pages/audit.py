"""The audit trail, of one tenant or of all that the viewer administers."""

from fastapi import APIRouter, Request, Response

from shoal.api.rest.inputs import Cursor, TheService
from shoal.api.web.guards import Viewer
from shoal.api.web.rendering import render
from shoal.service.identity import audit

router = APIRouter(prefix="/audit")


@router.get("")
def show(
    request: Request,
    service: TheService,
    viewer: Viewer,
    tenant: str = "",
    actor: str = "",
    action: str = "",
    target: str = "",
    cursor: Cursor = None,
) -> Response:
    asked = {"actor": actor.strip(), "action": action.strip(), "target": target.strip()}
    filters = {name: value or None for name, value in (asked | {"tenant": tenant}).items()}
    page = audit.list_entries(service, viewer, cursor=cursor, limit=100, **filters)
    return render(request, "audit.html", tenant=tenant, asked=asked, cursor=cursor, page=page)
