"""The form that submits a job or a search."""

import json
import secrets
from collections.abc import Mapping
from functools import partial
from typing import Literal

from fastapi import APIRouter, Request, Response

from shoal import specfile
from shoal.access_wire import Role
from shoal.api.rest.inputs import TheService
from shoal.api.web import forms, search_form
from shoal.api.web.guards import Form, Viewer
from shoal.api.web.rendering import as_yaml, redirect, render
from shoal.document import Document, parse
from shoal.errors import Forbidden, Invalid, ShoalError
from shoal.recipes import RECIPES
from shoal.search_spec import SearchSpec
from shoal.service.context import Context
from shoal.service.identity.auth import Caller
from shoal.service.jobs import jobs
from shoal.service.searches import searches
from shoal.service.tenants import tenants
from shoal.spec import JobSpec
from shoal.wire import MAX_PAGE

router = APIRouter(prefix="/submit")

_TEXTS = ("name", "tenant", "recipe", "command", "code")
_SCALARS = ("params", "workers.min", "workers.max", "workers.gpus", "workers.cpus", "priority")


@router.get("")
def show(
    request: Request,
    service: TheService,
    viewer: Viewer,
    kind: Literal["job", "search"] = "job",
    like: str = "",
    like_search: str = "",
) -> Response:
    """The form: empty, or filled in like an earlier job or search."""
    if like or like_search:
        original = jobs.get(service, viewer, like) if like else searches.get(service, viewer, like_search)
        viewer.require(Role.MEMBER, original.tenant)
        return _form(request, service, viewer, _filled_in(original.spec), {})
    if not viewer.has_anywhere(Role.MEMBER):
        raise Forbidden("Submitting needs the role member in a tenant.")
    return _form(request, service, viewer, {"recipe": next(iter(RECIPES)), "kind": kind}, {})


@router.post("")
def submit(request: Request, service: TheService, viewer: Viewer, form: Form) -> Response:
    try:
        spec = _read(form)
        # A double click sends the same form twice, and gets one job.
        key = f"{form['nonce']} {spec.model_dump_json()}" if "nonce" in form else None
        if isinstance(spec, SearchSpec):
            search_form.require_mode(form, spec)
            return redirect(f"/searches/{searches.submit(service, viewer, spec, key).id}")
        return redirect(f"/jobs/{jobs.submit(service, viewer, spec, key).id}")
    except ShoalError as error:  # What was typed is kept, to be sent again.
        texts, scalars = _fields_of(form)
        faults = forms.faults_by_field(
            error, (*texts, *scalars, forms.REST), partial(search_form.place, form)
        )
        return _form(request, service, viewer, form, faults, error.status)


def _fields_of(form: Mapping[str, str]) -> tuple[list[str], list[str]]:
    """The texts and scalars that count. The others are hidden by the choices in the form, but not emptied."""
    texts, scalars = [name for name in _TEXTS if name != "command" or "recipe" not in form], list(_SCALARS)
    if search_form.is_chosen(form):
        return [*texts, *search_form.TEXTS], [*scalars, *search_form.SCALARS]
    return texts, scalars


def _read(form: Mapping[str, str]) -> JobSpec:
    if "recipe" not in form and not form.get("command", "").strip():
        raise Invalid("command: say what each worker runs, or choose a recipe")
    texts, scalars = _fields_of(form)
    groups = {search_form.SPACE: partial(search_form.space, form)} if search_form.is_chosen(form) else {}
    document = forms.document(form, texts=texts, scalars=scalars, groups=groups)
    # Each field was within a spec's limits. Parsing them together holds the whole to the same limits.
    return specfile.spec_in(Document(parse(json.dumps(document.data).encode()).data, document.spellings))


def _filled_in(spec: JobSpec) -> dict[str, str]:
    rest = spec.model_dump(exclude_defaults=True)
    rest["tenant"] = spec.tenant
    # Without a `max`, it follows a `min` that is changed, or that a search varies.
    if spec.workers.max == spec.workers.min:
        rest.get("workers", {}).pop("max", None)
    if "sync" in rest:  # A section that is given has other defaults than one that is left out.
        rest["sync"] = spec.sync.model_dump()
    typed = {"params": as_yaml(rest.pop("params", None))}
    if isinstance(spec, SearchSpec):
        typed |= search_form.take_space(spec, rest)
    for field in (*_TEXTS, *_SCALARS, *search_form.TEXTS, *search_form.SCALARS):
        section, _, key = field.rpartition(".")
        holder = rest.get(section, {}) if section else rest
        if key in holder:
            value = holder.pop(key)
            typed[field] = str(value).removesuffix(".0") if isinstance(value, float) else str(value)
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
        variables=search_form.rows_to_show(typed),
        nonce=secrets.token_hex(16),
        recipes=RECIPES,
        tenants=[tenant.name for tenant in visible if viewer.has(Role.MEMBER, tenant.name)],
    )
