"""A field means the same in a file, a request's body, the form, `--set` and a search's space."""

import json

import jsonschema
import pytest

from shoal.client import Client
from shoal.service.jobs import jobs
from shoal.spec import JobSpec
from shoal.specfile import read_spec
from tests.support.cluster import ADMIN, settle
from tests.support.searches import trial

COMMAND, RECIPE = "command: python train.py", "recipe: image-classification"
SAME_ORIGIN = {"Origin": "http://testserver"}
SYNC = "local_steps: 2, block_rounds: 4, warmup: 0.05"
AUTO = "auto: true, overlap: auto, fragments: auto, compression: auto, correct_adam: true"

# What the spec holds, a field, its value as typed, and the spec with that written in.
CASES = [
    ("", "sync.local_steps", "1", "sync: {local_steps: 1}"),
    ("", "sync.overlap", "on", "sync: {overlap: on}"),
    ("", "sync.compression", "none", "sync: {compression: none}"),
    ("", "sync", "auto", "sync: auto"),
    ("sync: auto", "sync.rank", "2", f"sync: {{{AUTO}, rank: 2}}"),
    ("sync: {local_steps: 8}", "sync", "null", "sync:"),
    (f"sync: {{{SYNC}}}", "sync.block_rounds", "1", "sync: {local_steps: 2, block_rounds: 1, warmup: 0.05}"),
    ("workers: {min: 2}", "workers.min", "1", "workers: {min: 1}"),
    ("workers: {min: 2, max: 2}", "workers.min", "1", "workers: {min: 1, max: 2}"),
    ("", "workers", "2", "workers: 2"),
    ("workers: {min: 1, max: 4, spot: no}", "workers", "2.0", "workers: {min: 2, max: 2, spot: no}"),
    ("workers: 2", "workers.max", "4", "workers: {min: 2, max: 4}"),
    ("workers: 2", "workers.min", "1", "workers: {min: 1, max: 2}"),
    ("workers: 2", "workers.min", "3", "workers: 3"),
    ("", "torchrun_env", "no", "torchrun_env: no"),
    ("", "workers.min", "2.0", "workers: {min: 2}"),
    ("", "checkpoints.best.metric", "1.10", "checkpoints: {best: {metric: 1.10}}"),
    ("", "elastic", "off", "elastic: off"),
    ("", "env.CUDA", "11.10", "env: {CUDA: 11.10}"),
    ("", "env", "{DEBUG: True, ID: 007}", "env: {DEBUG: True, ID: 007}"),
    ("", "labels.example.org/team", "1e3", "labels: {example.org/team: 1e3}"),
    ("params: {optim.lr: 1}", "params.optim.lr", "1e-3", "params: {optim.lr: 1e-3}"),
    ("", "params.x", "[on, '1e-3', 1e3, 2.0, null, ~]", "params: {x: [on, '1e-3', 1e3, 2.0, null, ~]}"),
    ("params: {x: 1}", "params.x", "null", "params: {x: null}"),
    ("params: {onnx: no}", "params.model", "18", "params: {onnx: no, model: 18}"),
    ("params: {onnx: no}", "params.epochs", "1e1", "params: {onnx: no, epochs: 1e1}"),
]


def as_text(spec):
    """Types count, as they do not in `1 == 1.0`."""
    whole = JobSpec(**spec.model_dump(exclude={"name": True, "workers": {"gpus"}}))
    return json.dumps(whole.model_dump(), sort_keys=True)


def submit_form(api, fields):
    reply = api.post("/ui/submit", data=fields, headers=SAME_ORIGIN, follow_redirects=False)
    return reply.headers["location"].split("/")[-1]


@pytest.mark.slow
def test_every_way_in_gives_the_same_spec(shoal, service, api, tmp_path):
    api.post("/ui/sign-in", data={"token": service.admin_token}, headers=SAME_ORIGIN)
    path = tmp_path / "job.yaml"
    for rest, field, value, whole in CASES:
        runs = RECIPE if "onnx" in rest else COMMAND
        path.write_text(f"{runs}\n{rest}")
        ids = {
            "set": shoal("submit", path, "--no-upload", "--json", "--set", f"{field}={value}").json["id"],
            "body": api.post("/v1/jobs", content=f"{runs}\n{whole}").json()["id"],
            "form": submit_form(api, dict([runs.split(": ")], rest=whole)),
        }
        path.write_text(f"{runs}\n{rest}\nsearch: {{metric: loss, space: {{{field}: {{grid: [{value}]}}}}}}")
        search_id = shoal("submit", path, "--no-upload", "--json").json["id"]
        ids["search"] = trial(service, search_id, 1).id

        expected = as_text(read_spec(f"{runs}\n{whole}".encode()))
        for way, job_id in ids.items():
            assert as_text(jobs.cancel(service, ADMIN, job_id).spec) == expected, (way, whole)
        settle(service)


def test_a_number_of_workers_goes_with_the_sections_other_fields(shoal, service, api, spec):
    api.post("/ui/sign-in", data={"token": service.admin_token}, headers=SAME_ORIGIN)
    typed = submit_form(api, {"command": "true", "rest": "workers: 2", "workers.cpus": "2"})
    settings = shoal("submit", spec, "--json", "--set", "workers=2", "--set", "workers.cpus=2").json["id"]
    for job_id in (typed, settings):
        workers = Client().job(job_id).spec.workers
        assert (workers.min, workers.max, workers.cpus) == (2, 2, 2)
    schema = jsonschema.Draft202012Validator(shoal("schema").json)
    assert [schema.is_valid({"command": "x", "workers": count}) for count in (2, 0, "2")] == [
        True,
        False,
        False,
    ]


def test_a_clone_with_one_local_step_is_exact(shoal, api):
    job_id = api.post("/v1/jobs", content=f"{COMMAND}\nworkers: {{min: 2}}").json()["id"]
    expected = read_spec(f"{COMMAND}\nsync: {{local_steps: 1}}".encode())
    typed = shoal("clone", job_id, "--set", "sync.local_steps=1", "--set", "workers.min=1", "--json").json[
        "id"
    ]
    assert as_text(Client().job(typed).spec) == as_text(expected)
    assert as_text(Client().clone(job_id, {"sync.local_steps": 1, "workers.min": 1}).spec) == as_text(
        expected
    )
