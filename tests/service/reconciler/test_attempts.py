"""A job's life on a scripted cluster."""

from unittest import mock

import pytest

from shoal.service import cluster
from shoal.service.jobs import jobs
from shoal.service.reconciler import attempts, observing, polling
from shoal.service.runtime.interface import BlockOrder, WorkerShape
from tests.support.cluster import (
    ADMIN,
    FakeCluster,
    scale,
    scripted_service,
    settle,
    skip_ahead,
    states,
    submit,
)

TWO_BLOCKS = {"min": 1, "max": 2, "per_block": 1}
TRACEBACK = (
    'Traceback (most recent call last):\n  File "train.py"\nValueError: bad\n\nBlock b1: worker 0 exited'
)


def test_a_stream_of_unknown_length_has_samples_but_no_total(service):
    job = submit(service, stop={"metric": "loss", "mode": "min", "patience": 2})
    settle(service, job)
    service.runtime.coordinator(job).progress(200, total_samples=0, dataset_size=0, epoch=0, epochs=0)
    running = settle(service, job)
    assert (running.state, running.samples, running.samples_per_s, running.epoch) == ("running", 200, 50, 0)
    assert running.total_samples is running.epochs is running.time_left_s is None


def test_a_job_starts_runs_and_succeeds(service):
    fake = service.runtime
    fake.slow = True
    job = submit(service, workers={"min": 1, "max": 4})
    service.reconciler.turn()
    assert (len(fake.coordinators), len(fake.blocks)) == (1, 2), "they start side by side"
    assert (settle(service, job).state, settle(service, job).workers) == ("starting", [])

    fake.slow = False
    fake.coordinator(job).progress(200)
    running = settle(service, job)
    assert sorted(worker.node for worker in running.workers) == ["node-0", "node-0", "node-1", "node-1"]
    assert (running.samples, running.total_samples, running.time_left_s, running.sync.block_rounds) == (
        200,
        1000,
        16,
        4,
    )

    fake.coordinator(job).finish()
    done = settle(service, job)
    assert (done.workers, done.allocated, fake.coordinators) == ([], 0, {})
    assert states(service, job) == ["queued", "starting", "running", "succeeded"]


def test_only_the_scripts_own_failures_spend_retries(service):
    job = submit(service, retries=1)
    settle(service)
    for samples in range(1, 6):
        service.runtime.coordinator(job).progress(samples)
        settle(service)
        service.runtime.coordinators.clear()
        assert settle(service, job).state == "running"
    service.runtime.coordinator(job).finish(TRACEBACK)
    assert settle(service, job).state == "running"
    service.runtime.coordinator(job).finish(TRACEBACK)
    failed = settle(service, job)
    assert (failed.state, failed.attempts, failed.error) == ("failed", 7, TRACEBACK)
    assert failed.reason == "The script failed: ValueError: bad"


def test_a_pause_waits_for_the_blocks_to_retire_and_a_resume_begins_a_new_attempt(service):
    job = settle(service, submit(service, workers=TWO_BLOCKS)).id
    coordinator = service.runtime.coordinator(job)
    coordinator.obeys = False
    jobs.pause(service, ADMIN, job)
    assert (settle(service, job).state, set(coordinator.desired.retire)) == ("running", {"b1", "b2"})
    coordinator.obeys = True
    assert (settle(service, job).state, service.runtime.coordinators) == ("paused", {})
    jobs.resume(service, ADMIN, job)
    resumed = settle(service, job)
    assert (len(resumed.workers), resumed.attempts, len(service.runtime.started)) == (2, 2, 2)


def queued(service, job):
    pass


def starting(service, job):
    service.runtime.slow = True
    settle(service)


def running(service, job):
    settle(service)


def resizing(service, job):
    settle(service)
    service.runtime.slow, service.runtime.coordinator(job).obeys = True, False
    scale(service, job, max=4)
    settle(service)


def recovering(service, job):
    settle(service)
    service.runtime.slow = True
    service.runtime.coordinators.clear()
    service.runtime.blocks.clear()
    service.reconciler.turn()


def pausing(service, job):
    settle(service)
    service.runtime.coordinator(job).obeys = False
    jobs.pause(service, ADMIN, job)
    settle(service)


def cut_off(service, job):
    settle(service)
    service.runtime.coordinator(job).answers = False


@pytest.mark.slow
@pytest.mark.parametrize("reach", [queued, starting, running, resizing, recovering, pausing, cut_off])
def test_a_cancel_leaves_nothing_whatever_the_job_was_doing(service, reach):
    job = submit(service, workers=TWO_BLOCKS)
    reach(service, job)
    jobs.cancel(service, ADMIN, job)
    settle(service)
    skip_ahead(service, attempts.CANCEL_DEADLINE_S + 1)
    cancelled = settle(service, job)
    assert (cancelled.state, cancelled.allocated, cancelled.workers) == ("cancelled", 0, [])
    assert (service.runtime.blocks, service.runtime.coordinators) == ({}, {})
    assert cluster.view(service, ADMIN).in_use.cpus == 0


@pytest.mark.parametrize("cluster_answers", [True, False])
def test_a_job_that_is_cut_off_is_neither_called_running_nor_started_again(
    service, monkeypatch, cluster_answers
):
    monkeypatch.setattr(polling, "SILENCE_S", 0)
    before = settle(service, submit(service))
    fake = service.runtime
    fake.reachable, fake.coordinator(before.id).answers = cluster_answers, False
    settle(service)
    skip_ahead(service, 90)
    unheard = settle(service, before.id)
    assert (unheard.state, unheard.workers) == ("starting", [])
    assert "does not answer" in unheard.reason

    fake.reachable = fake.coordinator(before.id).answers = True
    after = settle(service, before.id)
    assert (after.state, after.workers, after.attempts, len(fake.started)) == (
        "running",
        before.workers,
        1,
        1,
    )


def test_a_restarted_server_does_not_repeat_that_a_job_runs(tmp_path):
    with scripted_service(tmp_path) as service:
        job = settle(service, submit(service)).id
    new_cluster = FakeCluster()
    new_cluster.reachable = False
    with scripted_service(tmp_path, new_cluster) as service:
        assert jobs.get(service, ADMIN, job).state == "starting"
        new_cluster.reachable = True
        resumed = settle(service, job)
    assert (resumed.state, resumed.attempts) == ("running", 2)


def test_a_job_below_its_minimum_is_not_running(service):
    job = settle(service, submit(service, workers={"min": 2, "per_block": 1})).id
    service.runtime.slow = True
    service.runtime.coordinator(job).end("b2", "lost")
    service.runtime.coordinator(job).progress(10, holding="waiting with 1 worker for the minimum of 2")
    waiting = settle(service, job)
    assert waiting.state == "starting"
    assert "minimum of 2" in waiting.reason


def test_a_block_that_finishes_first_is_not_replaced(service):
    job = settle(service, submit(service, workers=TWO_BLOCKS)).id
    coordinator = service.runtime.coordinator(job)
    coordinator.progress(1000, finishing=True)
    coordinator.end("b2", "finished")
    assert [worker.block for worker in settle(service, job).workers] == ["b1"]

    # The code after the loop has to run again.
    coordinator.progress(1000)
    coordinator.end("b1", "lost")
    assert settle(service, job).state == "running"


def test_a_block_that_will_not_retire_is_ended(service, monkeypatch):
    job = settle(service, submit(service, workers=TWO_BLOCKS)).id
    coordinator = service.runtime.coordinator(job)
    coordinator.obeys = False
    scale(service, job, max=1)
    settle(service)
    assert (len(coordinator.desired.retire), coordinator.desired.dead) == (1, {})
    monkeypatch.setattr(observing, "RETIRE_DEADLINE_S", 0)
    settle(service)
    assert "did not retire" in next(iter(coordinator.desired.dead.values()))


class Killed(BaseException):
    pass


class Mortal:
    """Passes calls on to a cluster, and dies just before or just after each that it has not yet died at."""

    def __init__(self, fake, deaths):
        self._fake, self._deaths = fake, deaths

    def __getattr__(self, method):
        def call(*arguments):
            self._die_once(method, arguments, "before")
            result = getattr(self._fake, method)(*arguments)
            self._die_once(method, arguments, "after")
            return result

        return call if method.startswith(("start", "stop", "assign")) else getattr(self._fake, method)

    def _die_once(self, *moment):
        if repr(moment) not in self._deaths:
            self._deaths.add(repr(moment))
            raise Killed


@pytest.mark.slow
def test_a_server_killed_around_each_call_to_the_cluster_carries_on_without_doubling_anything(
    tmp_path, database_url
):
    fake, deaths = FakeCluster(), set()

    def serve(act=lambda service: None):
        while True:
            try:
                with scripted_service(
                    tmp_path, Mortal(fake, deaths), database=database_url, idle_block_s=0
                ) as service:
                    action, act = act, lambda service: None
                    action(service)
                    settle(service)
                    return jobs.list_jobs(service, ADMIN).items[0]
            except Killed:
                pass

    job = serve(submit)
    assert (job.state, serve().workers) == ("running", job.workers)
    fake.coordinator(job.id).finish()
    done = serve()
    assert (done.state, done.attempts, len(fake.started), fake.blocks, fake.coordinators) == (
        "succeeded",
        1,
        1,
        {},
        {},
    )
    assert len(deaths) == 10


def test_what_no_row_accounts_for_is_swept_up(service):
    job = settle(service, submit(service))
    fake = service.runtime
    fake.start_block(BlockOrder("stray", ["node-1"], WorkerShape(1, 0, 0)))
    fake.coordinators["stray"] = mock.Mock()
    assert settle(service, job.id).workers == job.workers
    assert "stray" not in fake.blocks.keys() | fake.coordinators.keys()


def test_a_policy_that_raises_stops_no_job_from_finishing(service):
    job, other = submit(service), submit(service)
    settle(service)
    with mock.patch("shoal.service.reconciler.loop.policy_named", side_effect=ZeroDivisionError):
        service.runtime.coordinator(job).finish()
        assert (settle(service, job).state, settle(service, other).state) == ("succeeded", "running")
