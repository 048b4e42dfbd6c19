"""What a search's space may hold."""

import pytest

from shoal.errors import Invalid
from shoal.search_space import Space
from shoal.service.searches import space
from shoal.specfile import read_spec, revised


def search_over(dimensions, job="command: x"):
    return read_spec(f"{job}\nsearch: {{metric: loss, space: {{{dimensions}}}}}".encode())


def trial_params(dimensions, job="command: x"):
    """The parameters of the trial at each point of the space's grid."""
    spec = space.with_defaults(search_over(dimensions, job))
    space.check(spec)
    points = Space(spec.search)
    found = [space.trial_spec(spec, points.settings(point)).params for point in points.grid(100)]
    assert len(found) == spec.search.trial_count
    return sorted(found, key=str)


def test_a_grid_inside_a_grid_adds_points_only_under_its_own_value():
    optimizers = "params.opt: {grid: [{name: sgd, momentum: {grid: [0, 0.9]}}, {name: adam}]}"
    assert [one["opt"] for one in trial_params(optimizers)] == [
        {"name": "adam"},
        {"name": "sgd", "momentum": 0.9},
        {"name": "sgd", "momentum": 0},
    ]


def test_a_key_whose_condition_is_not_met_keeps_the_specs_own_value():
    dimensions = "params.heads: {grid: [2, 4], when: {params.net: [vit]}}, params.net: {grid: [cnn, vit]}"
    found = trial_params(dimensions, "command: x ${params.heads}\nparams: {heads: 0}")
    assert [(one["net"], one["heads"]) for one in found] == [("cnn", 0), ("vit", 2), ("vit", 4)]


@pytest.mark.parametrize(
    ("dimensions", "cause"),
    [
        ("params.x: {choice: [0, {uniform: [0.9, 0.5]}]}", "params.x: give two bounds, the lower first"),
        ("params.x: {choice: [[8, {integer: [0.5, 2]}]]}", r"params.x\[1\]: .* integer.*nested: false"),
        ("params.x: {choice: [{size: {grid: [1, 2]}}]}", "x.size is a grid, but exists only for some draws"),
        ("params.x: {choice: [{a: {choice: [1], when: {b: 1}}}]}", "`when` belongs to a key"),
        ("params.x: {choice: [1], when: {y: 1}}, params.y: {choice: [1]}", "names y, not one of: params.y"),
        (
            "params.x: {choice: [1], when: {params.y: 3}}, params.y: {integer: [1, 2]}",
            "to be 3, which is not",
        ),
        ("params.x: {choice: [1], when: {params.y: 1}}, params.y: {uniform: [1, 2]}", "it is continuous"),
        ("params.x: {choice: [1], when: {params.x: 1}}", "depends on itself"),
        (
            "params.a: {choice: [1, 2]}, params.b: {choice: [1], when: {params.a: 1}}, "
            "params.c: {choice: [1], when: {params.a: 2, params.b: 1}}",
            "no trial can meet all the conditions of params.c",
        ),
        ("workers: {choice: [{min: {uniform: [1, 2]}}]}", "workers.min: should be a whole number"),
        (f"params.x: {{choice: [[{', '.join(['{uniform: [0, 1]}'] * 200)}]]}}", "over 200 distributions"),
        (", ".join(f"params.k{n}: {{grid: [1, 2]}}" for n in range(50)), "the grid has over 1000 points"),
    ],
    ids=lambda text: text[:40],
)
def test_nesting_and_conditions_that_make_no_sense_are_refused(dimensions, cause):
    with pytest.raises(Invalid, match=cause):
        space.check(search_over(dimensions))


def test_a_key_that_lacks_its_params_is_spelled_out():
    with pytest.raises(Invalid, match=r"write params\.lr"):
        space.check(search_over("lr: {choice: [1, 2]}", "command: x ${params.lr}"))


def test_a_placeholder_that_some_choices_lack_needs_a_default():
    dimensions = "params.opt: {choice: [{name: adam}, {name: sgd, decay: {uniform: [0, 1]}}, {name: lion}]}"
    with pytest.raises(Invalid, match=r"params.opt.decay\} has no value.*:-DEFAULT"):
        space.check(search_over(dimensions, "command: x ${params.opt.decay}"))
    assert space.check(search_over(dimensions, "command: x ${params.opt.decay:-0}"))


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


def test_a_search_that_was_stored_before_there_was_nesting_gives_its_script_the_mapping():
    stored = search_over("params.init: {choice: [{uniform: [-1, 1]}]}")
    points = Space(stored.search)
    assert points.settings(points.point(lambda _: 0)) == {"params.init": {"uniform": [-1, 1]}}
    (trial,) = space.check(revised(stored, {"search.nested": False}))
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
