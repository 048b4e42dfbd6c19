"""The commands around a job: trying it, copying it, finding it, and taking its results away."""

import csv
import io
import os
import re
import shlex
import stat
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml

from shoal.client import Client
from tests.support.cluster import settle
from tests.support.people import add_tenants, add_user
from tests.support.served import start_job, store_checkpoint

pytestmark = pytest.mark.slow


def type_in(monkeypatch, raw):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(raw)))


def test_run_needs_no_spec_and_keeps_each_argument_whole(shoal, spec, monkeypatch):
    monkeypatch.chdir(spec.parent)
    command = ["python", "train.py", "--json", "--note", "it's $HOME; ls"]
    job = shoal("run", "--workers", 2, "--no-wait", "--json", "--", *command).json["spec"]
    assert shlex.split(job["command"]) == command
    assert (job["elastic"], job["workers"]["min"], bool(job["code"])) == (False, 2, True)
    assert "without torchrun" in shoal("run", "--workers", 2, "torchrun", "train.py").err
    plain = shoal("run", "--no-torchrun-env", "--no-wait", "--json", "python", "train.py").json["spec"]
    assert (plain["torchrun_env"], "torchrun_env" in job) == (False, False)


def test_a_dry_run_says_when_the_job_would_start_and_makes_nothing(shoal, service, spec):
    assert "would start now, with 1 worker." in shoal("submit", spec, "--dry-run").out
    assert "has no secret 'KEY'" in shoal("submit", spec, "--dry-run", "--set", "secrets=[KEY]").err
    assert shoal("submit", spec, "--dry-run", "--set", "workers.cpus=99").status == 1
    assert (shoal("ps", "--json").json, service.storage.sizes("uploads")) == ([], {})

    job_id, coordinator = start_job(service, workers={"min": 4})
    coordinator.progress(100)
    coordinator.timing(step_s=10)
    finish = settle(service, job_id).estimated_finish_at
    forecast = Client().dry_run(Client().job(job_id).spec)
    assert forecast.workers == 0
    assert abs((forecast.estimated_start_at - finish).total_seconds()) < 60
    assert "would start at about" in shoal("submit", spec, "--dry-run").out


@pytest.mark.parametrize("options", [["--dry-run"], []])
def test_a_submit_says_what_it_left_out_and_which_settings_do_nothing(shoal, spec, options):
    (spec.parent / ".gitignore").write_text("*.csv")
    (spec.parent / "labels.csv").touch()
    outcome = shoal("submit", spec, "--set", "elastic=false", "--set", "checkpoints.keep=5", *options)
    assert outcome.status == 0
    assert "Not uploaded (in .gitignore, and not tracked): labels.csv\n" in outcome.err
    assert "WARNING: `checkpoints` does nothing" in outcome.err


def test_warnings_are_shown_beside_the_outcome_however_many_events_follow(shoal, service):
    job_id, coordinator = start_job(service)
    for kind in ["warning", "skipped", "differed", *["checkpoint"] * 40]:
        coordinator.tell(kind, 0)
    coordinator.finish()
    settle(service)
    for shown in (shoal("show", job_id).out, shoal("wait", job_id).err):
        assert re.findall("WARNING: (.*)", shown) == ["warning", "skipped", "differed"]


def test_a_clone_has_the_same_code_and_values_read_as_in_a_file(shoal, spec):
    first = shoal("submit", spec, "--set", "params={lr: 0.1, depth: 2}", "--json").json
    settings = ["params.lr=1e-3", "env.CUDA=11.10", "workers.min=2", "labels.try=", "sync.overlap=yes"]
    second = shoal("clone", first["id"], *(f"--set={one}" for one in settings), "--json").json["spec"]
    changed = {"params": {"lr": 0.001, "depth": 2}, "env": {"CUDA": "11.10"}, "labels": {"try": ""}}
    changed["workers"] = first["spec"]["workers"] | {"min": 2, "max": 2}
    changed["sync"] = first["spec"]["sync"] | {"overlap": True}
    assert second == first["spec"] | changed
    assert "did you mean 'max'" in shoal("clone", first["id"], "--set", "workers.maxx=2").err
    assert "FIELD=VALUE" in shoal("clone", first["id"], "--set", "params.lr").err


def test_a_clone_can_start_from_a_job_that_started_from_another(shoal, service):
    start = None
    for name in ("00001-000001", "00001-000007"):
        job_id, _ = start_job(service, start_from=start)
        store_checkpoint(service, job_id, name, b"weights")
        start = {"job": job_id}
    clone = shoal("clone", job_id, "--set", f"start_from.job={job_id}", "--json").json
    assert clone["spec"]["start_from"]["checkpoint"] == "00001-000007"


def test_jobs_are_found_by_label(shoal, service):
    first, _ = start_job(service, labels={"team": "a=b", "kind": "x"})
    second, _ = start_job(service, labels={"team": "c"})
    for labels, found in [(["team"], [second, first]), (["team=a=b"], [first]), (["team=c", "kind"], [])]:
        assert [
            job["id"] for job in shoal("ps", *(f"--label={one}" for one in labels), "--json").json
        ] == found


def test_logs_are_chosen_by_attempt_and_worker_and_wait_exits_as_the_job_did(shoal, service):
    job_id, coordinator = start_job(service, retries=1)
    for attempt in (1, 2):
        for rank in (0, 1):
            coordinator.say(f"{attempt}.{rank}", f"b{attempt}", rank)
        coordinator.finish("KeyError")
        if settle(service, job_id).state != "failed":
            coordinator = service.runtime.coordinator(job_id)
    assert shoal("logs", job_id, "--attempt", 2).out == "[b2/0] 2.0\n[b2/1] 2.1\n"
    assert shoal("logs", job_id, "-f", "--worker", "b1/1").out == "[b1/1] 1.1\n"
    outcome = shoal("wait", job_id)
    assert (outcome.status, outcome.err) == (1, "KeyError\n")


def test_curves_are_exported_without_what_was_rolled_back(shoal, service, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    job_id, coordinator = start_job(service)
    for samples, value in [(100, 0.5), (300, 9)]:
        coordinator.report(samples, **{"=loss": value})
    coordinator.tell("restored", 100)
    settle(service)
    coordinator.report(200, **{"=loss": 0.25})
    settle(service)

    _, *rows = csv.reader(io.StringIO(shoal("metrics", job_id, "--csv").out))
    assert [row[:3] for row in rows] == [["'=loss", "100", "0.5"], ["'=loss", "200", "0.25"]]
    for _ in range(2):
        shoal("metrics", job_id, "--tensorboard", tmp_path)
    scalars = EventAccumulator(str(tmp_path / job_id)).Reload().Scalars("=loss")
    assert [(one.step, one.value) for one in scalars] == [(100, 0.5), (200, 0.25)]


def test_models_are_registered_compared_shared_and_downloaded(shoal, service, tmp_path):
    add_tenants(service, "speech")
    for lr, top1 in [(0.1, 0.9), (0.2, 0.8)]:
        job_id, _ = start_job(service, params={"lr": lr})
        store_checkpoint(service, job_id, "00001-000001", str(lr).encode(), top1=top1)
        assert job_id in shoal("models", "register", "net", job_id).out
    assert [one["version"] for one in shoal("models", "--metric", "top1", "--min", 0.85, "--json").json] == [
        1
    ]
    assert [line.split() for line in shoal("models", "compare", "net:1", "default/net").out.splitlines()] == [
        ["model", "default/net:1", "default/net:2"],
        ["metrics.top1", "0.9", "0.8"],
        ["params.lr", "0.1", "0.2"],
    ]
    assert shoal("models", "share", "net", "speech", "--json").json["shared_with"] == ["speech"]
    shoal("models", "remove", "net:2")
    shoal("models", "download", "net", tmp_path)
    assert (tmp_path / "model.safetensors").read_text() == "0.1"
    assert "no model 'default/net:2'" in shoal("models", "show", "net:2").err


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        (b"hunter2\n", "hunter2"),
        ("hunter2\r\n".encode("utf-16"), "hunter2"),
        (b"a key\nof lines\n", "a key\nof lines\n"),
    ],
)
def test_a_secret_is_read_from_stdin(shoal, service, monkeypatch, typed, value):
    type_in(monkeypatch, typed)
    shoal("secrets", "set", "KEY")
    start_job(service, secrets=["KEY"])
    assert [work.secrets for work in service.runtime.work.values()] == [{"KEY": value}]
    assert "KEY" in shoal("secrets").out
    shoal("secrets", "remove", "KEY")
    assert shoal("secrets", "--json").json == []


def test_a_login_is_kept_for_its_own_url_alone(shoal, service, tmp_path, monkeypatch):
    url, token = os.environ["SHOAL_URL"], add_user(service, "guest").secret
    monkeypatch.delenv("SHOAL_URL")
    monkeypatch.delenv("SHOAL_TOKEN")
    monkeypatch.setenv("SHOAL_HOME", str(tmp_path / "laptop"))
    type_in(monkeypatch, b"wrong")
    assert "not valid" in shoal("login", url).err
    type_in(monkeypatch, f"{token}\n".encode())
    assert shoal("login", url).out == "Logged in as guest\n"
    assert shoal("whoami", "--json").json["name"] == "guest"
    assert stat.S_IMODE((tmp_path / "laptop/login.json").stat().st_mode) == 0o600
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("SHOAL_URL", f"{url}/other")
        assert "no token" in shoal("whoami").err
    assert "stays valid" in shoal("logout").err
    assert "no server" in shoal("whoami").err
    monkeypatch.setenv("SHOAL_TOKEN", token)
    assert shoal("logout").err.startswith("No login was kept.\nSHOAL_TOKEN is set")
    assert Client(url).whoami().name == "guest"


def test_the_schema_takes_the_examples_and_finds_a_typo(shoal):
    schema = shoal("schema").json
    for path in (Path(__file__).parents[3] / "examples").glob("*/job.yaml"):
        jsonschema.validate(yaml.safe_load(path.read_text()), schema)
    search = {"metric": "loss", "space": {"params.lr": {"choice": [1]}}}
    jsonschema.validate(
        {"command": "train", "sync": "auto", "requirements": "r.txt", "search": search}, schema
    )
    with pytest.raises(jsonschema.ValidationError, match="maxx"):
        jsonschema.validate({"workers": {"maxx": 2}}, schema)


def test_a_shell_is_given_completions():
    asked = {"_SHOAL_COMPLETE": "complete_bash", "COMP_WORDS": "shoal models reg", "COMP_CWORD": "2"}
    assert subprocess.check_output([sys.executable, "-m", "shoal"], env=os.environ | asked) == b"register\n"


def test_a_script_without_a_loop_is_shown_in_steps_and_its_many_metrics_are_summarised(shoal, service):
    job_id, coordinator = start_job(service, elastic=False)
    coordinator.progress(4, total_samples=10, samples_per_s=1 / 30, unit="steps")
    coordinator.report(4, **{f"gradients/layer{number}": 0 for number in range(100)}, val_loss=2)
    settle(service)
    shown = " ".join(shoal("show", job_id).out.split())
    assert "steps 4 of 10 speed 30s a step time left 3m" in shown
    assert shoal("metrics", job_id).out.split()[:2] == ["METRIC", "STEP"]
    coordinator.finish()
    settle(service)
    assert shoal("wait", job_id).out.endswith("val_loss 2, and 93 more)\n")


def test_the_plan_in_force_is_shown(shoal, service):
    job_id, coordinator = start_job(service, sync="auto")
    coordinator.progress(100, fragments=3, compression="qsgd8")
    settle(service)
    assert "local_steps 2, block_rounds 4, fragments 3, compression qsgd8" in shoal("show", job_id).out
