"""The limits that an admin can change. Those on bodies are in test_app.py."""

import re
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

from shoal.api.app import create_app
from shoal.api.rest.throttle import Throttle
from shoal.client import Client
from shoal.errors import TooMany
from shoal.service.history import history
from shoal.service.jobs import jobs
from shoal.service.limits import Limits
from shoal.spec import JobSpec
from tests.support.cluster import ADMIN, events, settle, submit
from tests.support.people import add_tenants, add_user, bearer, issue
from tests.support.searches import SEARCH
from tests.support.served import served, start_job

on_sqlite = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


class Clock:
    now = 0.0

    def __call__(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


def admitted(throttle, token_id, per_s):
    try:
        throttle.admit(token_id, per_s)
    except TooMany:
        return False
    return True


def test_a_token_gets_a_burst_and_then_its_rate_whatever_others_do():
    throttle = Throttle(clock := Clock())
    counts = []
    for pause_s in (0, 1, 0.5, 3600):
        clock.sleep(pause_s)
        counts.append([sum(admitted(throttle, token, 8) for _ in range(100)) for token in "ab"])
    assert counts == [[16, 16], [8, 8], [4, 4], [16, 16]]


def test_the_manual_has_each_limit_with_its_default():
    manual = (Path(__file__).parents[3] / "docs/reference/rest.md").read_text()
    for name, field in Limits.model_fields.items():
        assert re.search(rf"\| {field.default:,} .*`SHOAL_{name.upper()}`", manual), name


@pytest.mark.slow
@on_sqlite
def test_the_api_and_the_pages_share_a_tokens_rate(service):
    app, token, other = create_app(service), issue(service), issue(service)
    app.state.throttle, service.limits.max_requests_per_s = Throttle(Clock()), 1
    client = TestClient(app, headers={"Origin": "http://testserver", **bearer(token)})
    assert client.post("/ui/sign-in", data={"token": token.secret}).url.path == "/ui/jobs"
    for path in ("/v1/jobs", "/ui/jobs"):
        reply = client.get(path)
        assert (reply.status_code, reply.headers["retry-after"]) == (429, "1")
    assert (
        client.get("/v1/jobs", headers=bearer(other)).status_code == client.get("/healthz").status_code == 200
    )


@pytest.mark.slow
def test_a_full_queue_refuses_only_its_own_tenants_new_work(api, service):
    add_tenants(service, "vision")
    start_job(service)
    service.limits.max_queued_jobs = 2
    spec, key = {"command": "train"}, {"Idempotency-Key": "once"}
    first = api.post("/v1/jobs", json=spec, headers=key).json()["id"]
    jobs.pause(service, ADMIN, submit(service))

    reply = api.post("/v1/jobs", json=spec)
    assert (reply.status_code, reply.headers["retry-after"]) == (429, "10")
    assert "2 jobs that are queued or paused" in reply.json()["detail"]
    assert api.post("/v1/jobs", json=spec, headers=key).json()["id"] == first
    assert api.post("/v1/jobs", json=spec | {"tenant": "vision"}).status_code == 201
    jobs.cancel(service, ADMIN, first)
    assert api.post("/v1/jobs", json=spec).status_code == 201
    assert [api.post("/v1/searches", json=spec | {"search": SEARCH}).status_code for _ in range(3)] == [
        201,
        201,
        429,
    ]


@pytest.mark.slow
@on_sqlite
def test_the_client_waits_as_long_as_it_is_told_and_sends_the_whole_request_again(
    service, tmp_path, monkeypatch
):
    clock = Clock()
    clock.monotonic = clock
    monkeypatch.setattr("shoal.client.retries.time", clock)
    monkeypatch.setattr("shoal.api.app.Throttle", lambda: Throttle(clock))
    service.limits.max_requests_per_s = service.limits.max_queued_jobs = 1
    (tmp_path / "code").mkdir()
    (tmp_path / "code/train.py").write_text("pass")

    with served(service) as url:
        client = Client(url, add_user(service, "member", default="member").secret, patience_s=25)
        assert client.whoami() == client.whoami()
        assert client.submit(JobSpec(command="train"), tmp_path / "code").spec.code
        assert clock.now == 2
        with pytest.raises(TooMany, match="queued or paused"):
            client.submit(JobSpec(command="train"))
        assert clock.now == 2 + 1 + 10 + 10


@pytest.mark.slow
def test_a_job_past_its_volume_trains_on_and_says_so_once(service):
    service.limits.max_log_bytes, service.limits.max_metric_points = 3 * (50 + 4), 3
    job_id, coordinator = start_job(service)
    for number in range(6):
        coordinator.say(f"魚{number}")
        coordinator.report(number, loss=number)
        if number % 2:
            job = settle(service, job_id)

    assert [line.text for line in history.logs(service, ADMIN, job_id).items] == ["魚0", "魚1", "魚2"]
    assert [point.value for point in history.metrics(service, ADMIN, job_id).items] == [0, 1, 2]
    assert (job.state, job.metrics) == ("running", {"loss": 5})
    log_full, curves_end = (event.message for event in events(service, job_id, "limited"))
    assert "162 B" in log_full
    assert "3 points" in curves_end
