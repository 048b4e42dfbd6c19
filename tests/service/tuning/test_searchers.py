"""Tune's searchers, as a driver sets them up and rebuilds them."""

from collections import Counter
from statistics import median

import pytest

from shoal.search_spec import Search
from shoal.service.tuning.protocol import TrialRecord

pytestmark = pytest.mark.slow

EVERY_KIND = {
    "a/b": {"choice": [{"grid_search": [1]}, None]},
    "rate": {"loguniform": [1e-6, 1]},
    "share": {"uniform": [2, 3]},
    "depth": {"integer": [1, 3]},
}


def searcher_after(search, trials):
    """The searcher of a new driver that is sent these trials."""
    from shoal.service.tuning.searchers import searcher_for  # Tune takes seconds to import.

    searcher = searcher_for(search, [trial.settings for trial in trials])
    for trial in trials:
        if trial.over:
            searcher.learn(trial)
    return searcher


def goal(space, **fields):
    return Search(**{"metric": "score", "mode": "max", "space": space} | fields)


def propose(searcher, count, after=0):
    return [searcher.propose(after + number) for number in range(1, count + 1)]


def ended(settings, value=lambda point: None):
    return [TrialRecord(number, one, [], value(one), True) for number, one in enumerate(settings, 1)]


@pytest.mark.parametrize("searcher", ["random", "tpe"])
def test_draws_cover_each_kind_of_dimension(searcher):
    points = propose(searcher_after(goal(EVERY_KIND, searcher=searcher), []), 100)
    assert {str(point["a/b"]) for point in points} == {"{'grid_search': [1]}", "None"}
    assert {point["depth"] for point in points} == {1, 2, 3}
    assert all(2 <= point["share"] <= 3 for point in points)
    assert 1e-4 < median(point["rate"] for point in points) < 1e-2


def test_a_rebuilt_searcher_goes_on_across_the_grid_where_the_last_left_off():
    search = goal({"a": {"grid": [1, 2, 3]}, "b": {"grid": ["x", "y"]}, "c": {"uniform": [0, 1]}}, trials=12)
    points = propose(searcher_after(search, []), 12)
    assert list(Counter((point["a"], point["b"]) for point in points).values()) == [2] * 6
    assert len({point["c"] for point in points}) == 12
    assert propose(searcher_after(search, ended(points[:5])), 7, after=5) == points[5:]


@pytest.mark.parametrize("rebuilt", [True, False])
@pytest.mark.parametrize(("mode", "best"), [("max", 3), ("min", 2)])
def test_tpe_learns_from_its_own_trials_and_from_stored_ones(mode, best, rebuilt):
    search = goal(EVERY_KIND, searcher="tpe", mode=mode)
    searcher = searcher_after(search, [])
    history = ended(propose(searcher, 40), lambda point: point["share"] if point["rate"] < 0.3 else None)
    for trial in history:
        searcher.learn(trial)
    searcher = searcher_after(search, history) if rebuilt else searcher
    assert median(abs(point["share"] - best) for point in propose(searcher, 9, after=40)) < 0.25


FINITE = {"act": {"choice": [0, False, [1], 0]}, "depth": {"integer": [1, 4]}}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("restart_every", [1, 5, 100])
@pytest.mark.parametrize(
    ("searcher", "space", "points"),
    [("random", FINITE, 12), ("tpe", FINITE, 12), ("random", FINITE | {"wide": {"grid": [1, 2]}}, 24)],
)
def test_a_finite_space_is_covered_before_any_point_is_repeated(searcher, space, points, restart_every, seed):
    search, trials = goal(space, searcher=searcher, seed=seed, trials=2 * points), []
    for made in range(2 * points):
        if made % restart_every == 0:
            proposer = searcher_after(search, trials)
        settings = proposer.propose(made + 1)
        trials.append(TrialRecord(made + 1, settings, [], settings["depth"], over=made % 4 > 0))
        if trials[-1].over:
            proposer.learn(trials[-1])
    tried = [str(trial.settings) for trial in trials]
    assert len(set(tried[:points])) == len(set(tried[points:])) == points


def test_the_seed_fixes_the_order_of_a_finite_space_across_a_restart():
    search = goal(FINITE)
    points = propose(searcher_after(search, []), 12)
    assert str(propose(searcher_after(search, ended(points[:7])), 5, after=7)) == str(points[7:])


@pytest.mark.parametrize("rebuilt", [True, False])
@pytest.mark.parametrize("mode", ["min", "max"])
def test_tpe_avoids_settings_that_diverged(mode, rebuilt):
    search = goal({"rate": {"uniform": [0, 1]}}, searcher="tpe", mode=mode)
    searcher, history = searcher_after(search, []), []
    for number in range(1, 51):
        searcher = searcher_after(search, history) if rebuilt else searcher
        settings = searcher.propose(number)
        diverged = settings["rate"] > 0.3
        value = None if diverged else search.score(-abs(settings["rate"] - 0.15))
        history.append(TrialRecord(number, settings, [], value, True, diverged))
        searcher.learn(history[-1])
    assert sum(trial.diverged for trial in history[20:]) < 12


def test_a_search_that_began_under_an_earlier_release_goes_on_in_the_same_order():
    space = {
        "a": {"grid": [1, 2]},
        "b": {"integer": [1, 9]},
        "c": {"grid": ["x", "y"]},
        "d": {"choice": [7, 8, 9]},
    }
    points = propose(searcher_after(goal(space, trials=8), []), 5)
    assert ["".join(map(str, point.values())) for point in points] == ["18x8", "25x7", "13y7", "21y7", "12x9"]


ARCHITECTURES = {
    "net": {
        "choice": [
            {"kind": "mlp", "widths": [8, {"integer": [1, 64]}]},
            {"kind": "vit", "drop": {"choice": [0, {"loguniform": [0.01, 0.5]}]}},
        ]
    },
    "momentum": {"uniform": [0, 1], "when": {"optimizer": "sgd"}},
    "optimizer": {"choice": ["sgd", "adam"]},
}


@pytest.mark.parametrize("searcher", ["random", "tpe"])
def test_a_variable_is_drawn_only_under_its_own_choice(searcher):
    points = propose(searcher_after(goal(ARCHITECTURES, searcher=searcher, nested=True), []), 60)
    assert {(point["optimizer"], "momentum" in point) for point in points} == {("sgd", True), ("adam", False)}
    nets = [point["net"] for point in points]
    assert {tuple(net) for net in nets} == {("kind", "widths"), ("kind", "drop")}
    widths = {tuple(net["widths"]) for net in nets if "widths" in net}
    assert len(widths) > 10
    assert all(first == 8 and second in range(1, 65) for first, second in widths)
    assert {net["drop"] and 0.01 <= net["drop"] <= 0.5 for net in nets if "drop" in net} == {0, True}
    assert len(set(map(str, points))) == len(points)


@pytest.mark.parametrize("rebuilt", [True, False])
def test_tpe_learns_a_choice_and_the_variable_inside_it(rebuilt):
    search = goal(ARCHITECTURES, searcher="tpe", nested=True)
    searcher = searcher_after(search, [])
    history = ended(propose(searcher, 60), lambda point: point["net"].get("widths", [0])[-1])
    for trial in history:
        searcher.learn(trial)
    searcher = searcher_after(search, history) if rebuilt else searcher
    assert median(point["net"].get("widths", [0])[-1] for point in propose(searcher, 9, after=60)) > 48


@pytest.mark.parametrize(("searcher", "kind"), [("random", "choice"), ("tpe", "choice"), ("random", "grid")])
def test_a_finite_space_with_conditions_is_covered_before_any_point_is_repeated(searcher, kind):
    space = {
        "depth": {kind: [1, 2, 3]},
        "skip": {kind: ["add", {"every": {kind: [1, 2]}}], "when": {"depth": [2, 3]}},
    }
    search, trials = goal(space, searcher=searcher, nested=True, trials=7), []
    for number in range(1, 8):
        trials.append(TrialRecord(number, searcher_after(search, trials).propose(number), [], 1, over=True))
    skips = ["add", {"every": 1}, {"every": 2}]
    expected = [{"depth": 1}, *({"depth": depth, "skip": skip} for depth in (2, 3) for skip in skips)]
    assert sorted(str(trial.settings) for trial in trials) == sorted(map(str, expected))
