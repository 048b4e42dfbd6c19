"""The whole service with real coordinators, supervisors and scripts, on plain processes."""

import os
import signal

import pytest

from shoal.client import Client
from shoal.service.app import Service
from shoal.service.settings import Settings
from tests.support.journey import Counting, Run
from tests.support.process_runtime import ProcessRuntime
from tests.support.processes import is_gone, wait_until
from tests.support.served import served

pytestmark = pytest.mark.slow

TWO_BLOCKS = {"min": 1, "max": 2, "per_block": 1}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    settings = Settings(home=tmp_path_factory.mktemp("home"), policy="fifo")
    with Service(settings, ProcessRuntime(nodes=2, slots=2)) as service:
        service.start()
        yield service


@pytest.fixture(scope="module")
def client(service):
    with served(service) as url:
        yield Client(url, service.admin_token)


def test_a_script_that_always_raises_fails_after_its_retry_with_its_traceback_first(client):
    run = Run(client, command='python -c \'print("trying"); raise ValueError("no data")\'', retries=1)
    job = run.reaches("failed")
    assert (job.attempts, job.reason) == (2, "The script failed: ValueError: no data")
    assert job.error.startswith("Traceback (most recent call last):")
    assert run.lines().count("trying") == 2


def test_a_rigid_job_is_restarted_whole_and_leaves_its_output(client, tmp_path):
    command = f'until [ -e {tmp_path}/go ]; do sleep 0.05; done; echo $WORLD_SIZE > "$SHOAL_OUTPUT_DIR/$RANK"'
    run = Run(client, command=command, elastic=False, workers={"min": 3})
    first = run.reaches("running").workers
    os.kill(first[1].pid, signal.SIGKILL)
    run.until(lambda job: job.workers and job.workers[0].block != first[0].block)
    assert all(is_gone(worker.pid) for worker in first)
    (tmp_path / "go").touch()
    run.reaches("succeeded")
    assert {path.name: path.read_text() for path in client.download(run.id, tmp_path)} == dict.fromkeys(
        "012", "3\n"
    )


def test_five_preemptions_spend_no_retry(client, tmp_path):
    run = Counting(client, tmp_path, retries=1, checkpoints={"every_s": 0.2})
    workers = []
    for number in [signal.SIGTERM, signal.SIGKILL] * 2 + [signal.SIGTERM]:
        workers = run.trains(without=workers).workers
        os.kill(workers[0].pid, number)
    run.trains(without=workers)
    assert run.finish().error is None
    assert (len(run.events("restored")), run.events("retry")) == (5, [])
    wait_until(lambda: len(list(client.checkpoints(run.id))) == 2)


def test_a_job_is_resized_paused_and_resumed_without_losing_a_sample(client, tmp_path):
    run = Counting(client, tmp_path)
    (first,) = run.trains().workers
    run.scale(max=2)
    assert first in run.trains(2).workers
    run.scale(max=1)
    (last,) = run.trains().workers

    client.pause(run.id)
    paused = run.reaches("paused")
    assert is_gone(last.pid)
    assert next(client.checkpoints(run.id)).samples == paused.samples
    client.resume(run.id)
    run.trains()
    run.finish()
    assert [(event.samples, event.cost_samples) for event in run.events("restored")] == [(paused.samples, 0)]


def test_a_cancel_ends_a_script_that_ignores_sigterm(client, service):
    run = Run(client, command="trap '' TERM; echo armed; while true; do sleep 0.1; done", workers=TWO_BLOCKS)
    workers = run.until(lambda job: len(job.workers) == 2 and run.lines().count("armed") == 2).workers
    assert run.cancel().allocated == 0
    wait_until(lambda: all(is_gone(worker.pid) for worker in workers) and not service.runtime.coordinators)
