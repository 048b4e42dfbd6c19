"""A control plane that meets a cluster, nodes or coordinators of another release."""

import time
from dataclasses import replace
from unittest import mock

import pytest

from shoal.protocol.channel import Decoder
from shoal.protocol.version import NOT_INSTALLED, PROTOCOL, describe_mismatch
from shoal.service import cluster
from shoal.service.coordinator.control import Status
from shoal.service.history import history
from shoal.service.reconciler import polling
from tests.support.cluster import ADMIN, events, scale, scripted_service, settle, skip_ahead, submit
from tests.support.served import start_job, store_checkpoint

DAY_S = 86400


@pytest.fixture
def service(tmp_path):
    with scripted_service(tmp_path) as service:
        yield service


def install(service, protocol, *nodes):
    for node in nodes:
        service.runtime.nodes[node] = replace(service.runtime.nodes[node], protocol=protocol)


def let_a_day_pass(service, monkeypatch):
    settle(service)
    skip_ahead(service, DAY_S)
    monkeypatch.setattr(polling, "time", mock.Mock(monotonic=lambda: time.monotonic() + DAY_S))
    settle(service)


def test_jobs_wait_out_a_cluster_of_another_release_and_go_on_from_their_checkpoints(service, monkeypatch):
    fake = service.runtime
    running, old = start_job(service, retries=0)
    store_checkpoint(service, running, "00001-000001", b"weights")
    fake.incompatible, old.answers = "The head runs an earlier release. Upgrade it.", False
    waiting = submit(service)
    let_a_day_pass(service, monkeypatch)
    assert service.not_ready() == fake.incompatible
    for job, state in ((running, "starting"), (waiting, "queued")):
        assert (settle(service, job).state, settle(service, job).reason) == (state, fake.incompatible)
    assert (len(fake.started), len(fake.blocks), list(fake.coordinators.values())) == (1, 1, [old])

    fake.incompatible, fake.blocks, fake.coordinators = None, {}, {}
    assert [settle(service, job).state for job in (running, waiting)] == ["running", "running"]
    assert fake.coordinator(running).settings.newest_checkpoint == "00001-000001"
    assert (service.not_ready(), service.warning(), events(service, running, "retry")) == (None, None, [])


def test_nothing_is_placed_on_nodes_of_another_release_and_jobs_that_lack_workers_say_so(service):
    install(service, 1, "node-1")
    settle(service)
    sentence = describe_mismatch("Node node-1", 1)
    small, elastic = submit(service), submit(service, workers={"max": 3, "per_block": 1})
    assert (len(settle(service, elastic).workers), sentence in settle(service, elastic).reason) == (1, True)
    assert sentence not in settle(service, small).reason
    large = settle(service, submit(service, workers={"min": 4}))
    assert (large.state, large.reason.count(sentence)) == ("queued", 1)
    assert {node for order in service.runtime.started for node in order.nodes} == {"node-0"}
    assert (service.not_ready(), service.warning().startswith(sentence)) == (None, True)
    assert [node.closed for node in cluster.view(service, ADMIN).nodes] == [None, describe_mismatch("It", 1)]

    install(service, PROTOCOL, "node-1")
    assert (len(settle(service, elastic).workers), service.warning()) == (3, None)
    assert sentence not in settle(service, large.id).reason


def test_blocks_that_were_placed_before_their_nodes_release_was_known_cost_the_job_nothing(service):
    service.runtime.slow = True
    job = settle(service, submit(service, retries=0, workers={"min": 4, "per_block": 1})).id
    install(service, NOT_INSTALLED, "node-0", "node-1")
    waiting = settle(service, job)
    assert (waiting.state, service.runtime.blocks, events(service, job, "backoff")) == ("queued", {}, [])
    assert "Node node-1 has no Shoal installed." in service.not_ready()
    assert service.not_ready() in waiting.reason

    service.runtime.slow = False
    install(service, PROTOCOL, "node-0", "node-1")
    assert (settle(service, job).state, service.not_ready()) == ("running", None)


@pytest.mark.parametrize(
    ("line", "reason"),
    [(b"Status {}", "runs an earlier release"), (b"%d Status {}" % PROTOCOL, "cannot be decoded")],
)
def test_a_coordinator_that_cannot_be_understood_is_not_taken_for_silent(service, monkeypatch, line, reason):
    job, coordinator = start_job(service, workers={"per_block": 1})
    coordinator.say("kept")
    with mock.patch.object(coordinator, "poll", side_effect=lambda _: Decoder(Status)(line)):
        scale(service, job, max=2)
        let_a_day_pass(service, monkeypatch)
        unheard = settle(service, job)
        assert (unheard.state, unheard.attempts, len(service.runtime.started)) == ("starting", 1, 1)
        assert unheard.reason.startswith("Its coordinator cannot be understood.")
        assert reason in unheard.reason
        assert settle(service, submit(service)).state == "running"

    heard = settle(service, job)
    assert (heard.state, heard.attempts, len(heard.workers)) == ("running", 1, 2)
    assert [line.text for line in history.logs(service, ADMIN, job).items] == ["kept"]
