"""Every route of the API and of the pages, called by every kind of caller.

A new route needs a rule in `tests/support/route_rules.py`.
"""

import io
import re
import time
from typing import NamedTuple

import pytest
from fastapi.routing import iter_route_contexts
from fastapi.testclient import TestClient
from sqlalchemy import select, update

from shoal.api.web.app import create_pages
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
from tests.support.route_rules import CHECKPOINT, IN_TENANT, RULES, SPEC, TENANT, WEBHOOK, Rank
from tests.support.searches import report, start_search
from tests.support.served import start_job, store_checkpoint, store_output
from tests.support.webhooks import add_webhook


class Who(NamedTuple):
    """A kind of caller. `roles` are given by hand, and `group_role` in the tenant by groups."""

    rank: Rank
    roles: dict[str, str]
    owns: bool = False
    """Whether their name is that of the owner of the tenant's jobs and searches."""
    group_role: str | None = None


CALLERS = {
    "revoked": Who(Rank.NOBODY, {TENANT: "admin"}, owns=True),
    "expired": Who(Rank.NOBODY, {TENANT: "admin"}, owns=True),
    "user of no tenant": Who(Rank.OUTSIDER, {}),
    "admin elsewhere": Who(Rank.OUTSIDER, {"default": "admin"}, owns=True),
    "viewer": Who(Rank.VIEWER, {TENANT: "viewer"}),
    "viewer, and admin elsewhere": Who(Rank.VIEWER, {TENANT: "viewer", "default": "admin"}, owns=True),
    "member": Who(Rank.MEMBER, {TENANT: "member"}),
    "owner by groups": Who(Rank.OWNER, {}, owns=True, group_role="member"),
    "admin": Who(Rank.ADMIN, {TENANT: "admin"}),
    "lapsed admin by groups": Who(Rank.VIEWER, {TENANT: "viewer"}, group_role="admin"),
    "service elsewhere": Who(Rank.OUTSIDER, {"default": "admin"}),
    "service viewer": Who(Rank.VIEWER, {TENANT: "viewer"}, owns=True),
    "service member": Who(Rank.MEMBER, {TENANT: "member"}),
    "service owner": Who(Rank.OWNER, {TENANT: "member"}, owns=True),
    "service admin": Who(Rank.ADMIN, {TENANT: "admin"}),
    "cluster admin": Who(Rank.CLUSTER_ADMIN, {}),
}


def test_every_route_has_a_rule(app):
    found = set()
    for prefix, routes in {"": app.routes, "/ui": create_pages().routes}.items():
        for route in iter_route_contexts(routes):
            found |= {f"{method} {prefix}{route.path_format}" for method in route.methods or ["GET"]}
    assert found - {"GET /ui/{path}"} == RULES.keys()  # That one is the mount of the pages.


@pytest.fixture
def things(service):
    """Something of every kind in the tenant, by the name that it has in a route, for each `Rule.of`."""
    add_tenants(service, TENANT)
    add_user(service, "hidden-user", **{TENANT: "viewer"})
    over, spare = (cancelled_job_and_search(service, SPEC) for _ in range(2))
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
        session.add(tables.Account(user="hidden-user", issuer="", subject="hidden-subject"))
        avoided = {"avoided_until": time.time() + 600, "avoided_for": "It lost a block: hidden-error"}
        session.execute(update(tables.Node).filter_by(id="node-0").values(avoided))
    ids = {"job_id": job_id, "search_id": search_id}
    for each in (ids, spare):
        each["token_id"] = issue(service, name="hidden-token", tenant=TENANT, role="member").id
    ids |= {"model": "hidden-model:1", "other": "default", "secret": "KEY"}
    ids |= {"webhook": add_webhook(service, tenant=TENANT, **WEBHOOK).name}
    ids["stacks_id"] = inspections.request_stacks(service, ADMIN, job_id, NewStacks()).id
    ids["exec_id"] = inspections.start_exec(service, ADMIN, job_id, NewExec(command=["ls"])).id
    ids |= {"user": "hidden-user", "file": "model.safetensors", "path": "main.js", "action": "pause"}
    return {
        "usual": ids,
        "over": ids | over,
        "spare": ids | spare | {"model": "hidden-spare:1"},
        "failed": ids | {"job_id": failed_id},
        "model_file": ids | {"path": ids["file"]},
    }


def signed_in(app, service, who):
    """A client that has both the token and a sign-in with it."""
    _, roles, owns, group_role = CALLERS[who]
    if who.startswith("service"):
        ((tenant, role),) = roles.items()
        token = issue(service, tenant=tenant, role=role)
    elif who == "cluster admin":
        token = issue(service)
    else:
        token = add_user(service, re.sub(r"\W+", "-", f"the {who}"), **roles)
    caller = auth.authenticate(service, token.secret)
    cookie = sign_ins.sign_in(service, caller)
    if who == "revoked":
        tokens.revoke(service, ADMIN, token.id)
    with service.database.write() as session:
        if who == "expired":
            session.get(tables.Token, token.id).expires_at = time.time()
        if owns:
            for table in (tables.Job, tables.Search):
                session.execute(update(table).filter_by(tenant=TENANT).values(owner=caller.name))
        if group_role:
            until = time.time() + (0 if who.startswith("lapsed") else 86400)
            session.add(tables.Account(user=caller.name, issuer="", subject="one", valid_until=until))
            session.flush()
            session.add(tables.GroupRole(user=caller.name, tenant=TENANT, role=group_role))
    app.state.service = service
    headers = {"Authorization": f"Bearer {token.secret}", "Origin": "http://testserver"}
    return TestClient(app, headers=headers, cookies={"shoal": cookie}, follow_redirects=False)


def send(client, route, things, folder):
    method, path = route.split()
    rule, name = RULES[route], TENANT if "/tenants/" in path else CHECKPOINT
    things = things[rule.of]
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
    rank, rule = CALLERS[who].rank, RULES[route]
    if rank >= rule.least and rule.needs_provider:
        return 401 if route.endswith("/callback") else 404
    if rank >= rule.least:
        return (
            403 if route in ("POST /v1/tokens", "POST /ui/tokens") and who.startswith("service") else "done"
        )
    if rank == Rank.NOBODY:
        return 401
    if rank == Rank.OUTSIDER and (rule.least < Rank.CLUSTER_ADMIN or "{name}" in route):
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
    is_outside = CALLERS[who].rank <= Rank.OUTSIDER
    hidden = "|".join(["hidden-", *{ids[key] for ids in things.values() for key in ("job_id", "search_id")}])
    with signed_in(app, service, who) as client:
        before = rows(service)
        for route in RULES:
            reply = send(client, route, things, tmp_path / "code")
            assert outcome(route, reply) == expected(route, who), f"{route}: {reply.text[-300:]}"
            if is_outside and reply.is_success and RULES[route].least == Rank.OUTSIDER:
                assert not re.search(hidden, reply.text), route
            if not route.startswith("GET") and route != "POST /ui/sign-out":
                after = rows(service)
                if expected(route, who) == "done" and not route.endswith("dry-run"):
                    assert len(after["audit_entries"]) > len(before["audit_entries"]), route
                else:
                    assert after == before, route
                before = after


@pytest.mark.slow
@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_the_pages_offer_only_what_the_caller_may_do(app, service, things):
    offers = [
        ("/jobs", "usual", Rank.MEMBER, ["/ui/submit"]),
        ("/jobs/{job_id}", "usual", Rank.MEMBER, ["/pause", "/scale", "/cancel", "/rename", "/ui/submit"]),
        ("/jobs/{job_id}", "usual", Rank.MEMBER, [f'{CHECKPOINT}" data-in-place']),
        ("/jobs/{job_id}", "failed", Rank.MEMBER, ["/continue"]),
        ("/jobs/{job_id}", "over", Rank.OWNER, ["/delete"]),
        ("/jobs/{job_id}/workers", "usual", Rank.MEMBER, ["/workers/stacks"]),
        ("/searches/{search_id}", "usual", Rank.MEMBER, ["/pause", "/cancel", "/rename"]),
        ("/searches/{search_id}", "over", Rank.OWNER, ["/delete"]),
        (f"/models/{{model}}?{IN_TENANT}", "usual", Rank.MEMBER, ["/share", "/remove"]),
        (f"/tenants/{TENANT}/secrets", "usual", Rank.MEMBER, ["set-secret"]),
        (f"/tenants/{TENANT}/members", "usual", Rank.ADMIN, ["set-member", "/remove", ">Webhooks", "/audit"]),
        ("/tokens", "usual", Rank.ADMIN, ["A service of", "hidden-token"]),
    ]
    for who in ("viewer", "service member", "service owner", "admin"):
        with signed_in(app, service, who) as client:
            for path, of, least, marks in offers:
                page = client.get(f"/ui{path}".format(**things[of])).raise_for_status().text
                offered = marks if CALLERS[who].rank >= least else []
                assert [mark for mark in marks if mark in page] == offered, (who, path)
