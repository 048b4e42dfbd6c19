"""Sends every error as an RFC 9457 problem document."""

from collections.abc import Mapping
from http import HTTPMethod, HTTPStatus

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Match

from shoal.errors import ShoalError, TooMany
from shoal.wire import Problem

MEDIA_TYPE = "application/problem+json"

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "2"}}


def install(app: FastAPI) -> None:
    """Replaces all of an app's error replies."""

    @app.exception_handler(ShoalError)
    async def refused(request: Request, error: ShoalError) -> JSONResponse:
        return _problem(error.status, str(error), headers_for(error))

    @app.exception_handler(RequestValidationError)
    async def bad_parameter(request: Request, error: RequestValidationError) -> JSONResponse:
        return _problem(422, ". ".join(f"{fault['loc'][1]}: {fault['msg']}" for fault in error.errors()[:10]))

    @app.exception_handler(HTTPException)
    async def not_routed(request: Request, error: HTTPException) -> JSONResponse:
        if error.status_code == 405:
            # Starlette would name only the methods of the path's first route.
            allowed = ", ".join(method for method in HTTPMethod if _has_route(request, method))
            return _problem(405, f"this route takes {allowed}", {"Allow": allowed})
        if error.status_code == 404:
            return _problem(404, "there is no such route; /openapi.json lists them")
        return _problem(error.status_code, error.detail, error.headers)

    @app.exception_handler(ClientDisconnect)
    async def cut_short(request: Request, error: ClientDisconnect) -> JSONResponse:
        return _problem(400, "the request's body was cut short")

    @app.exception_handler(Exception)
    async def crashed(request: Request, error: Exception) -> JSONResponse:
        return _problem(500, "the server failed; its log has the cause")


def headers_for(error: ShoalError) -> Mapping[str, str]:
    """The headers that tell a client how to try again."""
    if isinstance(error, TooMany):
        return {"Retry-After": str(error.retry_after_s)}
    return _HEADERS.get(error.status, {})


def _problem(status: int, detail: str, headers: Mapping[str, str] | None = None) -> JSONResponse:
    problem = Problem(title=HTTPStatus(status).phrase, status=status, detail=detail)
    return JSONResponse(problem.model_dump(), status, headers, MEDIA_TYPE)


def _has_route(request: Request, method: str) -> bool:
    scope = {**request.scope, "method": method}
    return any(route.matches(scope)[0] == Match.FULL for route in request.app.routes)
