"""Puts the REST API and the web pages together as one ASGI app."""

from functools import cache
from typing import Any

from fastapi import APIRouter, Depends, FastAPI
from fastapi.routing import APIRoute
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from shoal import __version__
from shoal.api.rest import observability, problems
from shoal.api.rest.bodies import model_taken_by
from shoal.api.rest.inputs import authenticate, refuse_nul
from shoal.api.rest.routes import (
    access,
    cluster,
    continuing,
    files,
    inside,
    jobs,
    logins,
    models,
    probes,
    searches,
    storage,
    tenants,
    usage,
    webhooks,
)
from shoal.api.rest.throttle import Throttle
from shoal.api.web import app as web
from shoal.service.app import Service
from shoal.wire import Problem

_RESOURCES = (
    jobs,
    continuing,
    files,
    inside,
    searches,
    models,
    tenants,
    usage,
    storage,
    cluster,
    access,
    webhooks,
)
_SCHEMAS = "#/components/schemas/"
_PROBLEM = {"content": {problems.MEDIA_TYPE: {"schema": {"$ref": _SCHEMAS + "Problem"}}}}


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
    for resource in _RESOURCES:
        guarded.include_router(resource.router, prefix="/v1")

    describe = cache(lambda: _describe(app))

    @guarded.get("/openapi.json", tags=["service"])
    def get_openapi() -> dict[str, Any]:
        """This document."""
        return describe()

    app.include_router(probes.router)
    app.include_router(logins.router, prefix="/v1")
    app.include_router(guarded)
    web.mount(app)
    return app


def _describe(app: FastAPI) -> dict[str, Any]:
    """The OpenAPI document, with what FastAPI does not see: the `Body` parameters and the problems."""
    description = app.openapi()
    operations = {one["operationId"]: one for path in description["paths"].values() for one in path.values()}
    used: list[type[BaseModel]] = [Problem]
    for route in (route for resource in (*_RESOURCES, logins) for route in resource.router.routes):
        if isinstance(route, APIRoute) and (model := model_taken_by(route.endpoint)):
            schema = {"schema": {"$ref": _SCHEMAS + model.__name__}}
            content = {"application/json": schema, "application/yaml": schema}
            operations[route.name]["requestBody"] = {"required": True, "content": content}
            used.append(model)
    _, schemas = models_json_schema([(one, "validation") for one in used], ref_template=_SCHEMAS + "{model}")
    description["components"]["schemas"] |= schemas["$defs"]
    return description
