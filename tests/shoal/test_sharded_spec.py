"""The sizes that a sharded job may ask for."""

import json

import pytest

from shoal.errors import Invalid
from shoal.service.searches import space
from shoal.spec import JobSpec
from shoal.specfile import read_spec, revised


def spec(workers, **fields):
    fields = {"command": "python train.py", "workers": workers | {"sharded": True}} | fields
    return read_spec(json.dumps(fields).encode())


def sizes(workers):
    return workers.min, workers.max, workers.per_replica


def test_min_and_per_block_default_to_each_other_and_survive_storing():
    for given, expected in [
        ({"min": 4}, (4, 4, 4)),
        ({"min": 2, "max": 8}, (2, 8, 2)),
        ({"per_block": 3}, (3, 3, 3)),
        ({"per_block": 3, "max": 9}, (3, 9, 3)),
        ({"min": 4, "per_block": 2}, (4, 4, 2)),
    ]:
        stored = JobSpec.model_validate(spec(given).model_dump())
        assert sizes(spec(given).workers) == sizes(stored.workers) == expected
    assert "sharded" not in JobSpec(command="x").model_dump()["workers"]


@pytest.mark.parametrize(
    ("workers", "fields", "cause"),
    [
        ({"min": 3, "per_block": 2}, {}, r"min \(3\) must be a multiple of per_block \(2\), such as 2 or 4"),
        ({"min": 1, "per_block": 2}, {}, "such as 2$"),
        ({"min": 4, "max": 6}, {}, r"max \(6\) must be a multiple of per_block \(4, as min\)"),
        ({"min": 4, "per_block": 2}, {"elastic": False}, "one block of all its 4 workers"),
        ({"min": 2}, {"torchrun_env": False}, "torchrun's variables"),
        ({"min": 2}, {"command": None, "recipe": "image-classification"}, "a recipe does not shard"),
    ],
)
def test_what_cannot_be_whole_sharded_blocks_is_refused(workers, fields, cause):
    with pytest.raises(Invalid, match=cause):
        spec(workers, **fields)


def test_an_override_keeps_a_given_block_size_and_is_held_to_it():
    assert sizes(revised(spec({"min": 2}), {"workers": 3}).workers) == (3, 3, 3)
    assert sizes(revised(spec({"per_block": 2}), {"workers": 4}).workers) == (4, 4, 2)
    with pytest.raises(Invalid, match="multiple of per_block"):
        revised(spec({"per_block": 2}), {"workers": 3})


def test_a_check_has_up_to_two_blocks_of_the_real_size():
    assert sizes(spec({"min": 12, "max": 16, "per_block": 4}, check=True).size) == (4, 8, 4)
    assert sizes(spec({"min": 4}, check=True).size) == (4, 4, 4)
    assert sizes(spec({"min": 4, "max": 8}, check=True, elastic=False).size) == (4, 4, 4)


def test_a_search_tries_only_whole_blocks():
    def tried(workers, values):
        search = spec(workers, search={"metric": "loss", "space": {"workers.min": values}})
        return [sizes(trial.workers) for trial in space.check(search)]

    assert tried({"max": 8}, {"grid": [2, 4]}) == [(2, 8, 2), (4, 8, 4)]
    assert tried({"max": 8, "per_block": 2}, {"grid": [2, 4]}) == [(2, 8, 2), (4, 8, 2)]
    with pytest.raises(Invalid, match=r"min \(3\) must be a multiple"):
        tried({"max": 8, "per_block": 2}, {"grid": [2, 3]})
    with pytest.raises(Invalid, match=r"list the values of workers\.min"):
        tried({"max": 8, "per_block": 2}, {"integer": [2, 8]})
