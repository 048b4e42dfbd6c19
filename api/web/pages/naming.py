"""The form that changes the name and labels of a job or search."""

from collections.abc import Callable, Mapping

from fastapi import APIRouter, Request, Response

from shoal import specfile
from shoal.access_wire import Role
from shoal.api.rest.inputs import TheService
from shoal.api.web import forms
from shoal.api.web.guards import Form, Viewer
from shoal.api.web.rendering import as_yaml, redirect, render
from shoal.errors import Invalid
from shoal.search_wire import Search, SearchPatch
from shoal.service.identity.auth import Caller
from shoal.service.jobs import jobs
from shoal.service.searches import searches
from shoal.wire import Job, JobPatch, NamingPatch

router = APIRouter()


@router.get("/jobs/{job_id}/rename")
def show_for_job(request: Request, service: TheService, viewer: Viewer, job_id: str) -> Response:
    return _show(request, viewer, jobs.get(service, viewer, job_id))


@router.post("/jobs/{job_id}/rename")
def rename_job(request: Request, service: TheService, viewer: Viewer, job_id: str, form: Form) -> Response:
    job = jobs.get(service, viewer, job_id)
    return _save(request, job, form, lambda new: jobs.patch(service, viewer, job_id, JobPatch(**dict(new))))


@router.get("/searches/{search_id}/rename")
def show_for_search(request: Request, service: TheService, viewer: Viewer, search_id: str) -> Response:
    return _show(request, viewer, searches.get(service, viewer, search_id))


@router.post("/searches/{search_id}/rename")
def rename_search(
    request: Request, service: TheService, viewer: Viewer, search_id: str, form: Form
) -> Response:
    def apply(new: NamingPatch) -> Search:
        return searches.extend(service, viewer, search_id, SearchPatch(**dict(new)))

    return _save(request, searches.get(service, viewer, search_id), form, apply)


def _show(request: Request, viewer: Caller, subject: Job | Search) -> Response:
    viewer.require(Role.MEMBER, subject.tenant)
    return _form(request, subject, {"name": subject.name, "labels": as_yaml(subject.spec.labels)}, {})


def _save(
    request: Request, subject: Job | Search, form: Mapping[str, str], apply: Callable[[NamingPatch], object]
) -> Response:
    try:
        typed = specfile.validate(NamingPatch, forms.document(form, texts=["name"], scalars=["labels"]))
        before = subject.spec.labels
        # Only what differs is sent, so that a search's trials keep the values that they were given apart.
        after = dict.fromkeys(before) | typed.labels
        changed = {name: value for name, value in after.items() if value != before.get(name)}
        apply(NamingPatch(name=typed.name, labels=changed))
    except Invalid as error:
        return _form(request, subject, form, forms.faults_by_field(error, ["name", "labels"]))
    return redirect(_path(subject))


def _form(
    request: Request, subject: Job | Search, typed: Mapping[str, str], faults: Mapping[str, list[str]]
) -> Response:
    values = {"subject": subject, "path": _path(subject), "typed": typed, "faults": faults}
    return render(request, "rename.html", status=422 if faults else 200, **values)


def _path(subject: Job | Search) -> str:
    return f"/{'jobs' if isinstance(subject, Job) else 'searches'}/{subject.id}"
