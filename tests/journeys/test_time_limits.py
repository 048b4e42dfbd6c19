"""Time limits and resumable jobs, with real processes and signals."""

import time
from dataclasses import replace

import pytest

from shoal.client import Client
from shoal.schedulers import Plan, policy_named
from shoal.service.app import Service
from shoal.service.settings import Settings
from shoal.storage.stores import output_prefix
from tests.support.journey import PATIENCE_S, Counting, Run, ServeProcess
from tests.support.process_cluster import ProcessCluster
from tests.support.process_job import write_script
from tests.support.process_runtime import ProcessRuntime
from tests.support.processes import wait_until
from tests.support.served import served

pytestmark = pytest.mark.slow


class Taking:
    """First come, first served, except that the jobs in `stopped` get no workers."""

    def __init__(self):
        self.stopped, self.seen = set(), {}

    def plan(self, snapshot):
        self.seen = {job.id: job for job in snapshot.jobs}
        plans = policy_named("fifo").plan(snapshot).jobs
        taken = {
            job: replace(plans[job], workers=0, keep=(), start=()) for job in self.stopped & plans.keys()
        }
        return Plan({**plans, **taken})


@pytest.fixture
def policy(monkeypatch):
    policy = Taking()
    monkeypatch.setattr("shoal.service.reconciler.loop.policy_named", lambda name: policy)
    return policy


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    settings = Settings(home=tmp_path_factory.mktemp("home"), policy="fifo")
    with Service(settings, ProcessRuntime(nodes=2, slots=1)) as service:
        service.start()
        yield service


@pytest.fixture(scope="module")
def client(service):
    with served(service) as url:
        yield Client(url, service.admin_token)


def resuming(client, folder, status, env=None, **fields):
    env = {"CUE": str(folder / "cue")} | (env or {})
    return Run(client, f"resuming.py {status}", elastic=False, outputs=["out"], env=env, **fields)


def output(service, run, name):
    with service.storage.read(f"{output_prefix(run.id)}/{name}") as file:
        return file.read().decode()


def test_a_stopped_job_goes_on_from_its_files_on_another_node_and_after_a_pause(
    service, client, policy, tmp_path
):
    run = resuming(client, tmp_path, 3, {"LOADERS": "1"}, resumable=True)
    node = run.until(lambda job: job.samples_per_s and job.workers).workers[0].node
    policy.stopped.add(run.id)
    waiting = run.reaches("queued")
    assert output(service, run, "state").startswith(f"{waiting.samples} saved")
    wait_until(lambda: policy.seen[run.id].done_samples == waiting.samples)
    seen = policy.seen[run.id]
    assert (seen.budget_samples, bool(seen.timings), seen.ran_s) == (10**6, True, waiting.ran_s)

    service.runtime.kill_node(node)
    service.runtime.add_node(1)
    policy.stopped.clear()
    assert run.until(lambda job: job.samples > waiting.samples and job.workers).workers[0].node != node
    client.pause(run.id)
    paused = run.reaches("paused")
    client.resume(run.id)
    run.until(lambda job: job.samples > paused.samples)
    (tmp_path / "cue").touch()

    job = run.reaches("succeeded")
    steps = list(range(1, job.samples + 1))
    assert output(service, run, "out/history").split() == list(map(str, steps))
    for name in ("stepped", "counted"):
        points = sorted((point.samples, point.value) for point in client.metrics(run.id, name))
        assert points == [(step, step) for step in steps]
    kinds = [event.kind for event in run.events() if event.kind in ("stopping", "resumed", "retry")]
    assert kinds == 2 * ["stopping", "resumed"]
    [ended_early] = run.events("warning")  # The cue's doing. Neither stop is warned of.
    assert f"at step {job.samples:,} of 1,000,000" in ended_early.message


def test_a_resumable_job_that_saves_nothing_is_warned(client, policy):
    run = Run(
        client, command="touch output/early; sleep 0.1; echo up; sleep 600", elastic=False, resumable=True
    )
    wait_until(run.lines)
    policy.stopped.add(run.id)
    run.reaches("queued")
    assert ["saved nothing when it was stopped" in one.message for one in run.events("warning")] == [True]
    run.cancel()


def test_a_script_that_exits_with_status_0_at_its_limit_fails_and_keeps_its_files(service, client, tmp_path):
    run = resuming(client, tmp_path, 0, time_limit_s=3, retries=2)
    job = run.reaches("failed")
    assert job.reason.startswith("It reached its time limit of 3s")
    assert (job.attempts, job.ran_s >= 3) == (1, True)
    assert output(service, run, "state").startswith(f"{job.samples} saved")
    assert not run.events("warning")


def test_a_script_that_ignores_the_signal_is_killed(client, monkeypatch):
    monkeypatch.setattr("shoal.service.coordinator.plain_script.monitor.STOP_GRACE_S", 0.5)
    run = Run(client, command="trap '' TERM; sleep 600", elastic=False, time_limit_s=1)
    assert "time limit" in run.reaches("failed").reason
    assert any("was killed" in event.message for event in run.events("warning"))


def use_up_time(runtime, run):
    """How long torch takes to start depends on the machine, so no fixed limit would fall in the loop."""
    runtime.coordinators[f"coordinator-{run.id}-1"]._attempt._limit.ran_s += 1000


def test_a_loop_saves_a_checkpoint_at_its_limit(service, client, tmp_path):
    run = Counting(client, tmp_path, time_limit_s=1000)
    run.until(lambda job: job.samples)
    use_up_time(service.runtime, run)
    job = run.reaches("failed")
    assert "time limit" in job.reason
    assert [checkpoint.samples for checkpoint in client.checkpoints(run.id)][-1:] == [job.samples]


def test_the_code_after_a_loop_is_ended_at_the_limit_and_that_is_no_success(service, client, tmp_path):
    body = """
        for epoch in loop.epochs():
            for inputs in loop.batches():
                loop.step(model(inputs).square().mean())
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        print("after the loop")
        time.sleep(600)
    """
    run = Run(client, write_script(tmp_path, body).name, tmp_path, time_limit_s=1000)
    wait_until(lambda: "after the loop" in run.lines(), PATIENCE_S)
    use_up_time(service.runtime, run)
    assert "time limit" in run.reaches("failed").reason
    assert [checkpoint.samples for checkpoint in client.checkpoints(run.id)][-1:] == [180]


def test_the_limit_holds_while_the_server_is_down_and_the_outage_does_not_count(tmp_path):
    with ProcessCluster(nodes=1, slots=1) as cluster:
        server = ServeProcess(tmp_path / "home", cluster)
        try:
            server.start()
            run = resuming(server.client, tmp_path, 0, time_limit_s=1000)
            run.until(lambda job: job.samples)
            server.kill()
            use_up_time(cluster.runtime, run)
            (block,) = cluster.runtime.blocks.values()
            wait_until(lambda: block.view().state == "idle", PATIENCE_S)
            restarted_at = time.time()
            server.start()
            job = run.reaches("failed")
            began_at = next(event.at for event in run.events("starting")).timestamp()
            assert 0 <= job.ran_s - 1000 < restarted_at - began_at
            assert "time limit" in job.reason
        finally:
            server.kill()
