"""The tables of trials and models have none of the faults that their pages are tested for."""

import re

from tests.support.cluster import FakeCluster
from tests.support.results import LONG, LONG_METRIC, close_models, close_search, register_weights
from tests.support.searches import start_search


def rows(text):
    return [re.split(r"  +", line) for line in text.splitlines()]


def test_a_leaderboard_tells_close_values_apart_and_says_why_a_trial_has_none(shoal, service):
    service.runtime.nodes |= FakeCluster(nodes=3).nodes
    shown = shoal("searches", "show", close_search(service)).out
    headers, *trials = rows(shown.split("\n\n")[1])
    columns = dict(zip(headers, zip(*trials, strict=True), strict=True))
    assert columns[LONG_METRIC] == ("0.99999", "0.99995", "0.4", "-", "-")
    assert columns["STATE"] == ("succeeded", "succeeded", "stopped early", "diverged", "no value")
    assert (columns["params.beta2"][:2], columns["params.tag"][:2]) == (
        ("0.99995", "0.99999"),
        ("0.05", '"0.05"'),
    )
    assert re.search(r"Trial 3: .* It diverged: .* is NaN.*\nTrial 5: .* It never reported", shown)
    assert "These trials diverged, and have no rank: 3 (" in shown


def test_the_list_of_searches_has_their_owners_and_says_when_it_is_cut_short(shoal, service):
    for _ in range(2):
        start_search(service)
    whole, cut = shoal("searches", "list", "--limit", 2), shoal("searches", "list", "--limit", 1)
    assert [row[3] for row in rows(cut.out)] == ["OWNER", "admin"]
    assert (whole.err, "raise --limit" in cut.err) == ("", True)


def test_models_that_differ_little_look_different(shoal, service):
    close_models(service)
    assert re.findall(r"val_accuracy ([\d.]+)", shoal("models").out) == ["0.5", "0.99999", "0.99995"]
    for name, loss in {"one": 0.123451, "other": 0.123452}.items():
        register_weights(service, name, {"loss": loss}, command=f"python {LONG}/{LONG}.py --{name}")
    table = {name: values for name, *values in rows(shoal("models", "compare", "one", "other").out)}
    assert table["metrics.loss"] == ["0.123451", "0.123452"]
    assert [command.split()[-1] for command in table["command"]] == ["--one", "--other"]
