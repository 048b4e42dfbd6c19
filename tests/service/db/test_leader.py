"""Replicas on one database and one scripted cluster."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from sqlalchemy import event, select, text, update

from shoal.errors import Unavailable
from shoal.service.app import Service
from shoal.service.artifacts import retention
from shoal.service.db import tables
from shoal.service.db.leader import LeaderLease, LeaseRow, NotLeader
from shoal.service.history import expiry
from shoal.service.jobs import jobs
from shoal.service.settings import Settings
from tests.support.cluster import ADMIN, FakeCluster, scripted_service, settle, submit
from tests.support.processes import wait_until
from tests.support.searches import start_search
from tests.support.served import start_job

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def long_term(monkeypatch):
    """A term ends when a test says so, and never because the machine was slow."""
    monkeypatch.setattr("shoal.service.db.leader.TERM_S", 3600)


@pytest.fixture
def replica(postgres_server, tmp_path):
    url, cluster = postgres_server.new_database(), FakeCluster()
    return lambda name: scripted_service(tmp_path / name, cluster, database=url, admin_token="token")


@pytest.fixture
def pair(replica):
    with replica("first") as leader, replica("second") as follower:
        yield leader, follower


def end_term(service, in_s=0):
    with service.database.write() as session:
        session.execute(update(LeaseRow).values(expires_at=time.time() + in_s))


def take_over(service):
    end_term(service, -1)
    assert service.lease.take()


def leads(service):
    return service.lease.epoch is not None


def test_replicas_that_start_together_make_one_installation_with_one_leader(postgres_server, tmp_path):
    url = postgres_server.new_database()

    def start(number):
        return Service(
            Settings(home=tmp_path / str(number), database=url, admin_token="token"), FakeCluster()
        )

    with ThreadPoolExecutor(4) as threads:
        services = list(threads.map(start, range(4)))
    with services[0], services[1], services[2], services[3], services[0].database.read() as session:
        assert sum(map(leads, services)) == 1
        assert len(session.scalars(select(tables.Cluster)).all()) == 1


def test_a_replica_waits_for_one_that_is_taking_the_lease_and_does_not_evict_it(pair, monkeypatch):
    first, second = pair
    monkeypatch.setattr("shoal.service.db.leader._EVICT_AFTER_S", 3600)
    end_term(first, -1)
    claimed, may_commit = threading.Event(), threading.Event()

    @event.listens_for(first.database.engine, "commit", once=True)
    def hold_back(_):
        claimed.set()
        may_commit.wait(60)

    def somebody_waits():
        with second.database.read() as session:
            return session.scalar(text("SELECT count(*) FROM pg_locks WHERE NOT granted"))

    with ThreadPoolExecutor(2) as threads:
        earlier = threads.submit(first.lease.take)
        assert claimed.wait(60)
        later = threads.submit(second.lease.take)
        wait_until(lambda: later.done() or somebody_waits())
        may_commit.set()
        assert (earlier.result(), later.result()) == (True, False)


def test_a_renewed_lease_is_not_taken_whatever_a_replicas_own_clock_says(pair):
    leader, follower = pair
    end_term(leader, -1)
    leader.lease.renew()
    with mock.patch("time.time", return_value=2**40):
        assert not follower.lease.take()


def test_a_follower_is_ready_and_takes_jobs_although_the_cluster_does_not_answer(pair):
    leader, follower = pair
    leader.runtime.reachable = False
    for service in pair:
        service.start()
    job = submit(follower)
    assert "cluster does not answer" in leader.not_ready()
    assert follower.not_ready() is None
    leader.runtime.reachable = True
    wait_until(lambda: jobs.get(follower, ADMIN, job).state == "running")


def test_a_clean_stop_hands_over_without_waiting_for_the_term(pair):
    leader, follower = pair
    job, _ = start_job(leader)
    before = jobs.get(leader, ADMIN, job).workers
    assert before
    leader.stop()
    follower.start()
    assert leads(follower)
    assert jobs.get(leader, ADMIN, job).workers == before


def test_a_leader_whose_turn_hangs_stops_renewing(pair, monkeypatch):
    leader, follower = pair
    monkeypatch.setattr("shoal.service.app._STUCK_S", 0)
    end_term(leader, -1)
    leader._renewing.run_once()
    assert follower.lease.take()


def test_a_service_that_was_killed_does_not_wait_for_its_own_lease(tmp_path, database_url):
    with (
        mock.patch.object(LeaderLease, "release"),
        scripted_service(tmp_path, database=database_url) as killed,
    ):
        end_term(killed, 3600)
    with scripted_service(tmp_path, database=database_url) as service:
        assert settle(service, submit(service)).state == "running"


def test_a_former_leader_changes_nothing(pair):
    leader, follower = pair
    done, coordinator = start_job(leader)
    coordinator.finish()
    settle(leader)
    waiting, epoch = submit(follower), leader.lease.epoch
    take_over(follower)
    for work in (
        leader.reconciler.turn,
        lambda: retention.clean_up(leader),
        lambda: expiry.expire(leader, 0),
    ):
        leader.lease.epoch = epoch  # It has not heard yet.
        with pytest.raises(NotLeader):
            work()
    leader.lease.epoch = epoch
    leader.lease.release()
    assert not leader.lease.take()
    assert jobs.get(leader, ADMIN, waiting).state == "queued"
    with leader.database.read() as session:
        row = session.scalars(select(tables.Job).filter_by(id=done)).one()
    assert row.clean_up_at
    assert not row.history_expired


def test_a_leader_frozen_in_a_transaction_holds_up_no_successor_and_cannot_commit(pair):
    leader, follower = pair
    job = submit(leader)

    def freeze_and_wake():
        with leader.lease.write() as session:
            session.execute(update(tables.Job).values(name="stale"))
            take_over(follower)
            assert settle(follower, job).state == "running"

    with pytest.raises(Unavailable, match="administrator command"):
        freeze_and_wake()
    assert jobs.get(leader, ADMIN, job).name == job


def test_a_leader_frozen_between_deciding_and_acting_does_not_act(pair, monkeypatch):
    leader, follower = pair
    submit(leader)

    def freeze(_):
        take_over(follower)
        later = time.monotonic() + 7200
        monkeypatch.setattr("shoal.service.db.leader.time", mock.Mock(monotonic=lambda: later))
        return []

    monkeypatch.setattr("shoal.service.reconciler.autoscaling.demand", freeze)
    with pytest.raises(NotLeader):
        leader.reconciler.turn()
    assert (leader.runtime.blocks, leader.runtime.coordinators) == ({}, {})


def test_a_searchs_driver_moves_with_the_lease_and_back(pair):
    leader, follower = pair
    search = start_search(leader)
    drivers = leader.runtime.drivers
    first = drivers[search]
    take_over(follower)
    end_term(follower, 3600)
    settle(follower)
    second = drivers[search]
    assert (second is not first, second.trials) == (True, first.trials)

    leader.start()
    wait_until(lambda: first.dead)
    assert (leader.not_ready(), second.dead) == (None, False)
    follower.stop()
    wait_until(lambda: drivers[search] is not second)
    assert second.dead
