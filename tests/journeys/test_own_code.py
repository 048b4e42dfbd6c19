"""A researcher's own code, through the client and real supervisors, on nodes that are plain processes."""

import difflib
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from huggingface_hub import try_to_load_from_cache

from shoal.api.cli import commands
from shoal.client import Client
from shoal.model_wire import NewModel
from shoal.service.app import Service
from shoal.service.settings import Settings
from shoal.spec import JobSpec
from shoal.specfile import read_spec_file, revised
from tests.support.journey import Run
from tests.support.process_runtime import ProcessRuntime
from tests.support.served import served
from tests.support.wheels import write_wheel

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own-code")
    with (
        pytest.MonkeyPatch.context() as patch,
        Service(Settings(home=folder / "home", policy="fifo"), ProcessRuntime(nodes=2, slots=1)) as service,
        served(service) as url,
    ):
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        patch.setenv("SHOAL_URL", url)
        patch.setenv("SHOAL_TOKEN", service.admin_token)
        service.start()
        yield Client()


@pytest.fixture
def shoal(client, capsys, monkeypatch):
    def run(folder, *arguments):
        monkeypatch.chdir(folder)
        with pytest.raises(SystemExit) as exit:
            commands.run(list(arguments))
        return exit.value.code, capsys.readouterr().err

    return run


def finished(client, folder=None, **spec):
    return client.wait(client.submit(JobSpec(**spec), folder).id)


def lines(client, job):
    return [line.text for line in client.logs(job.id)]


def digits_accuracy(weights):
    from sklearn.datasets import load_digits

    model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
    model.load_state_dict(weights)
    pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
    return (model(pixels.float() / 16).argmax(dim=1) == digits).float().mean()


@pytest.mark.parametrize("how", [["python", "train.py"], ["--elastic", "--", "python", "train_elastic.py"]])
def test_the_ddp_example_runs_before_and_after(client, shoal, tmp_path, how):
    status, shown = shoal(EXAMPLES / "ddp", "run", "--workers", "2", *how, "--epochs", "12")
    assert status == 0, shown
    (path,) = client.download(next(client.jobs()).id, tmp_path)
    assert digits_accuracy(torch.load(path)) > 0.95


def test_the_ddp_example_is_elastic_after_ten_changed_lines_which_the_guide_shows():
    before, after = (
        list(filter(None, (EXAMPLES / "ddp" / name).read_text().splitlines()))
        for name in ("train.py", "train_elastic.py")
    )
    changes = [
        change
        for change in difflib.SequenceMatcher(None, before, after).get_opcodes()
        if change[0] != "equal"
    ]
    assert sum(max(end - start, last - first) for _, start, end, first, last in changes) <= 10
    guide = (EXAMPLES.parent / "docs/guides/own-code.md").read_text()
    for line in difflib.ndiff(before, after):
        assert line[0] not in "+-" or f"\n{line[0]}{line[2:]}\n" in guide


@pytest.mark.parametrize("framework", ["fsdp", "lightning", "trainer"])
def test_a_frameworks_script_runs_unchanged_over_two_nodes(client, tmp_path, framework):
    run = Run(client, f"frameworks.py {framework}", elastic=False, workers={"min": 2})
    run.reaches("succeeded")
    client.download(run.id, tmp_path)
    first, second = (torch.load(tmp_path / f"rank-{rank}-of-2.pt") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first["layer.weight"], 3 * torch.eye(2), rtol=0, atol=0.1)


def test_the_trainer_example_is_resized_and_leaves_an_adapter_that_has_learnt(client, tmp_path):
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoTokenizer

    if not (found := try_to_load_from_cache("distilbert/distilgpt2", "model.safetensors")):
        pytest.skip("distilgpt2 is not downloaded: see docs/contributing.md")
    command = f"python train.py --model {Path(found).parent} --steps 20 --batch 2"
    # It starts with two workers and is shrunk, which no slow start can make come too late.
    spec = revised(read_spec_file(EXAMPLES / "trainer/job.yaml"), {"command": command, "workers.min": 2})
    run = Run(client, "train.py", EXAMPLES / "trainer", **spec.model_dump())
    run.until(lambda job: job.samples)
    run.scale(max=1)
    job = run.reaches("succeeded")

    client.download(job.id, tmp_path)
    sentence = (
        "An exception is raised if the object has no attribute of that name in its class or its module."
    )
    ids = AutoTokenizer.from_pretrained(tmp_path / "out")(sentence, return_tensors="pt").input_ids
    model = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")
    with model.disable_adapter():
        before = model(ids, labels=ids).loss
    assert model(ids, labels=ids).loss < before - 0.1
    assert (job.attempts, job.samples, len(run.events("retired"))) == (1, 20 * 8, 1)
    assert "eval_loss" in job.metrics


def test_a_folder_may_have_packages_named_like_shoals(client, tmp_path):
    names = ["api", "schedulers", "service", "trainers"]
    for name in names:
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text(f"print('my {name}')")
    script = (EXAMPLES / "own-script/train.py").read_text()
    (tmp_path / "train.py").write_text(f"import {', '.join(names)}\n{script}")
    job = finished(client, tmp_path, command="python train.py", params={"epochs": 1})
    assert (job.state, lines(client, job)) == ("succeeded", [f"my {name}" for name in names])


def test_a_job_starts_from_anothers_weights_and_from_a_model(client, tmp_path):
    first = client.submit(read_spec_file(EXAMPLES / "own-script/job.yaml"), EXAMPLES / "own-script")
    accuracy = client.wait(first.id).metrics["accuracy"]
    model = client.register_model(NewModel(name="digits", job=first.id))
    assert (model.metrics["accuracy"], model.code) == (accuracy, first.spec.code)
    assert digits_accuracy(safetensors.torch.load_file(client.download_model("digits", tmp_path))) > 0.95

    for start in ({"job": first.id}, {"model": "digits"}):
        second = client.clone(first.id, {"start_from": start, "params": {"lr": 0, "epochs": 1}})
        assert client.wait(second.id).metrics["accuracy"] == accuracy
    misfit = Run(client, "paced.py", start_from={"model": "digits"}).reaches("failed")
    assert "The weights of start_from cannot be used" in misfit.reason
    assert "0.weight" in misfit.reason


def test_a_check_takes_a_few_steps_on_two_workers_and_holds_back_a_job_that_would_fail(
    client, shoal, tmp_path
):
    script = (EXAMPLES / "own-script/train.py").read_text()
    (tmp_path / "train.py").write_text(f"{script}\nraise KeyError('after the loop')")
    arguments = ["run", "--check", "--no-wait", "--elastic", "--set", "workers.min=2", "python", "train.py"]
    status, shown = shoal(tmp_path, *arguments)
    assert (status, next(client.jobs()).spec.check) == (1, True)
    assert "KeyError: 'after the loop'" in shown

    (tmp_path / "train.py").write_text(script)
    assert shoal(tmp_path, *arguments)[0] == 0
    job, check, *_ = client.jobs()
    client.cancel(job.id)
    assert check.reason == "The check passed."
    assert 5 * 64 < check.samples <= 17 * 64  # An exact step, and four rounds of up to four.
    assert [event.kind for event in client.events(check.id)].count("joined") == 1
    assert (job.spec.check, job.spec.workers.min, job.spec.code) == (False, 2, check.spec.code)


def test_a_script_that_is_not_elastic_passes_a_check_by_lasting(client, monkeypatch):
    monkeypatch.setattr("shoal.service.coordinator.attempt.CHECK_S", 2)
    job = finished(
        client, command="echo $WORLD_SIZE; sleep 600", elastic=False, check=True, workers={"min": 2}
    )
    assert (job.state, job.reason, lines(client, job)) == ("succeeded", "The check passed.", ["2", "2"])


def test_a_check_tells_of_workers_that_would_run_as_copies(client, shoal, tmp_path):
    arguments = ["run", "--check", "--no-wait", "--elastic", "--workers", "2", "python", "train.py"]
    status, shown = shoal(EXAMPLES / "ddp", *arguments)
    check = next(client.jobs())
    assert (status, check.spec.check) == (1, True)
    assert "set `elastic: false`" in check.reason

    (tmp_path / "train.py").write_text("print('alone')")
    status, shown = shoal(tmp_path, *arguments)
    assert (status, "makes no Loop" in shown) == (0, True)
    job = client.wait(next(client.jobs()).id)
    assert sum("makes no Loop" in event.message for event in client.events(job.id)) == 1


def test_out_of_memory_is_named_and_tried_only_once_more(client, tmp_path):
    (tmp_path / "train.py").write_text("import torch; torch.empty(2**60, dtype=torch.uint8)")
    job = finished(client, tmp_path, command="python train.py", retries=100)
    assert (job.state, job.attempts) == ("failed", 2)
    assert job.reason.startswith("Out of memory.")


def test_requirements_are_installed_once_over_the_nodes_packages(client, tmp_path):
    index, code = tmp_path / "index", tmp_path / "code"
    for folder in (index, code):
        folder.mkdir()
    write_wheel(index, "plankton", "1.0")
    write_wheel(index, "filelock", "99")
    env = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(index)}
    spec = {"command": "python train.py", "requirements": "requirements.txt", "env": env, "elastic": False}

    def run(listing, comment):
        (code / "requirements.txt").write_bytes(listing)
        script = "import filelock, plankton, yaml\nprint(plankton.__version__, filelock.__version__)"
        (code / "train.py").write_text(f"{script}  # {comment}")
        job = finished(client, code, workers={"min": 2}, **spec)
        return job, lines(client, job)

    _, printed = run(b"plankton==1.0\nfilelock==99\n", "first")
    assert printed.count("1.0 99") == 2
    assert sum("Successfully installed" in line for line in printed) == 1
    assert run("plankton==1.0  # ours\r\n\r\nfilelock==99".encode("utf-16"), "edited")[1] == ["1.0 99"] * 2
    subprocess.run([sys.executable, "-c", "import filelock; assert filelock.__version__ != '99'"], check=True)

    (code / "pins.txt").write_text("plankton==2.0")
    failed, _ = run(b"plankton\n-c pins.txt", "wrong")
    assert failed.reason.startswith("The requirements could not be installed: ")
    assert "plankton==2.0" in failed.error
    assert "has no file requirements.txt" in finished(client, **spec).reason
