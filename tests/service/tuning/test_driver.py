"""Tune's controller, as a driver runs it and rebuilds it. No cluster is needed."""

import math
from dataclasses import replace
from statistics import median

import pytest

from shoal.search_spec import Search
from shoal.service.tuning.protocol import Decisions, Result, SearchUpdate, TrialRecord

pytestmark = pytest.mark.slow


def goal(**fields):
    return Search(**{"metric": "score", "mode": "max", "space": {"rate": {"uniform": [0, 1]}}} | fields)


def start(search, trials=(), max_open_trials=1):
    """A new driver's experiment, and its first decisions."""
    from shoal.service.tuning.driver import Experiment  # Tune takes seconds to import.

    first = SearchUpdate(search, max_open_trials, list(trials))
    experiment = Experiment(first)
    return experiment, experiment.decide(first)


def stopped_at(search, curves):
    """Runs a trial for each curve in turn, and returns the period at which each stopped one was stopped.

    A driver that is rebuilt from the stored trials must agree.
    """
    (experiment, _), stops, stored = start(search), {}, []
    for number, curve in enumerate(curves, 1):
        results = [Result(100 * number + at, at, at, value) for at, value in enumerate(curve, 1)]
        for count in range(1, len(results) + 1):
            trial = TrialRecord(number, {}, results[:count], None, over=count == len(results))
            stops |= experiment.decide(SearchUpdate(search, 1, [trial])).stops
        stored.append(trial)
    assert start(search, stored[::-1])[1].stops == stops
    return {number: result.periods for number, result in stops.items()}


@pytest.mark.parametrize(
    ("rule", "stops"), [("asha", {2: 1, 4: 1, 5: 4}), ("median", {4: 1, 5: 4}), ("none", {})]
)
def test_a_rebuilt_driver_comes_to_the_same_verdicts(rule, stops):
    curves = [[5, 6, 7, 30, 31], [4, 5, 6, 29, 30], [6, 7, 8, 31, 32], [1, 1, 1, 1, 1], [9, 9, 9, 9, 9]]
    assert stopped_at(goal(early_stopping=rule), curves) == stops


def test_the_median_counts_a_trials_last_result_once():
    """The first three trials have a mean of 3. With their last results counted twice it would be 4."""
    assert stopped_at(goal(early_stopping="median"), [[0, 6]] * 3 + [[3.5, 3.5], [2.5, 2.5]]) == {5: 2}


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize(
    ("rule", "stops"),
    [("asha", {1: 1, 3: 3, 4: 4, 7: 1}), ("median", {1: 1, 3: 2, 4: 4, 5: 2, 7: 1}), ("none", {})],
)
def test_a_value_that_is_not_finite_is_poor_and_spoils_no_other_verdict(rule, stops, mode, bad):
    search = goal(early_stopping=rule, mode=mode)
    poor = search.score(-9)
    curves = [[bad] * 4, [1] * 4, [1, bad, bad, bad], [1, 1, 1, bad], [1, bad, 1, 1], [1] * 4, [poor] * 4]
    assert stopped_at(search, curves) == stops


def test_a_result_is_judged_once_however_often_it_is_sent():
    search, trial = goal(), TrialRecord(1, {}, [Result(1, 1, 100, 0.5)], 0.5, over=False)
    experiment, first = start(search, [trial])
    assert first == Decisions(passed={1: 1})
    assert experiment.decide(SearchUpdate(search, 1, [trial])) == Decisions()


def test_trials_are_proposed_as_there_is_room_up_to_the_number_wanted():
    search = goal(trials=5)
    experiment, first = start(search, max_open_trials=3)
    assert list(first.proposals) == [1, 2, 3]

    def proposed(max_open_trials, *trials, search=search):
        return list(experiment.decide(SearchUpdate(search, max_open_trials, list(trials))).proposals)

    assert proposed(1, TrialRecord(1, {}, [], None, over=True)) == []
    assert proposed(2, TrialRecord(2, {}, [Result(1, 1, 100, math.nan)], None, over=False)) == [4]
    assert proposed(9) == [5]
    assert proposed(9, search=goal(trials=7)) == [6, 7]


@pytest.mark.parametrize("rebuilt", [True, False])
def test_the_searcher_learns_the_value_that_ranks_a_trial_and_not_its_last_result(rebuilt):
    search, stored = goal(searcher="tpe", trials=40, early_stopping="none"), []
    experiment, decisions = start(search, max_open_trials=30)
    for number, settings in decisions.proposals.items():
        last = Result(number, 1, 100, -settings["rate"])
        stored.append(TrialRecord(number, settings, [last], settings["rate"], over=True))
    if rebuilt:
        _, decisions = start(search, stored, max_open_trials=10)
    else:
        experiment.decide(SearchUpdate(search, 30, [replace(trial, over=False) for trial in stored]))
        decisions = experiment.decide(SearchUpdate(search, 10, stored))
    assert median(settings["rate"] for settings in decisions.proposals.values()) > 0.75
