"""Gives each request an id, counts it and logs it, and serves `/metrics`."""

import hmac
import logging
import re
import secrets
import time

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shoal.api.rest.inputs import BearerToken, TheService
from shoal.service.identity import auth
from shoal.service.telemetry import logs, prometheus

_PLAIN_ID = re.compile(r"[A-Za-z0-9_.:=-]{1,128}")
_UNLOGGED = {"/healthz", "/readyz", "/metrics"}


def install(app: FastAPI) -> None:
    app.get("/metrics", include_in_schema=False)(get_metrics)
    # Middleware that is added the usual way lies inside the handler of crashes, and would miss its replies.
    build = app.build_middleware_stack
    app.build_middleware_stack = lambda: _observed(build())  # type: ignore[method-assign]


def get_metrics(service: TheService, token: BearerToken) -> Response:
    """Prometheus's metrics. Their own token needs no database, so that an outage can still be seen."""
    metrics_token = service.settings.metrics_token
    if not (metrics_token and hmac.compare_digest(token.encode(), metrics_token.get_secret_value().encode())):
        auth.authenticate(service, token).require_admin()
    return Response(prometheus.exposition(service), media_type=CONTENT_TYPE_PLAIN_0_0_4)


def _observed(app: ASGIApp) -> ASGIApp:
    async def observe(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await app(scope, receive, send)
        given = Headers(scope=scope).get("x-request-id", "")
        request_id = given if _PLAIN_ID.fullmatch(given) else secrets.token_hex(8)
        # It is not reset: each request has a task of its own, in which the server goes on to log a crash.
        logs.request_id.set(request_id)
        began, status = time.perf_counter(), 500

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", request_id.encode())]
            await send(message)

        try:
            await app(scope, receive, send_with_id)
        finally:
            _record(scope, status, time.perf_counter() - began)

    return observe


def _record(scope: Scope, status: int, took_s: float) -> None:
    # A label that a caller could choose would make series without end.
    route = getattr(scope.get("route"), "name", None) or "none"
    prometheus.requests.labels(route, status).inc()
    prometheus.request_seconds.labels(route).observe(took_s)
    # The query is left out, because a sign-in link has its ticket there.
    method, path = scope["method"], scope["path"][:500]
    if path not in _UNLOGGED:
        fields = {"method": method, "path": path, "status": status, "duration_ms": round(took_s * 1000, 1)}
        if caller := scope.get("state", {}).get("caller"):
            fields["caller"] = caller.name
        level = logging.WARNING if status >= 500 else logging.INFO
        logs.requests.log(level, "%s %s %d", method, path, status, extra={"fields": fields})
