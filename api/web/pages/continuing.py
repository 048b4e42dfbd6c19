"""The form that continues a job."""

import json
import secrets
from collections.abc import Mapping

from fastapi import APIRouter, Request, Response

from shoal.api.rest.inputs import TheService
from shoal.api.web import forms
from shoal.api.web.guards import Form, Viewer
from shoal.api.web.rendering import as_yaml, redirect, render
from shoal.document import Document, parse
from shoal.errors import Conflict, Invalid, NotFound, ShoalError, TooMany
from shoal.service.context import Context
from shoal.service.identity.auth import Caller
from shoal.service.jobs import continuing, jobs
from shoal.specfile import parsed_settings

router = APIRouter(prefix="/jobs/{job_id}/continue")

_TEXTS = ("name", "command", "code")
_SCALARS = ("params", "time_limit_s")


@router.get("")
def show(request: Request, service: TheService, viewer: Viewer, job_id: str) -> Response:
    spec = jobs.get(service, viewer, job_id).spec
    typed = {name: getattr(spec, name) or "" for name in _TEXTS}
    limit = f"{spec.time_limit_s:.15g}" if spec.time_limit_s else ""
    return _form(
        request, service, viewer, job_id, typed | {"params": as_yaml(spec.params), "time_limit_s": limit}
    )


@router.post("")
def submit(request: Request, service: TheService, viewer: Viewer, job_id: str, form: Form) -> Response:
    # A double click sends the same form twice, and gets one job.
    key = json.dumps(dict(form), sort_keys=True) if "nonce" in form else None
    try:
        return redirect(f"/jobs/{continuing.continue_job(service, viewer, job_id, _settings(form), key).id}")
    except (Conflict, Invalid, NotFound, TooMany) as error:  # What was typed is kept, to be sent again.
        return _form(request, service, viewer, job_id, form, error)


def _settings(form: Mapping[str, str]) -> dict[str, Document]:
    """A box that has been emptied takes its field out of the spec, but the command and the code stay."""
    typed = {name: text.strip().replace("\r\n", "\n") for name, text in form.items()}
    settings = {"name": Document(None)} | {name: Document(typed[name]) for name in _TEXTS if typed.get(name)}
    try:
        for field in _SCALARS:
            settings[field] = parse(typed.get(field, "").encode(), what="this")
        field = forms.REST
        return settings | parsed_settings(filter(str.strip, typed.get(field, "").splitlines()))
    except Invalid as error:
        raise Invalid(f"{field}: {error}.") from None


def _form(
    request: Request,
    context: Context,
    viewer: Caller,
    job_id: str,
    typed: Mapping[str, str],
    error: ShoalError | None = None,
) -> Response:
    return render(
        request,
        "continue.html",
        status=error.status if error else 200,
        parent=continuing.find_parent(context, viewer, job_id),
        job=jobs.get(context, viewer, job_id),
        typed=typed,
        faults=forms.faults_by_field(error, (*_TEXTS, *_SCALARS, forms.REST)) if error else {},
        nonce=secrets.token_hex(16),
    )
