"""Jobs that go on from others, with real supervisors and coordinators, against jobs that never stopped."""

import io
import shutil

import pytest
import torch

from shoal.client import Client
from shoal.errors import Conflict
from shoal.service.app import Service
from shoal.service.settings import Settings
from shoal.spec import JobSpec
from shoal.storage.frozen import FrozenStore
from shoal.storage.stores import output_prefix
from tests.support.journey import SCRIPTS, Run
from tests.support.process_runtime import ProcessRuntime
from tests.support.served import served

pytestmark = pytest.mark.slow

EACH_EPOCH = {"best": {"metric": "count", "mode": "max"}}
"""Training waits for each of these saves before it begins the next."""


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    settings = Settings(home=tmp_path_factory.mktemp("home"), policy="fifo")
    with Service(settings, ProcessRuntime(nodes=1, slots=2)) as service:
        service.start()
        yield service


@pytest.fixture(scope="module")
def client(service):
    with served(service) as url:
        yield Client(url, service.admin_token)


@pytest.fixture(scope="module")
def weights(service):
    def read(job):
        assert job.state == "succeeded", job.error
        with service.storage.read(f"{output_prefix(job.id)}/weights.pt") as file:
            return {name: one.tolist() for name, one in torch.load(io.BytesIO(file.read())).items()}

    return read


def start(client, kind, params, **fields):
    spec = JobSpec(command=f"python continued.py {kind}", params=params, outputs=["out"], **fields)
    return client.submit(spec, SCRIPTS).id


def go_on(client, job, settings=None, folder=None):
    return client.wait(client.continue_job(job.id, settings, folder).id)


def said(client, job, kind):
    return [event.message for event in client.events(job.id) if event.kind == kind]


def curve(client, job, name="count"):
    return [(point.samples, point.value) for point in client.metrics(job.id, name)]


@pytest.fixture(scope="module")
def unbroken(client):
    return client.wait(start(client, "loop", {"epochs": 8, "base": 2**16}))


def test_a_job_that_raises_in_its_sixth_epoch_ends_in_mended_code_as_one_that_never_failed(
    service, client, weights, unbroken, tmp_path
):
    params = {"epochs": 8, "base": 2**16, "fails_in": 5}
    failed = client.wait(start(client, "loop", params, checkpoints=EACH_EPOCH, retries=0))
    assert failed.reason == "The script failed: NameError: a typo"
    # The first attempt at mending it fails before it has saved, or even has a loop.
    (tmp_path / "continued.py").write_text("import a_second_typo")
    failed_again = go_on(client, failed, folder=tmp_path)
    assert "a_second_typo" in failed_again.reason

    frozen = FrozenStore(service.storage, "default")
    assert frozen.checkpoints(failed.id)
    frozen.release(failed.id, frozen.checkpoints(failed.id))
    service.storage.delete(f"jobs/{failed.id}")
    script = (SCRIPTS / "continued.py").read_text()
    (tmp_path / "continued.py").write_text(script.replace('raise NameError("a typo")', "pass"))
    mended = go_on(client, failed_again, folder=tmp_path)

    assert weights(mended) == weights(unbroken)
    assert mended.continues == failed_again.id
    assert said(client, mended, "warning") == []
    assert curve(client, mended) == curve(client, unbroken)
    assert list(client.metrics(mended.id, "count"))[2].attempt == 0
    assert [one.path for one in client.outputs(mended.id)] == [
        one.path for one in client.outputs(unbroken.id)
    ]


def test_a_job_that_raises_before_its_first_checkpoint_ends_as_one_that_never_failed(
    client, weights, unbroken
):
    params, seldom = {"epochs": 8, "base": 2**16, "fails_in": 5}, {"every_s": 3600}
    failed = client.wait(start(client, "loop", params, checkpoints=seldom, retries=0))
    mended = go_on(client, failed, {"params.fails_in": None})
    assert weights(mended) == weights(unbroken)
    assert curve(client, mended) == curve(client, unbroken)
    assert "starts from the beginning" in said(client, mended, "warning")[0]


def test_a_finished_job_goes_on_to_a_larger_budget_and_refuses_what_does_not_fit(client, weights, unbroken):
    stop = {"metric": "flat", "patience": 2}
    stopped = client.wait(start(client, "loop", {"epochs": 5, "base": 2**16}, stop=stop, retries=3))
    assert stopped.reason.startswith("Stopped early: flat has not improved")
    finished = go_on(client, stopped, {"stop": None})
    assert finished.samples == 5 * 40
    with pytest.raises(Conflict, match="has spent its budget of 200 samples"):
        client.continue_job(finished.id)

    misfit = client.continue_job(finished.id, {"params.epochs": 8, "params.width": 9})
    longer = go_on(client, finished, {"params.epochs": 8})
    assert weights(longer) == weights(unbroken)
    assert curve(client, longer) == curve(client, unbroken)
    misfit = client.wait(misfit.id)
    assert (misfit.state, misfit.attempts) == ("failed", 1)
    assert "layers.0.weight is [9, 65536] and was [8, 65536]" in misfit.reason


def test_a_sharded_job_that_seeds_nothing_goes_on_with_the_data_that_it_drew(client):
    size = {"min": 2, "sharded": True}
    first = client.wait(start(client, "sharded", {"epochs": 2, "seeded": False}, workers=size))
    misfit = go_on(client, first, {"params.epochs": 3, "params.width": 10, "retries": 2})
    assert (misfit.state, misfit.attempts) == ("failed", 1)
    assert "has the shape [8, 4] in the checkpoint, and [10, 4] in the model" in misfit.reason
    second = go_on(client, misfit, {"params.width": 8})
    assert second.state == "succeeded", second.error
    assert curve(client, second) == [(40, 1), (80, 2), (120, 3)]
    assert said(client, second, "warning") == []


def test_the_trainer_goes_on_after_a_failure_and_then_on_the_schedule_of_a_larger_budget(client, weights):
    whole = start(client, "trainer", {"epochs": 4})
    failed = client.wait(start(client, "trainer", {"epochs": 4, "fails_in": 3}, checkpoints=EACH_EPOCH))
    mended = go_on(client, failed, {"params.fails_in": None})
    assert weights(mended) == weights(client.wait(whole))
    assert said(client, mended, "warning") == []

    longer = go_on(client, mended, {"params.epochs": 8})
    assert "The optimiser's lr goes from 0 to 0.025" in said(client, longer, "continued")
    assert "rate jumps" in said(client, longer, "warning")[0]
    rates = [rate for _, rate in curve(client, longer, "rate")]
    assert rates[20:] == pytest.approx([0.05 * (1 - step / 40) for step in range(21, 41)])


def test_lightning_goes_on_after_a_callback_has_stopped_it_and_with_others_within_an_epoch(client, weights):
    whole = start(client, "lightning", {"steps": 24})
    stopped = client.wait(start(client, "lightning", {"steps": 13, "stops_after": 0}))
    assert stopped.samples == 40
    within = go_on(client, stopped, {"params.stops_after": None})
    assert within.samples == 13 * 8
    longer = go_on(client, within, {"params.steps": 24, "params.one_more_callback": True})
    assert weights(longer) == weights(client.wait(whole))


def test_a_resumable_script_goes_on_from_its_files(service, client, tmp_path):
    cue = tmp_path / "cue"
    shutil.copy(SCRIPTS / "resuming.py", tmp_path)
    fields = {"elastic": False, "resumable": True, "outputs": ["out"], "env": {"CUE": str(cue)}}
    run = Run(client, "resuming.py 1", tmp_path, **fields)
    run.until(lambda job: job.samples > 2)
    client.pause(run.id)
    run.reaches("paused")
    first = run.cancel()

    run.id = client.continue_job(first.id).id
    run.until(lambda job: job.samples > first.samples + 2)
    cue.touch()
    second = run.reaches("succeeded")
    steps = list(range(1, second.samples + 1))
    for name in ("stepped", "counted"):
        assert curve(client, second, name) == [(step, step) for step in steps]
    with service.storage.read(f"{output_prefix(second.id)}/out/history") as file:
        assert list(map(int, file.read().split())) == steps
