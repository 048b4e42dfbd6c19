"""Registered models: the list, one with its files and versions, and the forms that change them."""

from fastapi import APIRouter, Request, Response

from shoal import specfile
from shoal.api.rest.inputs import TheService
from shoal.api.rest.routes.files import attachment
from shoal.api.rest.routes.models import get_model_file
from shoal.api.web import forms
from shoal.api.web.guards import Form, Viewer
from shoal.api.web.metric_table import MetricTable, likely_mode
from shoal.api.web.paging import PAGE_SIZE, TheTrail
from shoal.api.web.rendering import ROOT, redirect, render, url
from shoal.errors import NotFound, Unavailable
from shoal.model_wire import Model, NewModel
from shoal.service.artifacts import model_files, registry
from shoal.service.searches import best_model
from shoal.service.tenants import tenants
from shoal.spec import Mode
from shoal.storage.checkpoints import WEIGHTS
from shoal.wire import MAX_PAGE

router = APIRouter(prefix="/models")

_FILES_SHOWN = 200
_VERSIONS_SHOWN = 10


@router.get("")
def show_all(
    request: Request,
    service: TheService,
    viewer: Viewer,
    trail: TheTrail,
    tenant: str = "",
    name: str = "",
    metric: str = "",
    mode: Mode | None = None,
) -> Response:
    mode = mode or likely_mode(metric)
    page = registry.list_models(
        service,
        viewer,
        tenant=tenant or None,
        name=name or None,
        metric=metric or None,
        mode=mode,
        cursor=trail.cursor,
        limit=PAGE_SIZE,
    )
    return render(
        request,
        "models.html",
        models=page.items,
        trail=trail,
        next=page.next,
        metrics=MetricTable(page.items, metric),
        metric_names=registry.metric_names(service, viewer, tenant=tenant or None, name=name or None),
        asked={"tenant": tenant, "name": name, "metric": metric, "mode": mode},
    )


@router.get("/{model}")
def show(request: Request, service: TheService, viewer: Viewer, model: str, tenant: str = "") -> Response:
    found = registry.get(service, viewer, tenant, model)
    try:
        exact = f"{found.name}:{found.version}"
        files, files_error = model_files.list_files(service, viewer, tenant, exact, limit=_FILES_SHOWN), None
    except (NotFound, Unavailable) as error:  # A damaged model can still be looked at, and removed.
        files, files_error = None, str(error)
    versions = registry.list_models(
        service, viewer, tenant=found.tenant, name=found.name, limit=_VERSIONS_SHOWN
    )
    known = [one.name for one in tenants.list_tenants(service, viewer, limit=MAX_PAGE).items]
    return render(
        request,
        "model.html",
        model=found,
        files=files,
        files_error=files_error,
        versions=versions,
        metrics=MetricTable([found, *versions.items]),
        other_tenants=[name for name in known if name not in (found.tenant, *found.shared_with)],
    )


@router.get("/{model}/weights")
def weights(service: TheService, viewer: Viewer, model: str, tenant: str) -> Response:
    name = f"{model.replace(':', '-')}.safetensors"
    return attachment(model_files.file(service, viewer, tenant, model, WEIGHTS), name)


@router.get("/{model}/files.tar")
def archive(service: TheService, viewer: Viewer, model: str, tenant: str) -> Response:
    return attachment(*model_files.archive(service, viewer, tenant, model))


@router.get("/{model}/files/{path:path}")
def file(service: TheService, viewer: Viewer, model: str, path: str, tenant: str) -> Response:
    return get_model_file(service, viewer, model, path, tenant)


@router.post("")
def register(service: TheService, viewer: Viewer, form: Form) -> Response:
    new = specfile.validate(NewModel, forms.document(form, texts=("name", "job", "output", "description")))
    return _to_page_of(best_model.register(service, viewer, new))


@router.post("/{model}/remove")
def remove(service: TheService, viewer: Viewer, model: str, tenant: str) -> Response:
    registry.remove(service, viewer, tenant, model)
    return redirect("/models")


@router.post("/{model}/share")
def share(service: TheService, viewer: Viewer, model: str, tenant: str, form: Form) -> Response:
    other = form.get("other", "").strip()
    return _to_page_of(registry.share(service, viewer, tenant, model, other, shared=True))


@router.post("/{model}/unshare")
def unshare(service: TheService, viewer: Viewer, model: str, tenant: str, form: Form) -> Response:
    return _to_page_of(registry.share(service, viewer, tenant, model, form.get("other", ""), shared=False))


def _to_page_of(model: Model) -> Response:
    return redirect(url(f"/models/{model.name}:{model.version}", tenant=model.tenant).removeprefix(ROOT))
