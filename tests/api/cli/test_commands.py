"""The client commands, against a scripted service behind a real socket."""

import csv
import io
import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from shoal.client import Client
from shoal.storage.stores import upload_key
from shoal.upload import archive
from tests.support.cluster import settle, skip_ahead
from tests.support.served import start_job, store_checkpoint, store_output

pytestmark = pytest.mark.slow


def test_submit_uploads_the_folder_of_a_command_only(shoal, service, spec, tmp_path):
    job = shoal("submit", spec, "--json").json
    with service.storage.read(upload_key(job["spec"]["code"])) as upload:
        archive.extract(upload, tmp_path / "unpacked")
    assert sorted(os.listdir(tmp_path / "unpacked")) == ["job.yaml", "train.py"]

    assert shoal("submit", spec, "--no-upload", "--json").json["spec"]["code"] is None
    spec.write_text("recipe: image-classification")
    assert shoal("submit", spec, "--json").json["spec"]["code"] is None


@pytest.mark.parametrize(("state", "status"), [("succeeded", 0), ("failed", 1), ("cancelled", 3)])
def test_wait_exits_as_the_job_did_with_json_alone_on_stdout(
    shoal, service, spec, monkeypatch, state, status
):
    follow = Client.follow

    def follow_and_end(client, job_id):
        updates = follow(client, job_id)
        yield next(updates)
        settle(service)
        coordinator = service.runtime.coordinator(job_id)
        coordinator.say("hello")
        if state == "cancelled":
            client.cancel(job_id)
        else:
            coordinator.finish("ZeroDivisionError" if state == "failed" else None)
        settle(service)
        yield from updates

    monkeypatch.setattr(Client, "follow", follow_and_end)
    outcome = shoal("submit", spec, "--wait", "--json")
    assert (outcome.status, outcome.json["state"]) == (status, state)
    assert "[b1/0] hello" in outcome.err
    assert ("ZeroDivisionError" in outcome.err) == (state == "failed")


def test_a_terminal_shows_progress_and_ctrl_c_detaches(service, spec):
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "shoal", "submit", spec, "--wait", "--json"]
    env = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, env=env) as process:
        os.close(terminal)
        shown = b""
        while b"Following" not in shown:
            shown += os.read(screen, 4096)
        (job,) = Client().jobs()
        settle(service)
        service.runtime.coordinator(job.id).progress(250)
        service.runtime.coordinator(job.id).report(250, loss=0.125)
        service.runtime.coordinator(job.id).say("[/bold] [red]text")
        settle(service)
        while b" left" not in shown:
            shown += os.read(screen, 4096)
        process.send_signal(signal.SIGINT)
        with suppress(OSError):  # How a terminal says that its other end is closed.
            while chunk := os.read(screen, 4096):
                shown += chunk
        os.close(screen)
        assert json.load(process.stdout)["id"] == job.id

    assert process.returncode == 130
    for text in ("25%", "loss 0.125", "50 samples/s", "[/bold] [red]text", "Detached"):
        assert text in shown.decode()
    assert Client().job(job.id).state == "running"


def test_users_text_stays_text(shoal, service):
    job_id, coordinator = start_job(service, name="[/red]模型\x1b]0;title\x07\nnext")
    coordinator.say("\x1b[31m[bold]:smile:\x1b[0m\x1b[2J")
    coordinator.finish("Traceback: [/oops]")
    settle(service)

    listing = shoal("ps").out.splitlines()
    assert len(listing) == 2
    assert r"[/red]模型\x1b]0;title\x07 next" in listing[1]
    assert shoal("show", job_id).out.startswith("Traceback: [/oops]")
    assert shoal("logs", job_id, "-f").out == "[b1/0] [bold]:smile:\\x1b[2J\n"
    assert shoal("logs", job_id, "--json").json[0]["text"].startswith("\x1b[31m")


def test_a_job_is_steered(shoal, service):
    job_id, _ = start_job(service)
    assert shoal("scale", job_id, 2).out == f"{job_id} may now have 2 workers\n"
    assert shoal("scale", job_id, "--max", 4).out == f"{job_id} may now have 2 to 4 workers\n"
    for command, state in [("pause", "paused"), ("resume", "running"), ("cancel", "cancelled")]:
        assert shoal(command, job_id).status == 0
        settle(service)
        assert [job["id"] for job in shoal("ps", "--state", state, "--json").json] == [job_id]


def test_a_sharded_job_is_run_and_given_other_blocks(shoal, spec, monkeypatch):
    def run(*options):
        return shoal("run", "--no-wait", "--json", "--sharded", "--workers", 4, *options, "train.py")

    monkeypatch.chdir(spec.parent)
    rigid, elastic = run().json, run("--elastic", "--per-block", 2).json
    assert rigid["spec"]["workers"].items() >= {"min": 4, "max": 4, "sharded": True}.items()
    assert elastic["spec"]["workers"].items() >= {"min": 2, "max": 4, "per_block": 2}.items()
    assert "give --per-block" in run("--elastic").err
    assert "shoal run --elastic" in run("--per-block", 2).err

    assert shoal("scale", rigid["id"], 3).out.endswith("3 workers, in blocks of 3\n")
    assert "multiple of per_block (2), such as 2 or 4" in shoal("scale", elastic["id"], 3).err
    assert shoal("scale", elastic["id"], "--per-block", 1).out.endswith("2 to 4 workers, in blocks of 1\n")
    assert shoal("scale", elastic["id"], 4).out.endswith("4 workers, in blocks of 1\n")
    assert shoal("scale", elastic["id"], "--min", 2, "--per-block", 2).status == 0
    assert shoal("scale", elastic["id"], "--per-block", 3).out.endswith("have 3 workers, in blocks of 3\n")


def test_outputs_and_checkpoints_are_saved(shoal, service, tmp_path):
    job_id, _ = start_job(service)
    assert "has no outputs" in shoal("download", job_id, tmp_path / "out").err
    store_output(service, job_id, "model.pt", b"final")
    store_checkpoint(service, job_id, "00001-000001", b"so far")

    shoal("download", job_id, tmp_path / "out")
    shoal("download", job_id, tmp_path / "out", "--checkpoint", "latest")
    assert (tmp_path / "out/model.pt").read_bytes() == b"final"
    assert (tmp_path / "out/model.safetensors").read_bytes() == b"so far"
    assert shoal("pin", job_id, "latest").out == "00001-000001 is pinned\n"
    assert "pinned" in shoal("show", job_id).out


def test_tenants_usage_and_the_cluster(shoal, service, tmp_path):
    shoal("tenants", "create", "vision", "--guarantee", "cpus=2", "--ceiling", "cpus=3, gpus=1")
    shoal("tenants", "set", "vision", "--ceiling", "gpus=null", "--weight", 2)
    job_id, _ = start_job(service, tenant="vision")
    assert shoal("tenants").out.splitlines()[2].split()[:5] == ["vision", "cpus=2", "cpus=3", "2", "cpus=1"]
    assert [used["tenant"] for used in shoal("usage", "--json").json] == ["default", "vision"]
    assert "total" in shoal("usage", "vision", "--since", "2026-01-01").out

    (tmp_path / "cluster.yaml").write_text("pools: [{name: spot, cpus: 8, max_nodes: 3, price: 1.5}]")
    shown = shoal(
        "cluster", "set", "--policy", "drf", "--max-nodes", 5, "--file", tmp_path / "cluster.yaml"
    ).out
    assert "spot 0 of 3 0 1.5 0.000 no" in " ".join(shown.split())
    assert f"{job_id} x1 working" in shown
    cluster = shoal("cluster", "--json").json
    assert (cluster["policy"], cluster["max_nodes"]) == ("drf", 5)


def test_an_error_is_one_line_on_stderr(shoal, spec):
    spec.write_text("comand: x")
    for arguments, cause in [
        (["submit", spec, "--json"], "did you mean 'command'"),
        (["submit", spec.with_name("absent.yaml")], "absent.yaml: No such file"),
        (["show", "nope", "--json"], "no job 'nope'"),
        (["scale", "nope"], "give either"),
        (["tenants", "set", "default", "--ceiling", "gpu=1"], "did you mean 'gpus'"),
        (["tenants", "set", "default", "--ceiling", "4"], "such as gpus=4"),
    ]:
        outcome = shoal(*arguments)
        assert (outcome.status, outcome.out, outcome.err.count("\n")) == (1, "", 1)
        assert cause in outcome.err


def test_client_commands_import_nothing_heavy(service, spec):
    command = [sys.executable, "-X", "importtime", "-m", "shoal", "submit", spec]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in report.splitlines()}
    assert "shoal.client" in imported
    assert not imported & {"torch", "ray", "fastapi", "sqlalchemy", "numpy", "pyarrow", "uvicorn"}


def test_a_team_is_set_up_from_a_file_and_works_within_its_roles(shoal, service, spec, tmp_path, monkeypatch):
    file = tmp_path / "tenants.yaml"
    file.write_bytes("\ufefftenants:\r\n- name: vision\r\n  members: {lead@example.org: admin}\r\n".encode())
    assert "WOULD DO" in shoal("tenants", "apply", file, "--dry-run").out
    assert "member.set" in shoal("tenants", "apply", file).out
    assert shoal("tenants", "apply", file).out == "Nothing to change.\n"
    shoal("users", "create", "intern")
    assert "admin of vision" in shoal("users").out
    lead = shoal("tokens", "create", "laptop", "--user", "lead@example.org").out

    monkeypatch.setenv("SHOAL_TOKEN", lead)
    assert "admin of vision" in shoal("whoami").out
    assert shoal("submit", spec, "--json").json["tenant"] == "vision"
    assert "Only a cluster admin" in shoal("users", "remove", "intern").err
    shoal("members", "set", "vision", "intern", "viewer")
    intern = {"user": "intern", "role": "viewer", "by_hand": "viewer", "by_groups": None}
    assert shoal("members", "list", "vision", "--json").json[0] == intern
    shoal("members", "remove", "vision", "intern")
    assert "30m, 12h" in shoal("tokens", "create", "ci", "--expires-in", "7").err
    options = ("--tenant", "vision", "--role", "viewer", "--expires-in", "never", "--json")
    board = shoal("tokens", "create", "board", *options).json
    assert "viewer of vision" in shoal("tokens").out

    monkeypatch.setenv("SHOAL_TOKEN", board["secret"])
    assert "role member in tenant vision" in shoal("submit", spec).err
    shoal("tokens", "revoke", board["id"])
    assert "not valid" in shoal("ps").err

    monkeypatch.setenv("SHOAL_TOKEN", service.admin_token)
    assert shoal("users", "set", "intern", "--cluster-admin", "--json").json["cluster_admin"]
    shoal("users", "remove", "intern")
    assert "vision/board" in shoal("audit", "--action", "token.revoke").out
    trail = shoal("audit", "--target", "intern", "--json").json
    actions = "user.remove user.update member.remove member.set user.create"
    assert [entry["action"] for entry in trail] == actions.split()


def test_usage_is_exported_as_csv_that_a_spreadsheet_does_not_run(shoal, service):
    job_id, _ = start_job(service, name='=HYPERLINK("x"),\n魚')
    skip_ahead(service, 1800)
    settle(service)
    header, row = csv.reader(io.StringIO(shoal("usage", "--csv").out.removeprefix("\ufeff")))
    assert header == ["tenant", "job", "name", "worker_hours", "gpu_hours", "cost", "owner"]
    assert row[:3] == ["default", job_id, '\'=HYPERLINK("x"),\n魚']
    assert float(row[3]) == pytest.approx(0.5, abs=0.01)
    assert job_id not in shoal("usage", "default", "--csv", "--until", "2001-01-01").out
    assert "no tenant" in shoal("usage", "nobody", "--csv").err
