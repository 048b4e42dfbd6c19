"""Tune's searchers and schedulers, as a driver sets them up and rebuilds them. No cluster is needed."""

import math
from collections import Counter
from statistics import median

import pytest

from shoal.search_spec import Search
from shoal.service.tuning.protocol import Result, TrialRecord

pytestmark = pytest.mark.slow

EVERY_KIND = {
    "a/b": {"choice": [{"grid_search": [1]}, None]},
    "rate": {"loguniform": [1e-6, 1]},
    "share": {"uniform": [2, 3]},
    "depth": {"integer": [1, 3]},
}


@pytest.fixture(scope="module")
def searchers():
    from shoal.service.tuning import searchers

    return searchers


def goal(space, **fields):
    return Search(**{"metric": "score", "mode": "max", "space": space} | fields)


def propose(searcher, count, after=0):
    return [searcher.propose(after + number) for number in range(1, count + 1)]


def ended(settings, value=lambda point: None):
    return [TrialRecord(number, one, [], value(one), True) for number, one in enumerate(settings, 1)]


@pytest.mark.parametrize("searcher", ["random", "tpe"])
def test_draws_cover_each_kind_of_dimension(searchers, searcher):
    points = propose(searchers.searcher_for(goal(EVERY_KIND, searcher=searcher), []), 100)
    assert {str(point["a/b"]) for point in points} == {"{'grid_search': [1]}", "None"}
    assert {point["depth"] for point in points} == {1, 2, 3}
    assert all(2 <= point["share"] <= 3 for point in points)
    assert 1e-4 < median(point["rate"] for point in points) < 1e-2


def test_a_rebuilt_searcher_goes_on_across_the_grid_where_the_last_left_off(searchers):
    search = goal({"a": {"grid": [1, 2, 3]}, "b": {"grid": ["x", "y"]}, "c": {"uniform": [0, 1]}}, trials=12)
    points = propose(searchers.searcher_for(search, []), 12)
    assert list(Counter((point["a"], point["b"]) for point in points).values()) == [2] * 6
    assert len({point["c"] for point in points}) == 12
    assert propose(searchers.searcher_for(search, ended(points[:5])), 7, after=5) == points[5:]


@pytest.mark.parametrize("rebuilt", [True, False])
@pytest.mark.parametrize(("mode", "best"), [("max", 3), ("min", 2)])
def test_tpe_learns_from_its_own_trials_and_from_stored_ones(searchers, mode, best, rebuilt):
    search = goal(EVERY_KIND, searcher="tpe", mode=mode)
    searcher = searchers.searcher_for(search, [])
    history = ended(propose(searcher, 40), lambda point: point["share"] if point["rate"] < 0.3 else None)
    for trial in history:
        searcher.learn(trial)
    searcher = searchers.searcher_for(search, history) if rebuilt else searcher
    assert median(abs(point["share"] - best) for point in propose(searcher, 9, after=40)) < 0.25


@pytest.mark.parametrize(
    ("rule", "stops"), [("asha", {2: 1, 4: 1, 5: 4}), ("median", {4: 1, 5: 4}), ("none", {})]
)
def test_a_rebuilt_referee_comes_to_the_same_verdicts(searchers, rule, stops):
    search = goal(EVERY_KIND, early_stopping=rule)
    curves = [[5, 6, 7, 30, 31], [4, 5, 6, 29, 30], [6, 7, 8, 31, 32], [1, 1, 1, 1, 1], [9, 9, 9, 9, 9]]
    referee, stored = searchers.Referee(search, []), []
    for number, curve in enumerate(curves, 1):
        results = [Result(10 * number + at, at, 100 * at, value) for at, value in enumerate(curve, 1)]
        stored.append(TrialRecord(number, {}, results, curve[-1], True))
        for result in results:
            referee.lets_pass(number, result)
    assert {number: result.periods for number, result in referee.stops.items()} == stops
    assert searchers.Referee(search, stored[::-1]).stops == referee.stops


def judge(searchers, search, curves):
    """The period at which each trial is stopped. A rebuilt referee must agree."""
    referee, stored = searchers.Referee(search, []), []
    for number, curve in enumerate(curves, 1):
        results = [Result(100 * number + at, at, at, value) for at, value in enumerate(curve, 1)]
        stored.append(TrialRecord(number, {}, results, None, True))
        for result in results:
            referee.lets_pass(number, result)
    assert searchers.Referee(search, stored).stops == referee.stops
    return {number: result.periods for number, result in referee.stops.items()}


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize(
    ("rule", "stops"),
    [("asha", {1: 1, 3: 3, 4: 4, 7: 1}), ("median", {1: 1, 3: 2, 4: 4, 5: 2, 7: 1}), ("none", {})],
)
def test_a_value_that_is_not_finite_is_poor_and_spoils_no_other_verdict(searchers, rule, stops, mode, bad):
    search = goal(EVERY_KIND, early_stopping=rule, mode=mode)
    poor = search.score(-9)
    curves = [[bad] * 4, [1] * 4, [1, bad, bad, bad], [1, 1, 1, bad], [1, bad, 1, 1], [1] * 4, [poor] * 4]
    assert judge(searchers, search, curves) == stops


FINITE = {"act": {"choice": [0, False, [1], 0]}, "depth": {"integer": [1, 4]}}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("restart_every", [1, 5, 100])
@pytest.mark.parametrize(
    ("searcher", "space", "points"),
    [("random", FINITE, 12), ("tpe", FINITE, 12), ("random", FINITE | {"wide": {"grid": [1, 2]}}, 24)],
)
def test_a_finite_space_is_covered_before_any_point_is_repeated(
    searchers, searcher, space, points, restart_every, seed
):
    search, trials = goal(space, searcher=searcher, seed=seed, trials=2 * points), []
    for made in range(2 * points):
        if made % restart_every == 0:
            proposer = searchers.searcher_for(search, trials)
        settings = proposer.propose(made + 1)
        trials.append(TrialRecord(made + 1, settings, [], settings["depth"], over=made % 4 > 0))
        if trials[-1].over:
            proposer.learn(trials[-1])
    tried = [str(trial.settings) for trial in trials]
    assert len(set(tried[:points])) == len(set(tried[points:])) == points


def test_the_seed_fixes_the_order_of_a_finite_space_across_a_restart(searchers):
    search = goal(FINITE)
    points = propose(searchers.searcher_for(search, []), 12)
    assert str(propose(searchers.searcher_for(search, ended(points[:7])), 5, after=7)) == str(points[7:])


@pytest.mark.parametrize("rebuilt", [True, False])
@pytest.mark.parametrize("mode", ["min", "max"])
def test_tpe_avoids_settings_that_diverged(searchers, mode, rebuilt):
    search = goal({"rate": {"uniform": [0, 1]}}, searcher="tpe", mode=mode)
    searcher, history = searchers.searcher_for(search, []), []
    for number in range(1, 51):
        searcher = searchers.searcher_for(search, history) if rebuilt else searcher
        settings = searcher.propose(number)
        diverged = settings["rate"] > 0.3
        value = None if diverged else search.score(-abs(settings["rate"] - 0.15))
        history.append(TrialRecord(number, settings, [], value, True, diverged))
        searcher.learn(history[-1])
    assert sum(trial.diverged for trial in history[20:]) < 12
