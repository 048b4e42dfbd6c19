"""Scripts without a Loop, under real supervisors and a real control plane."""

import math
import textwrap

import pytest

from shoal.client import Client
from shoal.service.app import Service
from shoal.service.settings import Settings
from shoal.spec import JobSpec
from tests.support.process_runtime import ProcessRuntime
from tests.support.processes import wait_until
from tests.support.served import served

pytestmark = pytest.mark.slow

PRELUDE = "import os, signal, subprocess, sys, threading, time\nimport shoal\n"


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    settings = Settings(home=tmp_path_factory.mktemp("home"), policy="fifo")
    with Service(settings, ProcessRuntime(nodes=1, slots=2)) as service, served(service) as url:
        service.start()
        yield Client(url, service.admin_token)


@pytest.fixture
def submit(client, tmp_path):
    def submit(script, command="python train.py", **spec):
        (code := tmp_path / "code").mkdir()
        (code / "train.py").write_text(PRELUDE + textwrap.dedent(script))
        return client.submit(JobSpec(command=command, **spec), code).id

    return submit


def curve(client, job_id, name):
    return sorted((point.samples, point.value) for point in client.metrics(job_id, name))


def said(client, job_id, kind):
    return [event.message for event in client.events(job_id) if event.kind == kind]


def test_ranks_threads_and_children_report_and_the_last_report_is_kept(client, submit):
    script = """
        rank = int(os.environ["RANK"])
        for step in range(3):
            shoal.report(step=step, **{"val/loss": 10 * rank + step})
        if rank == 0:
            report = lambda first: [shoal.report(step=step, threads=step) for step in range(first, 200, 4)]
            threads = [threading.Thread(target=report, args=[first]) for first in range(4)]
            [thread.start() for thread in threads], [thread.join() for thread in threads]
            if (child := os.fork()) == 0:
                shoal.report(forked=1)
                os._exit(0)
            os.waitpid(child, 0)
            subprocess.run(["python", "-c", "import shoal; shoal.report(started=2)"], check=True)
            shoal.report(last=float("nan"))
        os._exit(0)
    """
    job = client.wait(submit(script, elastic=False, workers={"min": 2}))
    assert (job.reason, job.unit, job.samples) == ("The script finished.", "steps", 199)
    assert (job.batch_size, job.sync, job.epoch) == (None, None, None)
    assert curve(client, job.id, "val/loss") == [(0, 5), (1, 6), (2, 7)]
    assert curve(client, job.id, "threads") == [(step, step) for step in range(200)]
    assert math.isnan(job.metrics.pop("last"))
    assert job.metrics == {"val/loss": 7, "threads": 199, "forked": 1, "started": 2}
    assert b'"name","step","value"' in client.export_metrics(job.id)


def test_a_closing_value_without_a_step_extends_the_curve(client, submit):
    script = """
        for epoch, loss in enumerate([3, 1, 2]):
            shoal.report(step=epoch, loss=loss)
        shoal.report(loss=1.5)
    """
    job = client.wait(submit(script))
    assert curve(client, job.id, "loss") == [(0, 3), (1, 1), (2, 2), (3, 1.5)]
    assert said(client, job.id, "warning") == []


def test_a_total_gives_a_time_left_and_a_finish_that_the_scheduler_expects(client, submit):
    script = """
        for step in range(1, 100_000):
            shoal.report(step=step, total_steps=100_000)
            time.sleep(0.05)
    """
    job_id = submit(script)
    job = wait_until(lambda: (job := client.job(job_id)).time_left_s and job.estimated_finish_at and job)
    client.cancel(job_id)
    assert job.total_samples == 100_000
    assert job.time_left_s == pytest.approx((100_000 - job.samples) / job.samples_per_s)


@pytest.mark.parametrize("command", ["python train.py", "true && python train.py && echo done"])
def test_a_stop_rule_ends_a_script_once_it_has_written_its_model(client, submit, command):
    script = """
        with open("output/model.bin", "wb", buffering=0) as model:
            for loss in (3, 2, 2, 2):
                shoal.report(loss=loss)
            for _ in range(20):
                model.write(bytes(10))
                time.sleep(0.05)
        time.sleep(600)
    """
    job = client.wait(submit(script, command, stop={"metric": "loss", "patience": 2}))
    assert job.state == "succeeded"
    assert job.reason == "Stopped early: loss has not improved for 2 values. It reached step 4."
    assert [(output.path, output.size_bytes) for output in client.outputs(job.id)] == [("model.bin", 200)]
    assert said(client, job.id, "warning") == []


def test_a_script_that_crashes_as_it_is_stopped_has_failed(client, submit):
    script = """
        signal.signal(signal.SIGTERM, lambda *_: {}["checkpoint"])
        shoal.report(step=0, loss=0.1)
        time.sleep(600)
    """
    job = client.wait(submit(script, stop={"metric": "loss", "target": 1}))
    assert (job.state, job.reason) == ("failed", "The script failed: KeyError: 'checkpoint'")


def test_a_hung_script_is_retried_and_its_curves_go_back_to_where_it_resumes(client, submit):
    script = """
        attempt = int(os.environ["SHOAL_ATTEMPT"])
        for epoch in range(4) if attempt == 1 else [2]:
            shoal.report(step=100 * epoch, loss=attempt)
            shoal.report(step=epoch, accuracy=attempt)
        time.sleep(600 * (attempt == 1))
    """
    job = client.wait(submit(script, hang_after_s=2, retries=1))
    assert (job.state, job.metrics) == ("succeeded", {"loss": 2, "accuracy": 2})
    assert said(client, job.id, "retry")[0].startswith("Retry 1 of 1. The script hangs: it has neither")
    assert curve(client, job.id, "loss") == [(0, 1), (100, 1), (200, 2)]
    assert curve(client, job.id, "accuracy") == [(0, 1), (1, 1), (2, 2)]


def test_tensorboard_files_become_curves_while_it_runs_and_only_once(client, submit):
    script = """
        from torch.utils.tensorboard import SummaryWriter
        attempt = int(os.environ["SHOAL_ATTEMPT"])
        writer = SummaryWriter(f"runs/{time.time()}")
        for step in (2 * attempt - 2, 2 * attempt - 1):
            writer.add_scalar("Loss/val", 4 - step, step)
        writer.flush()
        sys.exit(1) if attempt == 1 else time.sleep(600)
    """
    job = client.wait(submit(script, outputs=["runs/"], retries=1, stop={"metric": "Loss/val", "target": 1}))
    assert job.reason == "Stopped early: Loss/val reached 1, and its target was 1. It reached step 3."
    points = [(point.samples, point.value, point.attempt) for point in client.metrics(job.id)]
    assert points == [(0, 4, 1), (1, 3, 1), (2, 2, 2), (3, 1, 2)]
    assert said(client, job.id, "warning")[0].startswith("The script was stopped before it had saved")


def test_with_a_loop_reports_are_at_the_jobs_position_and_tensorboard_adds_nothing(client, submit):
    script = """
        import torch
        from tensorboardX import SummaryWriter
        from shoal.trainers import Loop
        shoal.report(parameters=2)
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        loop = Loop(model, optimizer, torch.ones(12, 1), batch_size=6, epochs=2)
        with SummaryWriter("output") as writer:
            for epoch in loop.epochs():
                for inputs in loop.batches():
                    loop.step(model(inputs).mean())
                shoal.report(step=epoch, accuracy=epoch)
                writer.add_scalar("accuracy", epoch, epoch)
        subprocess.run(["python", "-c", "import shoal; shoal.report(step=1, test=3)"], check=True)
    """
    job = client.wait(submit(script, elastic=False))
    assert (job.state, job.unit, job.samples, job.metrics["parameters"]) == ("succeeded", "samples", 24, 2)
    assert curve(client, job.id, "accuracy") == [(12, 0), (24, 1)]
    assert curve(client, job.id, "test") == [(24, 3)]
