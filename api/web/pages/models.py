"""The list of registered models."""

from fastapi import APIRouter, Request, Response

from shoal.api.rest.inputs import Cursor, TheService
from shoal.api.rest.routes.files import attachment
from shoal.api.web.guards import Viewer
from shoal.api.web.rendering import render
from shoal.service.artifacts import registry
from shoal.spec import Mode

router = APIRouter(prefix="/models")


@router.get("")
def show(
    request: Request,
    service: TheService,
    viewer: Viewer,
    name: str = "",
    metric: str = "",
    mode: Mode = "max",
    cursor: Cursor = None,
) -> Response:
    page = registry.list_models(
        service, viewer, name=name or None, metric=metric or None, mode=mode, cursor=cursor, limit=50
    )
    asked = {"name": name, "metric": metric, "mode": mode}
    return render(request, "models.html", models=page.items, more=page.next, asked=asked)


@router.get("/{model}/weights")
def weights(service: TheService, viewer: Viewer, model: str, tenant: str) -> Response:
    name = f"{model.replace(':', '-')}.safetensors"
    return attachment(registry.weights(service, viewer, tenant, model), name)
