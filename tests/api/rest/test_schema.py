"""Schemathesis sends what the OpenAPI document allows and what it forbids, and checks replies against it.

The requests are the same at every run. For a longer search, set FUZZ_EXAMPLES to some hundreds.
"""

import os
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis.errors import Unsatisfiable

from shoal.inside_wire import NewExec, NewStacks
from shoal.model_wire import NewModel
from shoal.service.artifacts import registry
from shoal.service.jobs import inspections
from tests.support.cluster import ADMIN, settle
from tests.support.continuing import failed_job
from tests.support.people import add_tenants, add_user, issue
from tests.support.searches import SEARCH, report, start_search
from tests.support.served import start_job, store_checkpoint, store_output
from tests.support.webhooks import NOWHERE, add_webhook

pytestmark = pytest.mark.slow

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 6))
CHECKPOINT = "00001-000001"


@pytest.fixture
def known(service):
    """Things that exist, by the name that they have in a route."""
    failed_id = failed_job(service)
    job_id, coordinator = start_job(service)
    coordinator.progress(100)
    coordinator.report(100, loss=float("nan"), accuracy=0.5)
    coordinator.say("hello\0")
    store_output(service, job_id, "model.pt", b"weights")
    store_checkpoint(service, job_id, CHECKPOINT, b"weights")
    registry.register(service, ADMIN, NewModel(name="net", job=job_id))
    add_tenants(service, "other")
    search_id = start_search(service)
    report(service, search_id, 1, 1, accuracy=0.5)
    add_user(service, "user", default="viewer")
    ids = {"job_id": job_id, "search_id": search_id, "token_id": issue(service).id}
    ids |= {"model": "net:1", "other": "other", "secret": "KEY", "failed_id": failed_id}
    ids |= {"webhook": add_webhook(service, NOWHERE).name}
    ids["stacks_id"] = inspections.request_stacks(service, ADMIN, job_id, NewStacks()).id
    ids["exec_id"] = inspections.start_exec(service, ADMIN, job_id, NewExec(command=["ls"])).id
    return ids | {"user": "user", "file": "model.safetensors", "path": "model.pt"}


def aim(case, known):
    """Points a request at what exists, since a made-up one seldom gets past the first check."""
    known = known | {"name": "default" if "/tenants/" in case.path else CHECKPOINT}
    known |= {"path": known["file"]} if "/models/" in case.path else {}
    known |= {"job_id": known["failed_id"]} if case.path.endswith("/continue") else {}
    case.path_parameters = {name: known[name] for name in case.path_parameters or ()}
    case.query = {
        name: value for name, value in (case.query or {}).items() if name not in ("tenant", "cursor")
    }
    if case.path in ("/v1/jobs", "/v1/jobs/dry-run", "/v1/searches") and isinstance(case.body, dict):
        case.body = case.body | {"tenant": "default", "command": "train", "recipe": None, "code": None}
        case.body |= {"secrets": [], "start_from": None, "after": [], "inputs": {}}
        case.body |= {"search": SEARCH} if case.path == "/v1/searches" else {}
    if case.path == "/v1/models" and isinstance(case.body, dict):
        case.body = case.body | {"job": known["job_id"], "checkpoint": "latest"}
    if case.path.endswith("/webhooks") and isinstance(case.body, dict):
        case.body = case.body | {"url": NOWHERE}
    if case.path.endswith("/execs") and isinstance(case.body, dict):
        case.body = case.body | {"command": ["ls"], "worker": None}
    if "/secrets/" in case.path and isinstance(case.body, dict):
        case.body = case.body | {"value": f"secret{case.body.get('value')}"}


def test_no_request_gets_a_server_error_or_a_reply_off_the_schema(app, service, known, monkeypatch):
    import schemathesis
    from hypothesis.internal.conjecture import providers
    from schemathesis.checks import not_a_server_error
    from schemathesis.specs.openapi import checks as replies

    # Hypothesis would also draw the constants of whichever modules earlier tests have imported.
    monkeypatch.setattr(providers, "_get_local_constants", providers.Constants)
    checks = [
        not_a_server_error,
        replies.status_code_conformance,
        replies.content_type_conformance,
        replies.response_schema_conformance,
    ]
    schemathesis.serializer.alias("application/gzip", "application/octet-stream")
    app.state.service, headers = service, {"Authorization": f"Bearer {service.admin_token}"}
    schema = schemathesis.openapi.from_asgi("/openapi.json", app, headers=headers)
    operations = [found.ok() for found in schema.get_all_operations()]
    allowed, forbidden = schemathesis.GenerationMode.POSITIVE, schemathesis.GenerationMode.NEGATIVE
    succeeded = set()

    def fuzz(operation, mode, astray, examples):
        @seed(7)
        @settings(
            max_examples=examples,
            phases=[Phase.generate],
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        )
        @given(operation.as_strategy(mode))
        def send(case):
            if not astray:
                aim(case, known)
            if case.call_and_validate(headers=headers, checks=checks).status_code < 300:
                succeeded.add(operation.label)

        send()

    # A command needs a worker, which a pause takes away.
    operations.sort(key=lambda one: not one.path.endswith("/execs"))
    # What ends a thing goes last, so that the others find it alive.
    for operation in sorted(
        operations, key=lambda one: (one.method == "delete" or one.path.endswith("cancel"), -len(one.path))
    ):
        fuzz(operation, allowed, False, EXAMPLES)
        fuzz(operation, allowed, True, EXAMPLES // 2)
        with suppress(Unsatisfiable):  # Some routes forbid nothing.
            fuzz(operation, forbidden, False, EXAMPLES // 2)
        settle(service)  # Nothing that was accepted may trip the reconciler.
    need_a_provider = {one.label for one in operations if "/logins" in one.path or one.path.endswith("/link")}
    assert {operation.label for operation in operations} - succeeded <= {"POST /v1/uploads", *need_a_provider}
