"""What overriding does where no file could say the same."""

import pytest

from shoal.overrides import original_of
from shoal.spec import JobSpec
from shoal.specfile import read_spec, revised


def read(text):
    return read_spec(f"command: x\n{text}".encode())


def periods(spec):
    return spec.sync.local_steps, spec.sync.block_rounds, spec.sync.warmup


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        ({}, (2, 4, 0.05)),
        ({"sync.local_steps": 1}, (1, 4, 0.05)),
        ({"sync.local_steps": 8}, (8, 1, 0)),
        ({"sync.auto": "on"}, (1, 1, 0)),
    ],
)
def test_compression_keeps_the_default_periods_only_if_it_needs_them(others, expected):
    assert periods(revised(read(""), {"sync.compression": "bf16"} | others)) == expected


def test_raising_the_minimum_of_a_fixed_size_raises_its_maximum():
    assert revised(read("workers: {min: 2, max: 2}"), {"workers.min": 3}).workers.max == 3


def test_overrides_in_two_steps_equal_those_in_one():
    first, second = {"workers.min": 4, "retries": 1}, {"workers.min": 2, "sync.local_steps": 1}
    assert revised(revised(read(""), first), second) == revised(read(""), first | second)


@pytest.mark.parametrize(
    ("written", "settings", "expected"),
    [
        ("", {"sync.local_steps": 1}, (1, 1, 0)),
        ("", {"sync.overlap": True}, (2, 4, 0.05)),
        ("sync: {local_steps: 2, block_rounds: 8}", {"sync.local_steps": 1}, (1, 8, 0)),
    ],
)
def test_a_period_replaces_a_cloned_jobs_default_periods_and_no_others(written, settings, expected):
    stored = JobSpec(**read(written).model_dump())
    assert periods(revised(original_of(stored, settings), settings)) == expected


@pytest.mark.parametrize(
    "setting",
    [
        {"search.space.params.lr": {"choice": [3]}},
        {"search.space.params.lr.choice": [3]},
        {"search.space": {"params.lr": {"choice": [3]}}},
    ],
)
def test_a_key_of_a_searchs_space_can_be_set(setting):
    spec = read("search: {metric: loss, space: {params.lr: {choice: [1, 2]}}}")
    assert revised(spec, setting).search.model_dump()["space"] == {"params.lr": {"choice": [3]}}


@pytest.mark.parametrize(("checkpoint", "kept"), [("best", "best"), ("00001-000007", None)])
def test_starting_from_another_job_keeps_only_a_checkpoint_that_it_can_have(checkpoint, kept):
    spec = revised(read(f"start_from: {{job: j1, checkpoint: {checkpoint}}}"), {"start_from.job": "j2"})
    assert (spec.start_from.job, spec.start_from.checkpoint) == ("j2", kept)
