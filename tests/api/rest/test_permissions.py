"""Every route of the API and of the pages, called by every kind of caller. A new route needs a rule."""

import io
import re
import time
from enum import IntEnum
from typing import NamedTuple

import pytest
from fastapi.routing import iter_route_contexts
from fastapi.testclient import TestClient
from sqlalchemy import select, update

from shoal.api.web.app import create_pages
from shoal.api.web.assets import PLOTLY_PATH
from shoal.inside_wire import NewExec, NewStacks
from shoal.model_wire import NewModel
from shoal.service.artifacts import registry
from shoal.service.db import tables
from shoal.service.identity import auth, sign_ins, tokens
from shoal.service.jobs import inspections
from shoal.upload import archive
from tests.support.cluster import ADMIN, settle, submit
from tests.support.continuing import failed_job
from tests.support.leftovers import cancelled_job_and_search
from tests.support.people import add_tenants, add_user, issue
from tests.support.searches import SEARCH, report, start_search
from tests.support.served import start_job, store_checkpoint, store_output
from tests.support.webhooks import NOWHERE, add_webhook

TENANT, CHECKPOINT = "hidden-team", "00001-000001"
OWNER = f"tenant={TENANT}"
SPEC = {"command": "python train.py", "tenant": TENANT, "name": "hidden-name"}
WEBHOOK = {"name": "hidden-webhook", "url": NOWHERE}

Rank = IntEnum("Rank", "NOBODY OUTSIDER VIEWER MEMBER ADMIN CLUSTER_ADMIN")
"""How a caller stands to the tenant. An outsider has a good token, and no role there."""
NOBODY, OUTSIDER, VIEWER, MEMBER, ADMIN_HERE, CLUSTER_ADMIN = Rank


class Rule(NamedTuple):
    """The least rank that is let in, and what to send. `refusal` is for those of the tenant who are not."""

    least: Rank
    body: object = None
    query: str = ""
    refusal: int = 403
    needs_provider: bool = False
    """This server has no identity provider, so those who are let in get no further than the next refusal."""


# In an order in which each can succeed.
RULES = {
    "GET /": Rule(NOBODY),
    "GET /healthz": Rule(NOBODY),
    "GET /readyz": Rule(NOBODY),
    "GET /metrics": Rule(CLUSTER_ADMIN),
    "GET /openapi.json": Rule(OUTSIDER),
    "GET /v1/me": Rule(OUTSIDER),
    "GET /v1/cluster": Rule(OUTSIDER),
    "GET /v1/jobs": Rule(OUTSIDER),
    "GET /v1/searches": Rule(OUTSIDER),
    "GET /v1/tenants": Rule(OUTSIDER),
    "GET /v1/models": Rule(OUTSIDER),
    "GET /v1/tokens": Rule(OUTSIDER),
    "GET /v1/usage.csv": Rule(OUTSIDER),
    "GET /v1/jobs/{job_id}": Rule(VIEWER),
    "GET /v1/jobs/{job_id}/events": Rule(VIEWER),
    "GET /v1/jobs/{job_id}/metrics": Rule(VIEWER),
    "GET /v1/jobs/{job_id}/logs": Rule(VIEWER),
    "GET /v1/jobs/{job_id}/worker-use": Rule(VIEWER),
    "GET /v1/jobs/{job_id}/stacks/{stacks_id}": Rule(MEMBER),
    "POST /v1/jobs/{job_id}/stacks": Rule(MEMBER, {}),
    "GET /v1/jobs/{job_id}/execs/{exec_id}": Rule(ADMIN_HERE),  # And the job's owner, who is none of these.
    "POST /v1/jobs/{job_id}/execs": Rule(ADMIN_HERE, {"command": ["ls"]}),
    "POST /v1/jobs/{job_id}/execs/{exec_id}/cancel": Rule(ADMIN_HERE),
    "GET /ui/jobs/{job_id}/workers": Rule(VIEWER),
    "GET /ui/jobs/{job_id}/workers/chart": Rule(VIEWER, query="measure=cpus"),
    "GET /ui/jobs/{job_id}/workers/stacks/{stacks_id}": Rule(MEMBER),
    "POST /ui/jobs/{job_id}/workers/stacks": Rule(MEMBER),
    "GET /v1/jobs/{job_id}/checkpoints": Rule(VIEWER),
    "GET /v1/jobs/{job_id}/checkpoints/{name}/{file}": Rule(VIEWER),
    "GET /v1/jobs/{job_id}/outputs": Rule(VIEWER),
    "GET /v1/jobs/{job_id}/outputs/{path}": Rule(VIEWER),
    "GET /v1/searches/{search_id}": Rule(VIEWER),
    "GET /v1/searches/{search_id}/leaderboard": Rule(VIEWER),
    "GET /v1/searches/{search_id}/trials.csv": Rule(VIEWER),
    "GET /v1/tenants/{name}": Rule(VIEWER),
    "GET /v1/tenants/{name}/usage": Rule(VIEWER),
    "GET /v1/tenants/{name}/storage": Rule(VIEWER),
    "GET /v1/storage": Rule(OUTSIDER),
    "GET /ui/storage": Rule(OUTSIDER),
    # These are sent for a job and a search that are over. Their owner, who is not the caller, could too.
    "GET /ui/jobs/{job_id}/delete": Rule(ADMIN_HERE),
    "GET /ui/searches/{search_id}/delete": Rule(ADMIN_HERE),
    "POST /ui/jobs/{job_id}/delete": Rule(ADMIN_HERE),
    "POST /ui/searches/{search_id}/delete": Rule(ADMIN_HERE),
    "DELETE /v1/jobs/{job_id}": Rule(ADMIN_HERE),
    "DELETE /v1/searches/{search_id}": Rule(ADMIN_HERE),
    "GET /v1/tenants/{name}/members": Rule(VIEWER),
    "GET /v1/tenants/{name}/secrets": Rule(VIEWER),
    "GET /v1/jobs/{job_id}/metrics.csv": Rule(VIEWER),
    "GET /v1/models/{model}": Rule(VIEWER, query=OWNER),
    "GET /v1/models/{model}/model.safetensors": Rule(VIEWER, query=OWNER),
    "GET /v1/models/{model}/files": Rule(VIEWER, query=OWNER),
    "GET /v1/models/{model}/files/{path}": Rule(VIEWER, query=OWNER),
    "GET /v1/models/{model}/files.tar": Rule(VIEWER, query=OWNER),
    "GET /v1/audit": Rule(ADMIN_HERE, query=f"tenant={TENANT}"),
    "GET /v1/tenants/{name}/webhooks": Rule(ADMIN_HERE),
    "GET /v1/tenants/{name}/deliveries": Rule(ADMIN_HERE),
    "GET /ui/tenants/{name}/webhooks": Rule(ADMIN_HERE),
    "GET /v1/users": Rule(CLUSTER_ADMIN),
    "GET /ui/": Rule(NOBODY),
    "GET /ui/sign-in": Rule(NOBODY),
    "GET /ui/sign-in/sso": Rule(NOBODY, needs_provider=True),
    "GET /ui/sign-in/callback": Rule(NOBODY, needs_provider=True),
    "GET /ui/static/{path}": Rule(NOBODY),
    f"GET /ui{PLOTLY_PATH}": Rule(NOBODY),
    "GET /ui/jobs": Rule(OUTSIDER),
    "GET /ui/searches": Rule(OUTSIDER),
    "GET /ui/models": Rule(OUTSIDER),
    "GET /ui/models/{model}": Rule(VIEWER, query=OWNER),
    "GET /ui/models/{model}/files/{path}": Rule(VIEWER, query=OWNER),
    "GET /ui/models/{model}/weights": Rule(VIEWER, query=OWNER),
    "GET /ui/models/{model}/files.tar": Rule(VIEWER, query=OWNER),
    "GET /ui/cluster": Rule(OUTSIDER),
    "GET /ui/cluster/charts/use": Rule(VIEWER, query=f"tenant={TENANT}&resource=cpus&period=hour"),
    "GET /ui/compare": Rule(VIEWER, query="job={job_id}"),
    "GET /ui/compare/charts/curves": Rule(VIEWER, query="job={job_id}&metric=loss"),
    "GET /ui/jobs/{job_id}": Rule(VIEWER),
    "GET /ui/jobs/{job_id}/charts/curve": Rule(VIEWER, query="metric=loss"),
    "GET /ui/jobs/{job_id}/charts/workers": Rule(VIEWER),
    "GET /ui/jobs/{job_id}/log": Rule(VIEWER),
    "GET /ui/jobs/{job_id}/log.txt": Rule(VIEWER),
    "GET /ui/jobs/{job_id}/checkpoints/{name}/{file}": Rule(VIEWER),
    "GET /ui/jobs/{job_id}/outputs/{path}": Rule(VIEWER),
    "GET /ui/searches/{search_id}": Rule(VIEWER),
    "GET /ui/searches/{search_id}/charts/curves": Rule(VIEWER),
    "GET /ui/searches/{search_id}/charts/settings": Rule(VIEWER),
    "GET /ui/searches/{search_id}/trials.csv": Rule(VIEWER),
    "GET /ui/submit": Rule(MEMBER, query="like={job_id}"),
    "GET /ui/jobs/{job_id}/rename": Rule(MEMBER),
    "GET /ui/searches/{search_id}/rename": Rule(MEMBER),
    "GET /ui/tokens": Rule(OUTSIDER),
    "GET /ui/tenants": Rule(OUTSIDER),
    "GET /ui/tenants/{name}/members": Rule(VIEWER),
    "GET /ui/tenants/{name}/secrets": Rule(VIEWER),
    "GET /ui/audit": Rule(ADMIN_HERE, query=OWNER),
    "POST /ui/jobs/{job_id}/rename": Rule(MEMBER, {"name": "hidden-name-2"}),
    "POST /ui/searches/{search_id}/rename": Rule(MEMBER, {"name": "hidden-name-2"}),
    "POST /ui/tenants/{name}/secrets": Rule(MEMBER, {"name": "KEY", "value": "hidden-value"}),
    "POST /ui/tenants/{name}/secrets/{secret}/remove": Rule(MEMBER),
    "POST /ui/tenants/{name}/members": Rule(ADMIN_HERE, {"user": "hidden-user", "role": "member"}),
    "POST /ui/tenants/{name}/members/{user}/remove": Rule(ADMIN_HERE),
    "POST /ui/tokens": Rule(ADMIN_HERE, {"name": "ci", "tenant": TENANT, "role": "admin"}),
    "POST /ui/tokens/{token_id}/revoke": Rule(ADMIN_HERE, refusal=404),
    "GET /ui/jobs/{job_id}/continue": Rule(MEMBER),
    "POST /ui/jobs/{job_id}/continue": Rule(MEMBER, {"name": "from-a-page"}),
    "POST /v1/jobs/{job_id}/continue": Rule(MEMBER, {}),
    "POST /ui/submit": Rule(MEMBER, SPEC),
    "POST /ui/jobs/{job_id}/checkpoints/{name}": Rule(MEMBER, {"pinned": "yes"}),
    "POST /ui/models": Rule(MEMBER, {"name": "from-a-page"}),
    "POST /ui/models/{model}/share": Rule(MEMBER, {"other": "default"}, OWNER),
    "POST /ui/models/{model}/unshare": Rule(MEMBER, {"other": "default"}, OWNER),
    "POST /ui/models/{model}/remove": Rule(MEMBER, query=OWNER),
    "POST /ui/jobs/{job_id}/scale": Rule(MEMBER, {"workers.max": "2"}),
    "POST /ui/jobs/{job_id}/{action}": Rule(MEMBER),
    "POST /ui/searches/{search_id}/{action}": Rule(MEMBER),
    "POST /v1/uploads": Rule(MEMBER, query=f"tenant={TENANT}"),
    "POST /v1/models": Rule(MEMBER, {"name": "new"}),
    "PUT /v1/models/{model}/shares/{other}": Rule(MEMBER, query=OWNER),
    "DELETE /v1/models/{model}/shares/{other}": Rule(MEMBER, query=OWNER),
    "DELETE /v1/models/{model}": Rule(MEMBER, query=OWNER),
    "PUT /v1/tenants/{name}/secrets/{secret}": Rule(MEMBER, {"value": "hidden-value"}),
    "DELETE /v1/tenants/{name}/secrets/{secret}": Rule(MEMBER),
    "POST /v1/jobs/dry-run": Rule(MEMBER, SPEC),
    "POST /v1/jobs": Rule(MEMBER, SPEC),
    "PATCH /v1/jobs/{job_id}": Rule(MEMBER, {"priority": 1}),
    "PATCH /v1/jobs/{job_id}/checkpoints/{name}": Rule(MEMBER, {"pinned": False}),
    "POST /v1/jobs/{job_id}/resume": Rule(MEMBER),
    "POST /v1/jobs/{job_id}/pause": Rule(MEMBER),
    "POST /v1/jobs/{job_id}/cancel": Rule(MEMBER),
    "POST /v1/searches": Rule(MEMBER, SPEC | {"search": SEARCH}),
    "PATCH /v1/searches/{search_id}": Rule(MEMBER, {"trials": 9}),
    "POST /v1/searches/{search_id}/resume": Rule(MEMBER),
    "POST /v1/searches/{search_id}/pause": Rule(MEMBER),
    "POST /v1/searches/{search_id}/cancel": Rule(MEMBER),
    "POST /ui/tenants/{name}/webhooks/{webhook}/test": Rule(ADMIN_HERE),
    "POST /ui/tenants/{name}/webhooks/{webhook}/remove": Rule(ADMIN_HERE),
    "POST /ui/tenants/{name}/webhooks": Rule(ADMIN_HERE, WEBHOOK | {"kind.failed": "on"}),
    "POST /v1/tenants/{name}/webhooks/{webhook}/test": Rule(ADMIN_HERE),
    "DELETE /v1/tenants/{name}/webhooks/{webhook}": Rule(ADMIN_HERE),
    "POST /v1/tenants/{name}/webhooks": Rule(ADMIN_HERE, WEBHOOK),
    "POST /v1/tokens": Rule(ADMIN_HERE, {"name": "ci", "tenant": TENANT, "role": "admin"}),
    "DELETE /v1/tokens/{token_id}": Rule(ADMIN_HERE, refusal=404),
    "PUT /v1/tenants/{name}/members/{user}": Rule(ADMIN_HERE, {"role": "admin"}),
    "DELETE /v1/tenants/{name}/members/{user}": Rule(ADMIN_HERE),
    "PATCH /v1/tenants/{name}": Rule(CLUSTER_ADMIN, {"weight": 9}),
    "POST /v1/tenants": Rule(CLUSTER_ADMIN, {"name": "new"}),
    "PATCH /v1/tenants": Rule(CLUSTER_ADMIN, {"tenants": [{"name": TENANT}]}),
    "PATCH /v1/cluster": Rule(CLUSTER_ADMIN, {"max_nodes": 9}),
    "POST /v1/users": Rule(CLUSTER_ADMIN, {"name": "new"}),
    "PATCH /v1/users/{user}": Rule(CLUSTER_ADMIN, {"cluster_admin": True}),
    "PUT /v1/users/{user}/link": Rule(CLUSTER_ADMIN, {"subject": "one"}, needs_provider=True),
    "DELETE /v1/users/{user}/link": Rule(CLUSTER_ADMIN, needs_provider=True),
    "DELETE /v1/users/{user}": Rule(CLUSTER_ADMIN),
    "POST /v1/logins": Rule(NOBODY, needs_provider=True),
    "POST /v1/logins/poll": Rule(NOBODY, {"handle": "none"}, needs_provider=True),
    "POST /ui/sign-in": Rule(OUTSIDER),
    "POST /ui/sign-out": Rule(NOBODY),
}

CALLERS = {
    "revoked": (NOBODY, {TENANT: "admin"}),
    "expired": (NOBODY, {TENANT: "admin"}),
    "user of no tenant": (OUTSIDER, {}),
    "admin elsewhere": (OUTSIDER, {"default": "admin"}),
    "viewer": (VIEWER, {TENANT: "viewer"}),
    "viewer, and admin elsewhere": (VIEWER, {TENANT: "viewer", "default": "admin"}),
    "member": (MEMBER, {TENANT: "member"}),
    "admin": (ADMIN_HERE, {TENANT: "admin"}),
    "service elsewhere": (OUTSIDER, {"default": "admin"}),
    "service viewer": (VIEWER, {TENANT: "viewer"}),
    "service member": (MEMBER, {TENANT: "member"}),
    "service admin": (ADMIN_HERE, {TENANT: "admin"}),
    "cluster admin": (CLUSTER_ADMIN, {}),
}


def test_every_route_has_a_rule(app):
    found = set()
    for prefix, routes in {"": app.routes, "/ui": create_pages().routes}.items():
        for route in iter_route_contexts(routes):
            found |= {f"{method} {prefix}{route.path_format}" for method in route.methods or ["GET"]}
    assert found - {"GET /ui/{path}"} == RULES.keys()  # That one is the mount of the pages.


@pytest.fixture
def things(service):
    """Something of every kind in the tenant, by the name that it has in a route."""
    add_tenants(service, TENANT)
    add_user(service, "hidden-user", **{TENANT: "viewer"})
    over = {part: cancelled_job_and_search(service, SPEC) for part in ("/ui", "/v1")}
    failed_id = failed_job(service, **SPEC)
    job_id, coordinator = start_job(service, **SPEC)
    coordinator.say("hidden-line")
    coordinator.report(1, loss=1)
    store_output(service, job_id, "main.js", b"hidden-output")
    store_checkpoint(service, job_id, CHECKPOINT, b"hidden-weights")
    registry.register(service, ADMIN, NewModel(name="hidden-model", job=job_id))
    registry.register(service, ADMIN, NewModel(name="hidden-spare", job=job_id))
    search_id = start_search(service, SPEC)
    report(service, search_id, 1, 1, accuracy=0.5)
    # Each tenant has a job that waits, and whose reason must not give the other's away.
    for tenant, name in {TENANT: "hidden-name", "default": "open"}.items():
        submit(service, tenant=tenant, name=name, workers={"min": 4})
    settle(service)
    with service.database.write() as session:
        session.add(tables.Usage(job_id=job_id, hour_at=0, tenant=TENANT, worker_s=1, gpu_s=0, cost=0))
        avoided = {"avoided_until": time.time() + 600, "avoided_for": "It lost a block: hidden-error"}
        session.execute(update(tables.Node).filter_by(id="node-0").values(avoided))
    ids = {"job_id": job_id, "search_id": search_id}
    for key in ("token_id", "other_token_id"):
        ids[key] = issue(service, name="hidden-token", tenant=TENANT, role="member").id
    ids |= over | {"failed_id": failed_id}
    ids |= {"model": "hidden-model:1", "other": "default", "secret": "KEY"}
    ids |= {"webhook": add_webhook(service, tenant=TENANT, **WEBHOOK).name}
    ids["stacks_id"] = inspections.request_stacks(service, ADMIN, job_id, NewStacks()).id
    ids["exec_id"] = inspections.start_exec(service, ADMIN, job_id, NewExec(command=["ls"])).id
    return ids | {"user": "hidden-user", "file": "model.safetensors", "path": "main.js", "action": "pause"}


def signed_in(app, service, who):
    """A client that has both the token and a sign-in with it."""
    roles = CALLERS[who][1]
    if who.startswith("service"):
        ((tenant, role),) = roles.items()
        token = issue(service, tenant=tenant, role=role)
    else:
        token = issue(service) if who == "cluster admin" else add_user(service, "caller", **roles)
    cookie = sign_ins.sign_in(service, auth.authenticate(service, token.secret))
    if who == "revoked":
        tokens.revoke(service, ADMIN, token.id)
    if who == "expired":
        with service.database.write() as session:
            session.get(tables.Token, token.id).expires_at = time.time()
    app.state.service = service
    headers = {"Authorization": f"Bearer {token.secret}", "Origin": "http://testserver"}
    return TestClient(app, headers=headers, cookies={"shoal": cookie}, follow_redirects=False)


def send(client, route, things, folder):
    method, path = route.split()
    rule, name = RULES[route], TENANT if "/tenants/" in path else CHECKPOINT
    if re.fullmatch(r"DELETE /v1/\w+/{(job|search)_id}|.*/delete", route):
        things = things | things[path[:3]]
    if "/files/" in path:
        things = things | {"path": things["file"]}
    if route == "POST /ui/tokens/{token_id}/revoke":
        things = things | {"token_id": things["other_token_id"]}
    if route == "POST /ui/models/{model}/remove":  # The API's route removes the other model.
        things = things | {"model": "hidden-spare:1"}
    if path.endswith("/continue"):
        things = things | {"job_id": things["failed_id"]}
    address = f"{path}?{rule.query}".format(**things, name=name)
    if route == "POST /v1/uploads":
        folder.mkdir()
        (folder / "train.py").write_text("pass")
        archive.pack(folder, packed := io.BytesIO())
        return client.post(address, content=packed.getvalue())
    if route in ("POST /v1/models", "POST /ui/models"):
        rule = rule._replace(body=rule.body | {"job": things["job_id"]})
    if route == "POST /ui/sign-in":
        return client.post(address, data={"token": client.headers["Authorization"].split()[1]})
    return client.request(method, address, **{"data" if path.startswith("/ui") else "json": rule.body})


def expected(route, who):
    rank, rule = CALLERS[who][0], RULES[route]
    if rank >= rule.least and rule.needs_provider:
        return 401 if route.endswith("/callback") else 404
    if rank >= rule.least:
        return (
            403 if route in ("POST /v1/tokens", "POST /ui/tokens") and who.startswith("service") else "done"
        )
    if rank == NOBODY:
        return 401
    if rank == OUTSIDER and (rule.least < CLUSTER_ADMIN or "{name}" in route):
        return 404
    return rule.refusal


def outcome(route, reply):
    if reply.headers.get("location", "").startswith("/ui/sign-in") and route != "POST /ui/sign-out":
        return 401
    return "done" if reply.status_code < 400 else reply.status_code


def rows(service):
    with service.database.read() as session:
        return {
            name: session.execute(select(table)).all() for name, table in tables.Base.metadata.tables.items()
        }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("database_url", "who"),
    [*(("sqlite", who) for who in CALLERS), *(("postgresql", who) for who in ("admin elsewhere", "admin"))],
    indirect=["database_url"],
)
def test_every_route_lets_in_just_those_it_should(app, service, things, tmp_path, who):
    rank = CALLERS[who][0]
    with signed_in(app, service, who) as client:
        before = rows(service)
        for route in RULES:
            reply = send(client, route, things, tmp_path / "code")
            assert outcome(route, reply) == expected(route, who), f"{route}: {reply.text[-300:]}"
            if rank <= OUTSIDER and reply.is_success and RULES[route].least == OUTSIDER:
                assert not re.search(
                    "|".join(["hidden-", *(things[key] for key in ("job_id", "search_id"))]), reply.text
                ), route
            if not route.startswith("GET") and route != "POST /ui/sign-out":
                after = rows(service)
                if expected(route, who) == "done" and not route.endswith("dry-run"):
                    assert len(after["audit_entries"]) > len(before["audit_entries"]), route
                else:
                    assert after == before, route
                before = after


@pytest.mark.slow
@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
@pytest.mark.parametrize(("who", "may_act"), [("viewer", False), ("member", True)])
def test_the_pages_offer_only_what_the_caller_may_do(app, service, things, who, may_act):
    offers = {
        "/jobs": ["/ui/submit"],
        "/jobs/{job_id}": ["/pause", "/scale", "/cancel", "/ui/submit", f'{CHECKPOINT}" data-in-place'],
        "/searches/{search_id}": ["/pause", "/cancel"],
    }
    with signed_in(app, service, who) as client:
        for path, marks in offers.items():
            page = client.get(f"/ui{path}".format(**things)).text
            assert "hidden-name" in page
            assert {mark in page for mark in marks} == {may_act}, path
