"""A tenant's webhooks and their recent deliveries, with the forms that add, test and remove one."""

from fastapi import APIRouter, Request, Response

from shoal import specfile
from shoal.api.rest.inputs import TheService
from shoal.api.web import forms
from shoal.api.web.guards import Form, Viewer
from shoal.api.web.paging import TheTrail, Trail
from shoal.api.web.rendering import redirect, render
from shoal.errors import Conflict, Invalid
from shoal.service import cluster
from shoal.service.jobs import browse
from shoal.service.notifications import webhooks
from shoal.webhook_wire import KINDS, AddedWebhook, NewWebhook

router = APIRouter(prefix="/tenants/{name}/webhooks")

_FIRST_PAGE = Trail([])
_BLANK_FORM = {f"kind.{kind}": "on" for kind in KINDS}


@router.get("")
def show(request: Request, service: TheService, viewer: Viewer, name: str, trail: TheTrail) -> Response:
    return _page(request, service, viewer, name, trail=trail)


@router.post("")
def add(request: Request, service: TheService, viewer: Viewer, name: str, form: Form) -> Response:
    try:
        document = forms.document(form, texts=("name", "url", "format"), scalars=("long_wait_s",))
        document.data["kinds"] = [kind for kind in KINDS if f"kind.{kind}" in form]
        if not document.data["kinds"]:
            raise Invalid("Choose at least one thing to tell of.")
        added = webhooks.add(service, viewer, name, specfile.validate(NewWebhook, document))
    except (Invalid, Conflict) as error:
        return _page(request, service, viewer, name, typed=form, refusal=error)
    # A redirect would have to carry the secret in its address.
    return _page(request, service, viewer, name, added=added)


@router.post("/{webhook}/test")
def test(service: TheService, viewer: Viewer, name: str, webhook: str) -> Response:
    webhooks.send_test(service, viewer, name, webhook)
    return redirect(f"/tenants/{name}/webhooks#deliveries")


@router.post("/{webhook}/remove")
def remove(service: TheService, viewer: Viewer, name: str, webhook: str) -> Response:
    webhooks.remove(service, viewer, name, webhook)
    return redirect(f"/tenants/{name}/webhooks")


def _page(
    request: Request,
    service: TheService,
    viewer: Viewer,
    tenant: str,
    *,
    trail: Trail = _FIRST_PAGE,
    added: AddedWebhook | None = None,
    typed: dict[str, str] = _BLANK_FORM,
    refusal: Invalid | Conflict | None = None,
) -> Response:
    deliveries = webhooks.list_deliveries(service, viewer, tenant, cursor=trail.cursor, limit=25)
    return render(
        request,
        "tenant/webhooks.html",
        status=refusal.status if refusal else 200,
        tenant=tenant,
        webhooks=webhooks.list_webhooks(service, viewer, tenant).items,
        deliveries=deliveries.items,
        deleted=browse.deleted_among(service, viewer, [one.job or one.search for one in deliveries.items]),
        trail=trail,
        next=deliveries.next,
        hosts=cluster.view(service, viewer).webhook_hosts,
        kinds=KINDS,
        added=added,
        typed=typed,
        faults=forms.faults_by_field(refusal, ("name", "url", "format", "long_wait_s")) if refusal else {},
    )
