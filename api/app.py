"""The REST API as an ASGI app."""

from functools import cache
from typing import Any

from fastapi import APIRouter, Depends, FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from shoal import __version__, access_wire, wire
from shoal.api.rest import observability, problems
from shoal.api.rest.inputs import authenticate, refuse_nul
from shoal.api.rest.routes import access, cluster, files, jobs, models, probes, searches, tenants, usage
from shoal.api.rest.throttle import Throttle
from shoal.api.web import app as web
from shoal.model_wire import NewModel
from shoal.search_spec import SearchSpec
from shoal.search_wire import SearchPatch
from shoal.service.app import Service
from shoal.spec import JobSpec

# What routes read or write for themselves, so that FastAPI does not find it in their signatures.
_UNSEEN_MODELS: list[type[BaseModel]] = [
    JobSpec,
    NewModel,
    SearchPatch,
    SearchSpec,
    access_wire.Grant,
    access_wire.NewToken,
    access_wire.NewUser,
    access_wire.SecretValue,
    access_wire.TenantsFile,
    access_wire.UserPatch,
    wire.CheckpointPatch,
    wire.ClusterPatch,
    wire.JobPatch,
    wire.NewTenant,
    wire.Problem,
    wire.TenantPatch,
]
_PROBLEM = {"content": {problems.MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}}


def create_app(service: Service) -> FastAPI:
    """The app of a service, which the caller starts and closes."""
    app = FastAPI(
        title="Shoal",
        summary="Elastic training for teams that share a GPU cluster.",
        version=__version__,
        openapi_url=None,  # FastAPI's own route needs no token, and its docs pages load from a CDN.
        generate_unique_id_function=lambda route: route.name,
        responses={
            "4XX": {"description": "The request is refused; `detail` says why.", **_PROBLEM},
            "5XX": {"description": "The server failed. After a 503, try again.", **_PROBLEM},
        },
    )
    app.state.service, app.state.throttle = service, Throttle()
    problems.install(app)
    observability.install(app)

    guarded = APIRouter(dependencies=[Depends(authenticate), Depends(refuse_nul)])
    for routes in (jobs, files, searches, models, tenants, usage, cluster, access):
        guarded.include_router(routes.router, prefix="/v1")

    describe = cache(lambda: _describe(app))

    @guarded.get("/openapi.json", tags=["service"])
    def get_openapi() -> dict[str, Any]:
        """This document."""
        return describe()

    app.include_router(probes.router)
    app.include_router(guarded)
    web.mount(app)
    return app


def _describe(app: FastAPI) -> dict[str, Any]:
    description = app.openapi()
    _, unseen = models_json_schema(
        [(model, "validation") for model in _UNSEEN_MODELS], ref_template="#/components/schemas/{model}"
    )
    description["components"]["schemas"] |= unseen["$defs"]
    return description
