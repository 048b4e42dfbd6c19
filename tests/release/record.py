"""Records what a release stores and offers, for the tests of all later ones.

It fills the folder that is named after the installed version. docs/contributing.md gives the steps.
"""

import hashlib
import json
import os
import socket
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

import httpx

import shoal
from shoal.access_wire import NewToken, NewUser
from shoal.api.server import answering, listen, running
from shoal.client import Client
from shoal.model_wire import NewModel
from shoal.service.app import Service
from shoal.service.settings import Settings
from shoal.specfile import read_spec_file, revised
from shoal.wire import ClusterPatch
from tests.release import surface
from tests.release.answers import content_of
from tests.support import postgres
from tests.support.processes import wait_until

FOLDER = Path(__file__).with_name(shoal.__version__)
PROJECT = FOLDER / "project"
KEYS = {"admin_token": "the-admin-token", "secrets_key": "the-secrets-key"}
PATIENCE_S = 900


def main():
    record("sqlite", None)
    with postgres.running() as server:
        record("postgresql", server.url("postgres"))


def record(kind, database):
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch)
        settings = Settings(home=home, database=database, slots=2, idle_block_s=3600, **KEYS)
        with running(settings, "127.0.0.1", 0) as server:
            names = fill(server.url)
        # A service that is not started changes nothing, so its answers are those of the rows that are dumped.
        with (
            Service(settings) as service,
            listen("127.0.0.1", 0) as listener,
            answering(service, listener) as url,
        ):
            answers = ask_everything(url, names)
        openapi = answers.pop("/openapi.json")
        (FOLDER / "surface.json").write_text(surface.to_text(surface.describe(openapi)))

        # The lease names its holder by host and home.
        rows = dump(home, database).replace(f"{socket.gethostname()}:{settings.home}", "server:home")
        (home / "database.sql").write_text(rows)
        recorded = {"keys": KEYS, **names, "answers": answers, "openapi": openapi}
        (home / "record.json").write_text(json.dumps(recorded, indent=1))
        for path in (scratch, sys.prefix, str(Path(shoal.__file__).parents[1])):
            assert path not in rows + json.dumps(answers), f"{path} would be part of the record"
        with tarfile.open(FOLDER / f"{kind}.tar.xz", "w:xz") as archive:
            for name in ("database.sql", "record.json", "storage"):
                archive.add(home / name, name, filter=without_owner)


def without_owner(entry):
    return entry.replace(uname="", gname="", deep=False)


def fill(url):
    """Uses the service as a team would. Returns the ids and tokens that a test needs."""
    admin = Client(url, KEYS["admin_token"])
    subprocess.run(
        [sys.executable, "-P", "-m", "shoal", "tenants", "apply", PROJECT / "tenants.yaml"],
        env=os.environ | {"SHOAL_URL": url, "SHOAL_TOKEN": KEYS["admin_token"]},
        check=True,
    )
    admin.create_user(NewUser(name="operator@example.org", cluster_admin=True))
    pools = [{"name": "spot", "cpus": 8, "spot": True, "labels": {"zone": "a"}, "max_nodes": 0}]
    admin.update_cluster(ClusterPatch(pools=pools, prices={"cpu_hour": 0.5, "gpu_types": {"H100": 6}}))
    admin.set_secret("vision", "API_KEY", "seventeen-letters")
    holders = {
        "member": {"user": "researcher@example.org"},
        "viewer": {"tenant": "speech", "role": "viewer"},
        "revoked": {"user": "lead@example.org"},
    }
    tokens = {
        name: admin.create_token(NewToken(name=name, expires_in_s=None, **holder))
        for name, holder in holders.items()
    }
    admin.revoke_token(tokens["revoked"].id)

    member, spec = Client(url, tokens["member"].secret), read_spec_file(PROJECT / "job.yaml")
    finished = member.wait(member.submit(spec, PROJECT, idempotency_key="finished").id)
    assert finished.state == "succeeded", finished
    code = f"code {hashlib.sha256(shoal.__file__.encode()).hexdigest()}"
    assert code in [line.text for line in member.logs(finished.id)], "the workers run another Shoal"
    member.pin(finished.id, list(member.checkpoints(finished.id))[-1].name)
    member.register_model(NewModel(name="product", job=finished.id, description="Multiplies four numbers."))
    admin.share_model("vision/product:1", "speech")

    paused = member.clone(finished.id, {"params.slow_epoch": 2})
    wait_until(lambda: member.job(paused.id).samples > 2 * 96, PATIENCE_S)
    member.pause(paused.id)
    wait_until(lambda: member.job(paused.id).state == "paused", PATIENCE_S)
    assert member.job(paused.id).samples < 3 * 96, "the job was not paused in the middle of an epoch"

    alone = revised(finished.spec, {"workers.min": 1, "workers.max": 1, "start_from.model": "product"})
    failed = member.wait(member.submit(revised(alone, {"params.fail": True, "retries": 1})).id)
    assert failed.state == "failed", failed
    cancelled = member.wait(member.cancel(member.submit(revised(alone, {"sync": "auto"})).id).id)

    search = member.submit_search(read_spec_file(PROJECT / "search.yaml"), PROJECT, idempotency_key="search")
    *_, search = member.follow_search(search.id)
    assert search.state == "succeeded", search
    jobs = {"finished": finished.id, "paused": paused.id, "failed": failed.id, "cancelled": cancelled.id}
    return {"jobs": jobs, "search": search.id, "tokens": {name: one.secret for name, one in tokens.items()}}


def ask_everything(url, names):
    """The answer of every route that reads, by its path."""
    answers = {}
    with httpx.Client(base_url=url, headers={"Authorization": f"Bearer {KEYS['admin_token']}"}) as api:

        def ask(path):
            answers[path] = content_of(api.get(path).raise_for_status())
            return answers[path]

        ask("/openapi.json")
        for path in ("me", "users", "tokens", "audit", "cluster", "usage.csv", "searches", "jobs?label=team"):
            ask(f"/v1/{path}")
        for path in ("", "?metric=error", "/product:1?tenant=vision"):
            ask(f"/v1/models{path}")
        ask("/v1/models/product/model.safetensors?tenant=vision")
        for path in ("", "/leaderboard", "/trials.csv"):
            ask(f"/v1/searches/{names['search']}{path}")
        for tenant in ask("/v1/tenants")["items"]:
            for path in ("", "/usage", "/members", "/secrets"):
                ask(f"/v1/tenants/{tenant['name']}{path}")
        for job in (f"/v1/jobs/{one['id']}" for one in ask("/v1/jobs")["items"]):
            for path in ("", "/events", "/metrics", "/metrics.csv", "/logs"):
                ask(job + path)
            for output in ask(f"{job}/outputs")["items"]:
                ask(f"{job}/outputs/{output['path']}")
            for checkpoint in ask(f"{job}/checkpoints")["items"]:
                for file in checkpoint["files"]:
                    ask(f"{job}/checkpoints/{checkpoint['name']}/{file}")
    return answers


def dump(home, database):
    if database:
        command = [postgres.program("pg_dump"), "--no-owner", "--no-privileges", database]
        return subprocess.check_output(command, text=True)
    with closing(sqlite3.connect(home / "shoal.db")) as connection:
        return "\n".join(connection.iterdump())


if __name__ == "__main__":
    main()
