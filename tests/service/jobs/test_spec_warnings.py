"""Settings that are accepted, but do nothing."""

import json
import re
from pathlib import Path

import pytest

from shoal.service import dry_run
from shoal.service.jobs import jobs, spec_warnings
from shoal.specfile import read_spec, read_spec_file
from tests.support.cluster import ADMIN, events

EXAMPLES = sorted((Path(__file__).parents[3] / "examples").rglob("*.yaml"))
RIGID = {"elastic": False, "workers": {"min": 2}}
RECIPE = {"command": None, "recipe": "image-classification"}
STOP = {"metric": "loss", "target": 0.1}


def spec(**fields):
    return read_spec(json.dumps({"command": "python train.py", "workers": {"max": 4}} | fields).encode())


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({}, []),
        (RIGID, []),
        (RIGID | {"stop": STOP, "sync": "auto", "checkpoints": {"keep": 5}}, ["sync", "checkpoints"]),
        (RIGID | {"adaptive_batch": {"max": 64}, "hang_after_s": 5}, ["adaptive_batch"]),
        (RIGID | {"workers": {"min": 2, "max": 4, "per_block": 1}}, ["workers.max", "workers.per_block"]),
        (RIGID | RECIPE | {"stop": STOP}, []),
        ({"sync": {"outer": "diloco", "overlap": True}}, ["sync.outer", "sync.overlap"]),
        ({"sync": {"outer": "diloco", "overlap": True, "block_rounds": 2}}, []),
        ({"sync": {"outer": "diloco", "qsr_alpha": 0.1}}, []),
        ({"sync": {"balance": False}}, []),
        ({"sync": {"local_steps": 4, "warmup": 1}}, ["sync.local_steps"]),
        ({"sync": {"local_steps": 4, "compression": "topk", "density": 0.1, "rank": 2}}, ["sync.rank"]),
        ({"sync": {"local_steps": 4, "max_period": 8}}, ["sync.max_period"]),
        ({"sync": {"local_steps": 512, "auto": True}}, ["sync.auto"]),
        ({"sync": {"local_steps": 4, "compression": "bf16"}, "workers": {}}, ["sync.compression"]),
        ({"sync": "auto", "workers": {}}, []),
        (RECIPE | {"stop": {"metric": "acc", "mode": "max", "target": 0.9}}, ["stop"]),
        ({"checkpoints": {"best": {"metric": "val_accuracy"}}}, ["checkpoints.best"]),
        (RECIPE | {"params": {"model": "resnet20", "depth": 3, "momentum": 0.5}}, ["params.depth"]),
        (RECIPE | {"params": {"optimizer": "adamw", "depth": 3, "momentum": 0.5}}, ["params.momentum"]),
        (RECIPE | {"params": {"base_batch_size": 256}}, ["params.base_batch_size"]),
    ],
)
def test_each_setting_without_effect_is_named_also_in_a_copy_of_the_spec(fields, named):
    for one in (spec(**fields), read_spec(spec(**fields).model_dump_json().encode())):
        assert [re.match("`(.*?)`", text)[1] for text in spec_warnings.find(one)] == named


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_the_examples_draw_no_warning(path):
    assert spec_warnings.find(read_spec_file(path)) == []


def test_the_dry_run_the_submit_and_the_events_give_the_same_warning(service):
    rigid = spec(**RIGID, checkpoints={"keep": 5})
    (warning,) = dry_run.forecast(service, ADMIN, rigid).warnings
    job = jobs.submit(service, ADMIN, rigid)
    assert (job.state, job.warnings) == ("queued", [warning])
    assert [event.message for event in events(service, job.id, "warning")] == [warning]


@pytest.mark.parametrize(("steps", "warnings"), [([1, 4], 0), ([1], 1)])
def test_a_search_is_warned_only_of_what_none_of_its_trials_uses(service, steps, warnings):
    search = {"metric": "loss", "space": {"sync.local_steps": {"choice": steps}}}
    forecast = dry_run.forecast(service, ADMIN, spec(sync={"overlap": True}, search=search))
    assert len(forecast.warnings) == warnings
