"""The form that submits a job."""

import json
import secrets
from collections.abc import Mapping

from fastapi import APIRouter, Request, Response

from shoal import specfile
from shoal.access_wire import Role
from shoal.api.rest.inputs import TheService
from shoal.api.web import forms
from shoal.api.web.guards import Form, Viewer
from shoal.api.web.rendering import as_yaml, redirect, render
from shoal.document import Document, parse
from shoal.errors import Forbidden, Invalid, NotFound, TooMany
from shoal.recipes import RECIPES
from shoal.service.context import Context
from shoal.service.identity.auth import Caller
from shoal.service.jobs import jobs
from shoal.service.tenants import tenants
from shoal.spec import JobSpec
from shoal.wire import MAX_PAGE

router = APIRouter(prefix="/submit")

_TEXTS = ("name", "tenant", "recipe", "command", "code")
_SCALARS = ("params", "workers.min", "workers.max", "workers.gpus", "workers.cpus", "priority")


@router.get("")
def show(request: Request, service: TheService, viewer: Viewer, like: str = "") -> Response:
    """The form: empty, or filled in `like` an earlier job."""
    if like:
        job = jobs.get(service, viewer, like)
        viewer.require(Role.MEMBER, job.tenant)
        return _form(request, service, viewer, _filled_in(job.spec), {})
    if not viewer.has_anywhere(Role.MEMBER):
        raise Forbidden("Submitting needs the role member in a tenant.")
    return _form(request, service, viewer, {"recipe": next(iter(RECIPES))}, {})


@router.post("")
def submit(request: Request, service: TheService, viewer: Viewer, form: Form) -> Response:
    try:
        spec = _read(form)
        # A double click sends the same form twice, and gets one job.
        key = f"{form['nonce']} {spec.model_dump_json()}" if "nonce" in form else None
        return redirect(f"/jobs/{jobs.submit(service, viewer, spec, key).id}")
    except (Invalid, NotFound, TooMany) as error:  # What was typed is kept, to be sent again.
        faults = forms.faults_by_field(error, (*_TEXTS, *_SCALARS, forms.REST))
        return _form(request, service, viewer, form, faults, error.status)


def _read(form: Mapping[str, str]) -> JobSpec:
    # The fields for a command are hidden, not emptied, while a recipe is chosen.
    hidden = ("command", "code") if "recipe" in form else ()
    if not hidden and not form.get("command", "").strip():
        raise Invalid("command: say what each worker runs, or choose a recipe")
    document = forms.document(form, texts=[name for name in _TEXTS if name not in hidden], scalars=_SCALARS)
    specfile.validate(JobSpec, document)  # The form submits no searches.
    # Each field was within a spec's limits. Parsing them together holds the whole to the same limits.
    return specfile.spec_in(Document(parse(json.dumps(document.data).encode()).data, document.spellings))


def _filled_in(spec: JobSpec) -> dict[str, str]:
    rest = spec.model_dump(exclude_defaults=True)
    rest["tenant"] = spec.tenant
    if "sync" in rest:  # A section that is given has other defaults than one that is left out.
        rest["sync"] = spec.sync.model_dump()
    typed = {"params": as_yaml(rest.pop("params", None)), "workers.max": str(spec.workers.max)}
    for field in (*_TEXTS, *_SCALARS):
        section, _, key = field.rpartition(".")
        holder = rest.get(section, {}) if section else rest
        if key in holder:
            typed[field] = str(holder.pop(key))
    return typed | {forms.REST: as_yaml({key: value for key, value in rest.items() if value != {}})}


def _form(
    request: Request,
    context: Context,
    viewer: Caller,
    typed: Mapping[str, str],
    faults: Mapping[str, list[str]],
    status: int = 200,
) -> Response:
    visible = tenants.list_tenants(context, viewer, limit=MAX_PAGE).items
    return render(
        request,
        "submit.html",
        status=status,
        typed={"tenant": viewer.home_tenant, **typed},
        faults=faults,
        nonce=secrets.token_hex(16),
        recipes=RECIPES,
        tenants=[tenant.name for tenant in visible if viewer.has(Role.MEMBER, tenant.name)],
    )
