"""How `after` and `inputs` are read."""

import json

import pytest

from shoal.errors import Invalid
from shoal.specfile import read_spec


def read(text):
    return read_spec(f"command: python train.py\n{text}".encode())


def test_the_short_forms_mean_the_long_ones_and_an_input_implies_after():
    spec = read("after: j1\ninputs: {données.v2: j2, 2024: j1}")
    assert spec == read("after: [j1]\ninputs: {données.v2: {job: j2}, '2024': {job: j1}}")
    assert spec.parents == ["j1", "j2"]
    assert not {"after", "inputs"} & read("").model_dump().keys()


@pytest.mark.parametrize("name", ["", ".", "..", "../a", "a/b", "/a", "a\\b", "-a", "a\n", "a" * 61])
def test_an_input_s_name_is_one_plain_folder(name):
    with pytest.raises(Invalid, match=r"cannot name a folder in \./inputs"):
        read(f"inputs: {json.dumps({name: 'j1'})}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("inputs:\n  data:\n  # job: j1", "inputs.data: names no job"),
        ("inputs: {data: {jobs: j1}}", "inputs.data.jobs: unknown field; did you mean 'job'"),
        ("inputs: {data: [j1]}", "inputs.data: should be a mapping, .*; its fields are job"),
        ("after: ['']", "after.*at least 1 character"),
    ],
)
def test_a_parent_that_is_not_named_is_an_error(text, message):
    with pytest.raises(Invalid, match=message):
        read(text)
