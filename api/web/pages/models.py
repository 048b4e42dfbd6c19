"""The list of registered models, their downloads, and the form that registers one."""

from fastapi import APIRouter, Request, Response

from shoal import specfile
from shoal.api.rest.inputs import Cursor, TheService
from shoal.api.rest.routes.files import attachment
from shoal.api.web import forms
from shoal.api.web.guards import Form, Viewer
from shoal.api.web.rendering import redirect, render
from shoal.model_wire import NewModel
from shoal.service.artifacts import model_files, registry
from shoal.service.searches import best_model
from shoal.spec import Mode
from shoal.storage.checkpoints import WEIGHTS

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
    return attachment(model_files.file(service, viewer, tenant, model, WEIGHTS), name)


@router.get("/{model}/files.tar")
def archive(service: TheService, viewer: Viewer, model: str, tenant: str) -> Response:
    return attachment(*model_files.archive(service, viewer, tenant, model))


@router.post("")
def register(service: TheService, viewer: Viewer, form: Form) -> Response:
    new = specfile.validate(NewModel, forms.document(form, texts=("name", "job", "output")))
    return redirect(f"/models?name={best_model.register(service, viewer, new).name}")
