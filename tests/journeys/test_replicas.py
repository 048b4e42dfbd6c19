"""Two `shoal serve` on one PostgreSQL and one cluster. One job trains through all that befalls them."""

import itertools
import os
import shutil
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest import mock

import httpx
import psycopg
import pytest

from shoal.client import Client
from shoal.errors import NotFound, Unavailable
from tests.support import postgres
from tests.support.journey import PATIENCE_S, Counting, Run, ServeProcess
from tests.support.process_cluster import ProcessCluster
from tests.support.processes import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

OUTAGE_S = 60
WAITS = {"command": "true", "priority": -1, "workers": {"min": 2}}
"""A job that is accepted, but has no room beside the one that trains."""


class Replica(ServeProcess):
    def __init__(self, home, cluster, database, storage):
        settings = {"SHOAL_DATABASE": database, "SHOAL_STORAGE": str(storage), "SHOAL_METRICS_TOKEN": "m"}
        with mock.patch.dict(os.environ, settings):
            super().__init__(home, cluster)

    def get(self, path):
        return httpx.get(self.url + path, headers={"Authorization": "Bearer m"}, trust_env=False, timeout=60)

    def leads(self):
        return "shoal_leader 1.0" in self.get("/metrics").text

    def signal(self, number):
        self._process.send_signal(number)

    def terminate(self):
        self.signal(signal.SIGTERM)
        return self._process.wait(PATIENCE_S)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("replicas")


@pytest.fixture(scope="module")
def database():
    with postgres.running() as server:
        server.execute("CREATE DATABASE shoal")
        yield server


@pytest.fixture(scope="module")
def cluster():
    with ProcessCluster(nodes=1, slots=2) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def replicas(folder, database, cluster):
    both = [Replica(folder / name, cluster, database.url("shoal"), folder / "storage") for name in "ab"]
    try:
        with ThreadPoolExecutor() as threads:
            list(threads.map(Replica.start, both))
        yield both
    finally:
        for replica in both:
            replica.kill()


@pytest.fixture(scope="module")
def run(replicas, folder):
    run = Counting(replicas[0].client, folder, checkpoints={"every_s": 3600})
    run.workers = run.trains().workers
    return run


@pytest.fixture
def roles(replicas, run):
    """The leader and the follower. The job is watched through the follower."""
    wait_until(lambda: sum(replica.leads() for replica in replicas) == 1)
    follower, leader = sorted(replicas, key=Replica.leads)
    run.client = follower.client
    return leader, follower


def scheduled_at(client):
    """When the scheduler came to a job that is submitted now."""
    probe = Run(client, **WAITS)
    (first, *_) = wait_until(lambda: probe.events("scheduled"), PATIENCE_S)
    probe.cancel()
    return first.at.timestamp()


def assert_trained_through(run, began, ended):
    """The same process trained in each third of that time, and every epoch is on record once."""
    job = run.trains()
    assert (job.workers, job.attempts) == (run.workers, 1)
    assert [event.kind for event in run.events() if event.kind in ("running", "lost", "retired")] == [
        "running"
    ]
    wait_until(lambda: list(run.client.metrics(run.id, "count"))[-1].at.timestamp() > ended)
    points = list(run.client.metrics(run.id, "count"))
    assert [point.value for point in points] == list(range(len(points)))
    times = [point.at.timestamp() for point in points]
    assert {int(3 * (at - began) / (ended - began)) for at in times if began < at < ended} == {0, 1, 2}
    gaps = [later - at for at, later in itertools.pairwise(times) if later > began and at < ended]
    print(f"In {ended - began:.1f} s without scheduling, the longest epoch took {max(gaps):.2f} s.")


def test_killing_the_leader_loses_no_accepted_job_and_pauses_no_running_one(roles, run):
    leader, follower = roles
    accepted, under_way = [], threading.Event()

    def submit_until_it_dies():
        hasty = Client(leader.url, "token", patience_s=0)
        with suppress(Unavailable):
            while True:
                accepted.append(Run(hasty, **WAITS).id)
                if len(accepted) == 20:
                    under_way.set()

    submitting = threading.Thread(target=submit_until_it_dies, daemon=True)
    submitting.start()
    assert under_way.wait(PATIENCE_S)
    leader.kill()
    killed_at = time.time()
    back_at = scheduled_at(follower.client)
    submitting.join()

    queued = [job.id for job in follower.client.jobs() if job.state == "queued"]
    assert set(accepted) <= set(queued)
    for job in queued:
        follower.client.cancel(job)
    assert_trained_through(run, killed_at, back_at)
    late = Run(follower.client, command="true")
    leader.start()
    late.reaches("succeeded")
    assert (leader.leads(), follower.leads()) == (False, True)


def test_a_frozen_leader_is_replaced_and_wakes_as_a_follower(roles, run):
    leader, follower = roles
    leader.signal(signal.SIGSTOP)
    frozen_at = time.time()
    try:
        back_at = scheduled_at(follower.client)
    finally:
        leader.signal(signal.SIGCONT)
    wait_until(lambda: not leader.leads() and leader.get("/readyz").is_success)
    scheduled_at(leader.client)
    assert_trained_through(run, frozen_at, back_at)


def test_a_leader_that_is_asked_to_stop_has_given_up_the_lease_when_it_exits(roles, database, run):
    leader, follower = roles
    with psycopg.connect(database.url("shoal"), autocommit=True) as connection:
        (epoch,) = connection.execute("SELECT epoch FROM lease").fetchone()
        stopped_at = time.time()
        assert leader.terminate() == 0
        assert not connection.execute(
            "SELECT FROM lease WHERE epoch = %s AND expires_at > 0", [epoch]
        ).fetchall()
    print(f"Scheduling was back {scheduled_at(follower.client) - stopped_at:.1f} s after SIGTERM.")
    leader.start()
    assert run.trains().workers == run.workers


def test_the_database_away_for_a_minute_costs_no_training_and_no_metric(replicas, database, run):
    database.crash()
    crashed_at = time.time()
    try:
        for replica in replicas:
            wait_until(lambda replica=replica: replica.get("/readyz").status_code == 503)
            assert "shoal_database_up 0.0" in replica.get("/metrics").text
            with pytest.raises(Unavailable, match="database"):
                replica.client.job(run.id)
        wait_until(lambda: time.time() - crashed_at > OUTAGE_S)
    finally:
        database.start()
    wait_until(lambda: all(replica.get("/readyz").is_success for replica in replicas))
    assert_trained_through(run, crashed_at, scheduled_at(run.client))


def test_a_backup_restores_after_the_database_the_storage_and_the_cluster_are_lost(
    replicas, database, cluster, run, folder
):
    run.client.pause(run.id)
    saved = run.reaches("paused")
    run.client.resume(run.id)
    run.trains()
    dump = folder / "shoal.dump"
    subprocess.run([postgres.program("pg_dump"), "-Fc", "-f", dump, database.url("shoal")], check=True)
    shutil.copytree(folder / "storage", folder / "backup")
    too_late = Run(run.client, **WAITS)

    for replica in replicas:
        replica.kill()
    cluster.runtime.shut_down()
    database.execute("DROP DATABASE shoal WITH (FORCE)")
    shutil.rmtree(folder / "storage")

    database.execute("CREATE DATABASE shoal")
    restore = [postgres.program("pg_restore"), "--no-owner", "--single-transaction"]
    subprocess.run([*restore, "-d", database.url("shoal"), dump], check=True)
    shutil.copytree(folder / "backup", folder / "storage")
    replicas[0].start()
    run.client = too_late.client = replicas[0].client
    run.until(lambda job: job.attempts == 3 and len(run.events("restored")) == 2)
    run.trains()
    run.finish()
    assert [event.samples for event in run.events("restored")] == [saved.samples] * 2
    with pytest.raises(NotFound):
        too_late.now()
