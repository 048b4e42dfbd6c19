"""The control plane on a real Ray cluster, through `shoal serve` and REST.

Blocks are slow to start, so the tests share a cluster and a server, and their jobs take over each other's
blocks. Each leaves the cluster at least three slots, except the last, which replaces it.
"""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from unittest import mock
from urllib.parse import urlsplit

import psutil
import pytest

from shoal.api.server import running
from shoal.client import Client
from shoal.errors import Invalid
from shoal.service.runtime.interface import ClusterUnreachable
from shoal.service.settings import Settings
from shoal.spec import JobSpec
from shoal.wire import ClusterPatch, NewTenant
from tests.support.journey import PATIENCE_S, Counting, Run, ServeProcess
from tests.support.processes import is_gone, wait_until
from tests.support.ray_cluster import RayCluster

pytestmark = [pytest.mark.ray, pytest.mark.timeout(1200)]

CUT_OFF_S = 90
SHARED = {"use": "shared"}
APART = {"use": "apart"}


# Ray's own account, from a driver that has nothing to do with the service.
COUNT_GROUPS = """
import ray, sys
ray.init(sys.argv[1], log_to_driver=False, logging_level="ERROR")
print(sum(group["state"] != "REMOVED" for group in ray.util.placement_group_table().values()))
"""


def placement_groups(cluster):
    program = [sys.executable, "-c", COUNT_GROUPS, cluster.address]
    return int(subprocess.check_output(program, env=os.environ | cluster.env).split()[-1])


def actors(*kinds):
    """The processes of the cluster's actors of these classes."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if process.name().startswith(tuple(f"ray::{kind}" for kind in kinds)) and not is_gone(
                process.pid
            ):
                found.append(process)
    return found


def workers(most=1):
    return {"min": 1, "max": most, "per_block": 1, "node_labels": SHARED}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with RayCluster(tmp_path_factory.mktemp("ray") / "ray.log", nodes=0) as cluster:
        for labels in (APART, SHARED, SHARED, SHARED):
            cluster.add_nodes(1, slots=1, labels=labels)
        yield cluster


@pytest.fixture(scope="module")
def outage(cluster, tmp_path_factory):
    """A job of a second server, which is cut off from it while the other tests run."""
    folder = tmp_path_factory.mktemp("outage")
    with (
        mock.patch.dict(os.environ, cluster.env),
        running(Settings(home=folder, ray=cluster.address, idle_block_s=0), "127.0.0.1", 0) as server,
        ExitStack() as cut,
    ):
        client = Client(server.url, server.service.admin_token)
        wait_until(lambda: len(client.cluster().nodes) == 4, PATIENCE_S)
        run = Counting(client, folder, workers={"node_labels": APART})
        before = run.trains()
        cut.enter_context(mock.patch("shoal.service.reconciler.polling.poll", side_effect=TimeoutError))
        cut.enter_context(mock.patch.object(server.service.runtime, "_call", side_effect=ClusterUnreachable))
        run.before, run.cut_off_at, run.reconnect = before, time.time(), cut.close
        yield run


@pytest.fixture(scope="module")
def server(cluster, outage, tmp_path_factory):
    server = ServeProcess(tmp_path_factory.mktemp("home"), cluster)
    try:
        server.start()
        yield server
    finally:
        server.kill()


@pytest.fixture
def client(server):
    server.client.update_cluster(ClusterPatch(policy="shoal"))
    yield server.client
    for job in server.client.jobs():
        server.client.cancel(job.id)


def test_a_jobs_curve_changes_its_estimate_and_its_size(client, tmp_path):
    def spare_goes_to(winner, loser, policy):
        """Returns the seconds that `long` is then expected to take, times its workers."""
        client.update_cluster(ClusterPatch(policy=policy))
        winner.trains(2)
        loser.until(lambda job: len(job.workers) == 1 and job.samples_per_s)
        job = long.until(lambda job: job.workers and job.estimated_finish_at)
        return (job.estimated_finish_at.timestamp() - time.time()) * len(job.workers)

    def measure_speeds(holder):
        """Keeps both sizes for five measurements. A stall in a job's only one would decide the rest."""
        start = holder.trains(2).samples
        holder.until(lambda job: job.samples > start + 1000)

    def last_decision(run):
        return run.events("scheduled")[-1].message

    cue = tmp_path / "cue"
    client.update_cluster(ClusterPatch(policy="fifo"))
    # The plateau cuts `long` to a tenth. `short` lies well between the two, as measured speeds are noisy.
    short = Run(client, "curves.py", params={"epochs": 18_000, "fall": 0.01}, workers=workers(2))
    params = {"epochs": 50_000, "fall": 1000, "cue": str(cue)}
    plateau = {"metric": "error", "patience": 4000, "min_delta": 0.01}
    long = Run(client, "curves.py", params=params, stop=plateau, workers=workers(2))
    long.trains(1)
    measure_speeds(short)

    # Optimus gives the spare worker to the job with the most work left, and Shoal to the one with the least.
    optimus_before = spare_goes_to(long, short, "optimus")
    measure_speeds(long)
    long.scale(max=1)
    spare_goes_to(short, long, "shoal")
    long.scale(max=2)
    long.until(lambda job: "of up to 2" in job.reason and "declared budget" in job.reason)
    shoal_before = spare_goes_to(short, long, "shoal")
    cue.touch()
    assert spare_goes_to(long, short, "shoal") < shoal_before / 3
    assert "plateau" in last_decision(long)

    spare_goes_to(short, long, "slaq")
    assert "has flattened" in last_decision(long)
    assert "still falls" in last_decision(short)

    spare_goes_to(long, short, "shoal")
    assert spare_goes_to(short, long, "optimus") < optimus_before / 3
    assert "plateau" in last_decision(long)

    # A pause, unlike a cancel, leaves the blocks to the next test.
    for run in (long, short):
        client.pause(run.id)
        run.reaches("paused")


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


def test_a_cancel_leaves_no_process_and_no_placement_group(cluster, client, outage, tmp_path):
    outage.client.cancel(outage.id)  # In case its own test has not run.
    outage.reconnect()

    # This one is cancelled while it both recovers from a loss and shrinks.
    run = Counting(client, tmp_path, workers=workers(3))
    training = run.trains(3).workers
    os.kill(training[0].pid, signal.SIGKILL)
    run.until(lambda job: len(job.workers) == 2 and job.allocated == 3 and run.events("lost"))
    run.scale(max=2)
    queued = Run(client, command="sleep 600", priority=-1, workers=workers() | {"min": 3, "max": 3})
    for job in (queued.cancel(), run.cancel()):
        assert (job.allocated, job.workers) == (0, [])

    starting = Run(client, command="sleep 600", workers=workers() | {"min": 3, "max": 3})
    starting.until(lambda job: job.allocated == 3 and len(actors("TrainCon")) == 3)
    starting.cancel()
    wait_until(lambda: not any(node.blocks for node in client.cluster().nodes))
    wait_until(lambda: not actors("Block", "Coord", "TrainCon", "RayTrain"))
    assert all(is_gone(worker.pid) for worker in training)
    wait_until(lambda: placement_groups(cluster) == 0)


def test_a_job_finishes_through_a_drain_and_the_loss_of_each_node_its_coordinator_and_the_head(
    cluster, client, tmp_path
):
    run = Counting(client, tmp_path, workers=workers(), checkpoints={"every_s": 3600})
    drained = run.trains()
    drained = run.until(lambda job: job.samples > drained.samples + 100)
    cluster.drain_node(drained.workers[0].node)
    noticed = run.now().samples
    (worker,) = run.trains(without=drained.workers).workers
    assert worker.node != drained.workers[0].node
    (restored,) = run.events("restored")
    assert restored.samples >= noticed
    assert restored.cost_samples == 0

    cluster.add_nodes(1, slots=1, labels=SHARED)
    run.scale(max=2)
    (second,) = [other for other in run.trains(2).workers if other != worker]
    cluster.kill_node(worker.node)
    assert run.trains(without=[worker]).workers == [second]

    def stops_and_resumes(workers, then=lambda: None):
        run.until(lambda job: not job.workers and job.state != "running")
        then()
        return run.trains(without=workers).workers

    def replace_the_cluster():
        cluster.restart(nodes=0)
        cluster.add_nodes(1, slots=1, labels=SHARED)

    cluster.kill_node(second.node)
    last = stops_and_resumes([second])
    for coordinator in actors("Coord"):
        coordinator.kill()
    last = stops_and_resumes(last)
    cluster.kill_head()
    stops_and_resumes(last, then=replace_the_cluster)
    assert (run.finish().attempts, run.events("retry")) == (3, [])
