"""The pages as an app of their own, since they answer in HTML and know their caller by a cookie."""

from urllib.parse import urlencode

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import RedirectResponse
from starlette.exceptions import HTTPException

from shoal.api.rest.inputs import refuse_nul
from shoal.api.rest.problems import headers_for
from shoal.api.web import assets, guards
from shoal.api.web.pages import (
    audit,
    cluster,
    compare,
    continuing,
    job,
    jobs,
    models,
    naming,
    searches,
    sign_in,
    storage,
    submit,
    tenants,
    tokens,
    webhooks,
    workers,
)
from shoal.api.web.rendering import ROOT, redirect, render
from shoal.errors import ShoalError, Unauthorized

# `job` and `searches` come last, because their routes for actions would match those of other pages.
_PAGES = (
    sign_in,
    storage,
    jobs,
    continuing,
    compare,
    models,
    cluster,
    submit,
    naming,
    tenants,
    tokens,
    audit,
    webhooks,
    workers,
    job,
    searches,
)
ROUTERS = [page.router for page in _PAGES]

_TITLES = {403: "You may not do that", 404: "Not found", 429: "Too many requests", 503: "Try again soon"}


def mount(app: FastAPI) -> None:
    """Adds the pages to the API's app, and leads its root to them."""
    pages = create_pages()
    pages.state = app.state
    app.get("/", include_in_schema=False)(_home)
    app.mount(ROOT, guards.with_headers(pages))


def create_pages() -> FastAPI:
    pages = FastAPI(openapi_url=None, dependencies=[Depends(refuse_nul), Depends(guards.refuse_other_sites)])
    for router in ROUTERS:
        pages.include_router(router)
    assets.install(pages)
    pages.get("/")(_home)
    _explain_errors(pages)
    return pages


def _home() -> RedirectResponse:
    return redirect("/jobs")


def _explain_errors(pages: FastAPI) -> None:
    @pages.exception_handler(Unauthorized)
    def signed_out(request: Request, error: Unauthorized) -> Response:
        wanted = f"{request.url.path.removeprefix(ROOT)}?{request.url.query}".rstrip("?")
        return redirect(f"/sign-in?{urlencode({'next': wanted})}" if request.method == "GET" else "/sign-in")

    @pages.exception_handler(ShoalError)
    def refused(request: Request, error: ShoalError) -> Response:
        response = _problem(request, error.status, str(error))
        response.headers.update(headers_for(error))
        return response

    @pages.exception_handler(RequestValidationError)
    def bad_parameter(request: Request, error: RequestValidationError) -> Response:
        fault = error.errors()[0]
        return _problem(request, 422, f"The address has a bad {fault['loc'][-1]!r}. {fault['msg']}.")

    @pages.exception_handler(HTTPException)
    def not_routed(request: Request, error: HTTPException) -> Response:
        detail = "There is no page at this address." if error.status_code == 404 else error.detail
        return _problem(request, error.status_code, detail)

    @pages.exception_handler(Exception)
    def crashed(request: Request, error: Exception) -> Response:
        return _problem(request, 500, "The server failed. Its log has the cause.")


def _problem(request: Request, status: int, detail: str) -> Response:
    title = _TITLES.get(status, "That did not work")
    return render(request, "problem.html", status=status, title=title, detail=detail)
