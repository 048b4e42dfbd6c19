"""A program as a user of this release wrote it, with the documented Python names, commands and routes.

It is given an admin's SHOAL_URL and SHOAL_TOKEN for what this release stored, and an empty working folder.
"""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import httpx
from safetensors.numpy import load_file

from shoal.access_wire import NewToken, NewUser, Role
from shoal.client import Client
from shoal.errors import Conflict, NotFound, ShoalError
from shoal.model_wire import NewModel
from shoal.spec import JobSpec, Sync, Workers
from shoal.specfile import read_spec_file
from shoal.wire import JobPatch, JobState, NewTenant, Quota, TenantPatch

SCRIPT = """
import torch
from shoal.trainers import LARS, Loop, job_params

model = torch.nn.Linear(1, 1)
optimizer = LARS(model.parameters(), job_params()["lr"], momentum=0.5, adapt=False)
dataset = [(torch.tensor([x / 8]), torch.tensor([3 * x / 8])) for x in range(-8, 8)]
loop = Loop(model, optimizer, dataset, batch_size=8, steps=60, micro_batch=2, max_grad_norm=9, bf16=False)
for epoch in loop.epochs():
    for x, y in loop.batches():
        loop.step((model(x) - y).square().mean())
loop.report(slope=model.weight.item())
if loop.is_leader:
    (loop.output_dir / "run.txt").write_text(f"{loop.params['lr']} on {loop.device}")
"""


def shoal(*words):
    return json.loads(subprocess.check_output([sys.executable, "-m", "shoal", *words, "--json"]))


def error_of(call, *arguments):
    try:
        call(*arguments)
    except ShoalError as error:
        return type(error)
    return None


# An admin takes on a team.
admin = Client()
admin.create_tenant(NewTenant(name="robotics", guarantee=Quota(cpus=1)))
assert admin.update_tenant("robotics", TenantPatch(ceiling=Quota(cpus=2))).ceiling.cpus == 2
admin.create_user(NewUser(name="engineer@example.org"))
admin.set_member("robotics", "engineer@example.org", Role.MEMBER)
token = admin.create_token(NewToken(name="laptop", user="engineer@example.org")).secret
client = Client(os.environ["SHOAL_URL"], token, timeout_s=120)

# Its member trains a model from the command line, and takes the results in Python.
Path("project").mkdir()
Path("project/train.py").write_text(SCRIPT)
Path("project/job.yaml").write_text("command: python train.py\nworkers: {min: 2}\nlabels: {robot: arm}\n")
assert client.dry_run(read_spec_file(Path("project/job.yaml")), "project").workers == 2
submitted = shoal("submit", "project/job.yaml", "--tenant", "robotics", "--set", "params.lr=0.2", "--wait")
*_, update = client.follow(submitted["id"])
job = update.job
assert (job.state, job.samples, job.spec.params) == (JobState.SUCCEEDED, 480, {"lr": 0.2})
assert abs(job.metrics["slope"] - 3) < 0.05
assert [path.read_text() for path in client.download(job.id, "outputs")] == ["0.2 on cpu"]
assert client.register_model(NewModel(name="slope", job=job.id)).reference == "robotics/slope:1"
assert load_file(client.download_model("slope", "model"))["weight"].item() == job.metrics["slope"]
(row,) = csv.DictReader(client.export_metrics(job.id, "slope").decode("utf-8-sig").splitlines())
assert (row["name"], float(row["value"])) == ("slope", job.metrics["slope"])
assert error_of(client.pause, job.id) is Conflict
assert error_of(client.model, "vision/product") is NotFound

# Another job is steered, in Python and through the routes.
spec = JobSpec(command="sleep 600", workers=Workers(max=2), sync=Sync(local_steps=4, balance=False))
waiting = client.pause(client.submit(spec, idempotency_key="waiting").id)
assert client.update_job(waiting.id, JobPatch(priority=3)).spec.priority == 3
with httpx.Client(base_url=os.environ["SHOAL_URL"], headers={"Authorization": f"Bearer {token}"}) as api:
    assert api.patch(f"/v1/jobs/{waiting.id}", json={"workers": {"max": 1}}).status_code == 200
    assert api.post(f"/v1/jobs/{waiting.id}/cancel").status_code == 200
    assert api.post("/v1/jobs", content="command: python train.py\nworkerz: 2").status_code == 422
    page = api.get("/v1/jobs", params={"state": "succeeded", "label": "robot=arm", "limit": 1}).json()
    assert ([one["id"] for one in page["items"]], page["next"]) == ([job.id], None)
assert client.wait(waiting.id).state == "cancelled"

# What was stored is still at hand.
(failed,) = shoal("ps", "--tenant", "vision", "--state", "failed", "--label", "team=vision")
lines = shoal("logs", failed["id"], "--attempt", "2", "--tail", "1")
assert [line["text"] for line in lines] == ["ValueError: the labels are missing"]
assert [one["name"] for one in shoal("models", "--metric", "error", "--lowest")] == ["product"]
(search,) = admin.searches(tenant="vision", states=["succeeded"])
assert admin.search(search.id).leaderboard[0].id == search.best.id
