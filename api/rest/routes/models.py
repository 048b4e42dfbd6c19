"""Registered models."""

from typing import Annotated

from fastapi import APIRouter, Path, Query
from fastapi.responses import StreamingResponse

from shoal.api.rest.bodies import Body
from shoal.api.rest.inputs import Caller, LongPaging, Paging, TheService
from shoal.api.rest.routes.files import GIVES_FILE, attachment
from shoal.model_wire import Model, NewModel
from shoal.service.artifacts import model_files, registry
from shoal.service.searches import best_model
from shoal.spec import Mode
from shoal.storage.checkpoints import WEIGHTS
from shoal.wire import Output, Page

router = APIRouter(prefix="/models", tags=["models"])

Reference = Annotated[str, Path(description="`NAME:VERSION`, or `NAME` for the newest.")]
Owner = Annotated[str | None, Query(description="The tenant that owns it. By default the caller's.")]
Bound = Annotated[float | None, Query(allow_inf_nan=False, description="A bound on the metric.")]


@router.post("", status_code=201)
def register_model(service: TheService, caller: Caller, body: Body[NewModel]) -> Model:
    """Registers a job's checkpoint or outputs as the next version of a name. Safe to repeat."""
    return best_model.register(service, caller, body)


@router.get("")
def list_models(
    service: TheService,
    caller: Caller,
    page: Paging,
    tenant: str | None = None,
    name: str | None = None,
    metric: Annotated[str | None, Query(description="Only those that have it, the best first.")] = None,
    mode: Mode = "max",
    min: Bound = None,
    max: Bound = None,
) -> Page[Model]:
    """The versions that the caller's tenants own or were given. Newest first, unless a metric is named."""
    return registry.list_models(
        service, caller, tenant=tenant, name=name, metric=metric, mode=mode, least=min, most=max, **page
    )


@router.get("/{model}")
def get_model(service: TheService, caller: Caller, model: Reference, tenant: Owner = None) -> Model:
    """A version, with its lineage."""
    return registry.get(service, caller, tenant, model)


@router.delete("/{model}", status_code=204)
def remove_model(service: TheService, caller: Caller, model: Reference, tenant: Owner = None) -> None:
    """Removes one version of a model."""
    registry.remove(service, caller, tenant, model)


@router.get(f"/{{model}}/{WEIGHTS}", response_class=StreamingResponse, responses=GIVES_FILE)
def get_weights(
    service: TheService, caller: Caller, model: Reference, tenant: Owner = None
) -> StreamingResponse:
    """The model's state dict."""
    return attachment(model_files.file(service, caller, tenant, model, WEIGHTS), WEIGHTS)


@router.get("/{model}/files")
def list_model_files(
    service: TheService, caller: Caller, model: Reference, page: LongPaging, tenant: Owner = None
) -> Page[Output]:
    """The model's files."""
    return model_files.list_files(service, caller, tenant, model, **page)


@router.get("/{model}/files/{path:file_path}", response_class=StreamingResponse, responses=GIVES_FILE)
def get_model_file(
    service: TheService, caller: Caller, model: Reference, path: str, tenant: Owner = None
) -> StreamingResponse:
    """One of the model's files."""
    return attachment(model_files.file(service, caller, tenant, model, path), path.rpartition("/")[2])


@router.get("/{model}/files.tar", response_class=StreamingResponse, responses=GIVES_FILE)
def get_model_archive(
    service: TheService, caller: Caller, model: Reference, tenant: Owner = None
) -> StreamingResponse:
    """All the model's files, as a tar archive of the folder `NAME-VERSION`."""
    return attachment(*model_files.archive(service, caller, tenant, model))


@router.put("/{model}/shares/{other}")
def share_model(
    service: TheService, caller: Caller, model: Reference, other: str, tenant: Owner = None
) -> Model:
    """Lets another tenant see a version, download it, and start jobs from it."""
    return registry.share(service, caller, tenant, model, other, shared=True)


@router.delete("/{model}/shares/{other}")
def unshare_model(
    service: TheService, caller: Caller, model: Reference, other: str, tenant: Owner = None
) -> Model:
    """Stops sharing a version. Jobs that were already submitted from it keep their starting weights."""
    return registry.share(service, caller, tenant, model, other, shared=False)
