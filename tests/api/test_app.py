"""What holds for every route: tokens, problem documents, limits, and the OpenAPI document."""

import json
import re
from dataclasses import replace
from pathlib import Path

from shoal.service.jobs import jobs
from tests.support.cluster import settle

PROBES = {"/healthz", "/readyz"}
LOGINS = {"/v1/logins", "/v1/logins/poll"}


def detail(reply, status):
    assert (reply.status_code, reply.headers["content-type"]) == (status, "application/problem+json")
    problem = reply.json()
    assert problem.keys() == {"type", "title", "status", "detail"}
    assert problem["status"] == status
    return problem["detail"]


def operations(api):
    paths = api.get("/openapi.json").json()["paths"]
    return [(method.upper(), path, found) for path in paths for method, found in paths[path].items()]


def test_only_the_probes_and_logins_answer_without_a_valid_token(api):
    for method, path, operation in operations(api):
        assert ("security" in operation) == (path not in PROBES | LOGINS)
        for authorization in ("", "Bearer wrong"):
            reply = api.request(method, path, headers={"Authorization": authorization}, content=b"{")
            if path in PROBES:
                assert reply.status_code == 200
            elif path not in LOGINS:
                assert "token" in detail(reply, 401)
                assert reply.headers["www-authenticate"] == "Bearer"


def test_readiness_says_what_is_wrong(api, service):
    service.runtime.reachable = False
    settle(service)
    assert "cluster does not answer" in detail(api.get("/readyz"), 503)
    assert api.get("/healthz").status_code == 200


def test_readiness_warns_of_nodes_of_another_release_and_fails_when_no_other_is_left(api, service):
    nodes = service.runtime.nodes
    assert api.get("/readyz").json() == {"status": "ready"}
    nodes["node-0"] = replace(nodes["node-0"], protocol=1)
    settle(service)
    assert api.get("/readyz").json()["warning"].startswith("Node node-0 runs an earlier release")
    nodes["node-1"] = replace(nodes["node-1"], protocol=1)
    settle(service)
    assert "No job can use 2 of 2 nodes" in detail(api.get("/readyz"), 503)


def test_every_error_is_a_problem_document(api, monkeypatch):
    assert "no such route" in detail(api.get("/docs"), 404)
    assert "no job 'nope'" in detail(api.get("/v1/jobs/nope"), 404)
    assert detail(api.put("/v1/jobs/nope"), 405) == "this route takes DELETE, GET, PATCH"
    assert "text/xml" in detail(api.post("/v1/jobs", headers={"Content-Type": "text/xml"}), 415)
    assert "--data-binary" in detail(api.post("/v1/uploads", files={"file": b"x"}), 415)
    assert detail(api.get("/v1/jobs?limit=0"), 422).startswith("limit: ")
    assert "'running'" in detail(api.get("/v1/jobs?state=runing"), 422)
    assert "cursor" in detail(api.get("/v1/jobs?cursor=x"), 422)
    assert "NUL" in detail(api.get("/v1/jobs/a%00b"), 422)
    assert "NUL" in detail(api.get("/v1/jobs?name=%00"), 422)

    monkeypatch.setattr(jobs, "get", lambda *_: {}["private"])
    assert "private" not in detail(api.get("/v1/jobs/any"), 500)


def test_a_body_past_its_limit_is_refused_whether_or_not_it_says_its_length(api, monkeypatch):
    assert "256 kB" in detail(api.post("/v1/jobs", content=b" " * 256_001), 413)
    monkeypatch.setattr("shoal.upload.archive.MAX_BYTES", 1000)
    assert "1 kB" in detail(api.post("/v1/uploads", content=iter([b"x" * 600] * 2)), 413)
    assert "1 kB" in detail(api.post("/v1/uploads", headers={"Content-Length": "1001"}), 413)


def test_the_openapi_document_defines_all_that_it_refers_to(api):
    document = api.get("/openapi.json").json()
    names = set(re.findall(r'"#/components/schemas/([^"]+)"', json.dumps(document)))
    assert {"Job", "JobSpec", "Problem"} <= names <= document["components"]["schemas"].keys()
    for _, _, operation in operations(api):
        assert operation["responses"].keys() - {"200", "201", "204"} == {"4XX", "5XX"}


def test_the_manual_lists_exactly_the_routes(api):
    manual = (Path(__file__).parents[2] / "docs/reference/rest.md").read_text()
    listed = set(re.findall(r"^\| `([A-Z]+) (\S+)` \|", manual, re.MULTILINE))
    assert listed | {("GET", "/openapi.json")} == {(method, path) for method, path, _ in operations(api)}
