"""The control plane through `shoal serve` and REST, on nodes that are plain processes."""

import socket
import time
from contextlib import ExitStack
from unittest import mock
from urllib.parse import urlsplit

import pytest

from shoal.client import Client
from shoal.errors import Invalid
from shoal.service.app import Service
from shoal.service.settings import Settings
from shoal.spec import JobSpec
from shoal.wire import NewTenant
from tests.support.journey import Counting, ServeProcess
from tests.support.process_cluster import ProcessCluster
from tests.support.process_runtime import ProcessRuntime
from tests.support.processes import is_gone, wait_until
from tests.support.served import served

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

CUT_OFF_S = 90


def workers(most=1):
    return {"min": 1, "max": most, "per_block": 1}


@pytest.fixture(scope="module")
def outage(tmp_path_factory):
    """A job of a second server, which is cut off from it while the other tests run."""
    folder = tmp_path_factory.mktemp("outage")
    runtime = ProcessRuntime(nodes=1, slots=1)
    with Service(Settings(home=folder), runtime) as service, served(service) as url, ExitStack() as cut:
        service.start()
        run = Counting(Client(url, service.admin_token), folder)
        before = run.trains()
        cut.enter_context(mock.patch("shoal.service.reconciler.polling.poll", side_effect=TimeoutError))
        cut.enter_context(mock.patch.object(runtime, "reachable", False))
        run.before, run.cut_off_at, run.reconnect = before, time.time(), cut.close
        yield run


@pytest.fixture(scope="module")
def server(outage, tmp_path_factory):
    with ProcessCluster(nodes=3, slots=1) as cluster:
        server = ServeProcess(tmp_path_factory.mktemp("home"), cluster)
        try:
            server.start()
            yield server
        finally:
            server.kill()


@pytest.fixture
def client(server):
    yield server.client
    for job in server.client.jobs():
        server.client.cancel(job.id)


def test_a_submit_whose_reply_is_lost_makes_one_job_and_an_impossible_one_makes_none(server, client):
    spec = JobSpec(name="retried", command="true", workers=workers())
    body = spec.model_dump_json().encode()
    head = "Authorization: Bearer token\r\nIdempotency-Key: once\r\nContent-Type: application/json\r\n"
    request = f"POST /v1/jobs HTTP/1.1\r\nHost: 127.0.0.1\r\n{head}Content-Length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port)) as connection:
        connection.sendall(request.encode() + body)
        assert connection.recv(12, socket.MSG_WAITALL) == b"HTTP/1.1 201"
    job = client.submit(spec, idempotency_key="once")
    with pytest.raises(Invalid, match=r"needs 2 CPUs.*has 1 CPU"):
        client.submit(JobSpec(name="retried", command="true", workers={"cpus": 2}))
    assert [one.id for one in client.jobs() if one.name == "retried"] == [job.id]
    assert client.wait(job.id).state == "succeeded"


def test_a_server_killed_at_each_change_of_state_adopts_the_job_and_loses_no_record(server, client, tmp_path):
    def kill_and_restart():
        server.kill()
        server.start()

    run = Counting(client, tmp_path, workers=workers())
    kill_and_restart()
    before = run.trains()
    kill_and_restart()
    assert run.trains().workers == before.workers
    client.pause(run.id)
    kill_and_restart()
    run.reaches("paused")
    client.resume(run.id)
    run.until(lambda job: job.state in ("starting", "running"))
    kill_and_restart()
    (worker,) = run.trains().workers

    server.kill()
    run.wind_up()
    wait_until(lambda: is_gone(worker.pid))
    server.start()
    assert run.finish().attempts == 2
    run.assert_printed_each_epoch_once()


def test_a_borrower_gives_back_a_guarantee_without_restarting_and_then_grows_again(client, tmp_path):
    borrower = Counting(client, tmp_path, workers=workers(3))
    before = borrower.trains(3).workers
    client.create_tenant(NewTenant(name="owner", guarantee={"cpus": 1}))
    owner = Counting(client, tmp_path, tenant="owner", workers=workers())
    owner.trains()
    remaining = borrower.trains(2).workers
    assert all(worker in before for worker in remaining)
    assert any("3 → 2" in event.message for event in borrower.events("scheduled"))

    owner.finish()
    grown = borrower.trains(3).workers
    assert all(worker in grown for worker in remaining)
    assert borrower.finish().attempts == 1
    assert borrower.events("restored") == []


def test_a_job_trains_on_once_while_its_server_is_cut_off(outage):
    run = outage
    wait_until(lambda: time.time() - run.cut_off_at > CUT_OFF_S)
    assert run.now().state != "running", "the server cannot know that it runs"
    until = time.time()
    run.reconnect()
    assert run.trains().workers == run.before.workers
    assert run.finish().attempts == 1
    run.assert_printed_each_epoch_once()
    assert any(until - 30 < point.at.timestamp() < until for point in run.client.metrics(run.id, "count"))
