"""Searches through the REST API and the command line, on the scripted cluster."""

import csv
import io
import json
import threading
from pathlib import Path

import pytest

from shoal.api.cli import commands
from shoal.specfile import read_spec
from tests.support.cluster import scripted_service, settle
from tests.support.searches import finish, look, report, start_search, stop_early, trial
from tests.support.served import served, store_checkpoint

EXAMPLE = Path(__file__).parents[3] / "examples/search/search.yaml"
LR = "space: {params.lr: {loguniform: [1e-4, 1]}}"


@pytest.fixture
def service(tmp_path):
    with scripted_service(tmp_path) as service:
        yield service


@pytest.fixture
def shoal(service, monkeypatch, capsys):
    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as exit:
            commands.run([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert exit.value.code == status, err
        return out or err

    with served(service) as url:
        monkeypatch.setenv("SHOAL_URL", url)
        monkeypatch.setenv("SHOAL_TOKEN", service.admin_token)
        yield run


def post(api, search, route="searches"):
    return api.post(f"/v1/{route}", content=f"recipe: image-classification\nsearch: {{{search}}}")


@pytest.mark.parametrize(
    ("search", "cause"),
    [
        ("space: {params.lrr: {choice: [1]}}", "params.lrr: unknown field; did you mean 'lr'?"),
        ("space: {sync.steps: {choice: [1]}}", "sync.steps: unknown field"),
        ("space: {retries.most: {choice: [1]}}", "retries has no fields"),
        ("space: {tenant: {choice: [other]}}", "tenant cannot vary"),
        ("space: {params: {choice: [{}]}, params.lr: {choice: [1]}}", "params.lr lies within params"),
        ("space: {params.optimizer: {choice: [sgd, adam]}}", 'not "adam"'),
        ("space: {params.depth: {uniform: [1, 4]}}", "params.depth: should be a whole number"),
        ("space: {params.lr: [0.1, 0.2]}", "give one of choice, grid"),
        ("space: {params.lr: {log_uniform: [1, 2]}}", "give one of choice, grid"),
        ("space: {params.lr: {uniform: [2, 1]}}", "the lower first"),
        ("space: {params.lr: {loguniform: [0, 1]}}", "above 0"),
        ("space: {params.lr: {grid: [1, 2]}}, trials: 1", "the grid has 2 points"),
        ("space: {params.lr: {grid: [1, 2]}}, trials: 3", "only 2 points"),
        ("space: {params.lr: {grid: [1, 2]}}, searcher: tpe", "tpe cannot cover a grid"),
        ("space: {workers.min: {integer: [1, 9]}}", "9 workers"),
        (f"{LR}, trials: 1001", "search.trials"),
    ],
)
def test_a_space_that_cannot_work_is_refused_with_the_cause(api, search, cause):
    reply = post(api, f"metric: accuracy, {search}")
    assert reply.status_code == 422
    assert cause in reply.json()["detail"]


def test_each_route_takes_its_own_kind_of_spec(api):
    assert "reports accuracy and loss" in post(api, f"metric: acc, {LR}").json()["detail"]
    assert "/v1/searches" in post(api, f"metric: loss, {LR}", "jobs").json()["detail"]
    assert "/v1/jobs" in api.post("/v1/searches", content="command: x").json()["detail"]
    reply = post(api, f"metric: loss, {LR}")
    assert reply.status_code == 201
    assert api.get(reply.headers["location"]).json()["trials_wanted"] == 16


def test_settings_reach_the_spec_and_leave_the_rest_of_their_section(service):
    space = {"sync.local_steps": [8], "workers.min": [2], "params.net.depth": [3], "env.MODE": ["fast"]}
    space = {name: {"grid": values} for name, values in space.items()}
    common = {"params": {"lr": 1}, "sync": {"block_rounds": 4}}
    spec = trial(service, start_search(service, common, trials=1, space=space), 1).spec
    assert (spec.sync.local_steps, spec.sync.block_rounds, spec.workers.max) == (8, 4, 2)
    assert (spec.params, spec.env) == ({"lr": 1, "net": {"depth": 3}}, {"MODE": "fast"})


def test_the_export_holds_no_formula(api, service):
    values = ["=1+1", " @SUM(A1)", '\t-2;"x"\n', -3, {"+": None}]
    search_id = start_search(service, trials=5, metric="-x", space={"params.note": {"choice": values}})
    finish(service, search_id, 4, **{"-x": -0.5})
    reply = api.get(f"/v1/searches/{search_id}/trials.csv")
    assert reply.headers["content-type"] == "text/csv; charset=utf-8"
    rows = list(csv.DictReader(io.StringIO(reply.content.decode("utf-8-sig"), newline="")))
    assert [row["params.note"] for row in rows] == ["-3", *(f"'{text}" for text in values[:3]), '{"+": null}']
    assert (rows[0]["rank"], rows[0]["'-x"]) == ("1", "-0.5")
    assert api.get(f"/v1/searches/{search_id}/leaderboard").json()["items"][0]["number"] == 4


@pytest.mark.slow
def test_the_example_is_submitted_steered_and_read_from_the_command_line(shoal, service):
    search_id = json.loads(shoal("submit", EXAMPLE, "--json"))["id"]
    settle(service)
    assert "Pausing" in shoal("searches", "pause", search_id)
    shoal("searches", "resume", search_id)
    assert "greater than 0" in shoal("searches", "extend", search_id, "--time-s", "-1", status=1)
    shoal("searches", "extend", search_id, "--trials", 20)
    finish(service, search_id, 1, accuracy=0.4)
    report(service, search_id, 2, 1, accuracy=0.5)
    store_checkpoint(service, trial(service, search_id, 2).id, "1-1", b"weights")
    stop_early(service, search_id, 2)
    shoal("searches", "cancel", search_id)
    best = look(service, search_id).best

    table = shoal("searches", "show", search_id, "--follow", status=3).splitlines()
    assert table[3].split()[:5] == ["1", "2", best.id, "stopped", "early"]
    assert table[-1].endswith(f"shoal download {best.id} --checkpoint 1-1")
    assert read_spec(shoal("searches", "best", search_id).encode()) == best.spec
    assert best.id in shoal("searches", "export", search_id).splitlines()[1]
    assert "/20" in shoal("searches", "list")


@pytest.mark.parametrize("route", ["/v1/searches", "/v1/jobs/dry-run"])
def test_even_a_short_search_is_checked_off_the_event_loop(api, monkeypatch, route):
    """Every value that it lists is checked, and meanwhile the loop has to answer other requests."""
    thread_names = []

    def watched_read(*arguments):
        thread_names.append(threading.current_thread().name)
        return read_spec(*arguments)

    monkeypatch.setattr("shoal.specfile.read_spec", watched_read)
    search = {"metric": "loss", "space": {"params.lr": {"choice": [1, 2]}}}
    assert api.post(route, json={"command": "x", "search": search}).is_success
    assert thread_names == ["AnyIO worker thread"]
