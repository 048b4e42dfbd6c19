"""What a search's space may hold."""

import pytest

from shoal.errors import Invalid
from shoal.service.searches import space
from shoal.specfile import read_spec


def search_over(dimensions):
    return read_spec(f"command: x\nsearch: {{metric: loss, space: {{{dimensions}}}}}".encode())


@pytest.mark.parametrize(
    ("values", "place"),
    [
        (
            "grid: [{name: sgd, decay: {loguniform: [1e-5, 1]}}, {name: adam}]",
            "params.x.decay is a loguniform",
        ),
        ("choice: [0, {uniform: [0.9, 0.5]}]", "params.x is a uniform"),
        ("choice: [[8, {integer: [8, 64]}]]", "params.x[1] is a"),
        ("choice: [{net: {act: {choice: [relu, gelu]}}}]", "params.x.net.act is a choice"),
        ("choice: [{size: {grid: [1, 2]}}, {size: 3}]", "params.x.size is a grid"),
    ],
)
def test_a_distribution_inside_a_listed_value_is_refused_with_its_place(values, place):
    with pytest.raises(Invalid, match="inside a listed value") as caught:
        space.check(search_over(f"params.x: {{{values}}}"))
    assert place in str(caught.value)


@pytest.mark.parametrize(
    "values",
    [
        "[{uniform: true}, {choice: greedy}, {integer: [1, 2, 3]}]",
        "[{uniform: [0, 1], gain: 2}]",
        "[{grid: [4, 4]}, {grid: [8, 8]}]",
        "[{grid: [4, 8]}, {grid: [8, 16]}]",
        "[{init: {uniform: [-1, 1]}}, {init: {normal: [0, 1]}}]",
    ],
)
def test_a_mapping_that_only_resembles_a_distribution_is_a_plain_value(values):
    spec = search_over(f"params.x: {{choice: {values}}}")
    (last,) = space.check(spec)
    assert last.params["x"] == spec.search.space["params.x"].values[-1]


def test_a_mapping_that_looks_like_a_distribution_can_be_given_as_the_refusal_advises():
    with pytest.raises(Invalid, match=r"under the key params\.init\.uniform"):
        space.check(search_over("params.init: {choice: [{uniform: [-1, 1]}]}"))
    (trial,) = space.check(search_over("params.init.uniform: {choice: [[-1, 1]]}"))
    assert trial.params == {"init": {"uniform": [-1, 1]}}


def test_compression_is_compared_at_the_default_periods_if_no_period_is_given():
    spec = space.with_defaults(search_over("sync.compression: {grid: [none, bf16]}"))
    for compression in ("none", "bf16"):
        sync = space.trial_spec(spec, {"sync.compression": compression}).sync
        assert (sync.local_steps, sync.block_rounds, sync.compression) == (2, 4, compression)


@pytest.mark.parametrize(("compressions", "block_rounds"), [(["none", "bf16"], 1), (["topk", "bf16"], 4)])
def test_one_local_step_is_exact_unless_every_trial_is_compressed(compressions, block_rounds):
    spec = search_over(f"sync.local_steps: {{grid: [1, 4]}}, sync.compression: {{grid: {compressions}}}")
    space.check(spec)
    settings = {"sync.local_steps": 1, "sync.compression": compressions[0]}
    assert space.trial_spec(space.with_defaults(spec), settings).sync.block_rounds == block_rounds
