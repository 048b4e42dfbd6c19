"""Searches through the REST API and the command line, on the scripted cluster."""

import csv
import io
import json
import shlex
import threading
from pathlib import Path
from unittest import mock

import pytest

from shoal.api.cli import commands
from shoal.service.tuning.protocol import Decisions
from shoal.specfile import read_spec
from tests.support.cluster import FakeDriver, scripted_service, settle
from tests.support.searches import finish, look, report, report_step, start_search, stop_early, trial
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


def open_page(api, service, path):
    api.post("/ui/sign-in", data={"token": service.admin_token}, headers={"Origin": "http://testserver"})
    return api.get(f"/ui/searches{path}").raise_for_status()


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
        (f"{LR}, trials: 501, repeats: 2", "2 repeats of 501 settings are over 1000 trials"),
        (f"{LR}, repeats: 2, target: 1", "cannot go with repeats"),
        ("space: {params.seed: {grid: [1, 2]}}, repeats: 2", "the space cannot vary it"),
    ],
)
def test_a_space_that_cannot_work_is_refused_with_the_cause(api, search, cause):
    reply = post(api, f"metric: accuracy, {search}")
    assert reply.status_code == 422
    assert cause in reply.json()["detail"]


def test_only_a_plain_grid_can_do_without_a_metric(api):
    assert "give a metric" in post(api, LR).json()["detail"]
    assert (
        "give a metric" in post(api, "space: {params.lr: {grid: [1, {uniform: [0.1, 1]}]}}").json()["detail"]
    )
    assert "target needs a metric" in post(api, "target: 1, space: {params.lr: {grid: [1]}}").json()["detail"]


def test_a_job_keeps_its_placeholders_and_its_workers_get_the_values(shoal, service, tmp_path, monkeypatch):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/train.py").touch()
    monkeypatch.chdir(tmp_path / "code")
    command = ["--", "python", "train.py", "--lr", "${params.lr}"]
    assert "did you mean params.lrr?" in shoal("run", "--set", "params.lrr=1", *command, status=1)
    first = json.loads(shoal("run", "--no-wait", "--json", "--set", "params.lr=1e-5", *command))
    shoal("clone", first["id"], "--set", "params.lr=a $(b)")
    settle(service)
    arguments = [shlex.split(work.spec.command)[2:] for work in service.runtime.work.values()]
    assert sorted(arguments) == [["--lr", "1e-05"], ["--lr", "a $(b)"]]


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
def test_tables_and_plots_give_each_nested_variable_a_column(shoal, api, service):
    nets = [{"kind": "mlp", "drop": {"grid": [0.25, 0.5]}}, {"kind": "<cnn>"}]
    search = {"metric": "accuracy", "mode": "max", "repeats": 2, "space": {"params.net": {"grid": nets}}}
    search_id = api.post("/v1/searches", json={"command": "x", "search": search}).json()["id"]
    mlp, cnn = {"params.net": {"kind": "mlp", "drop": 0.5}}, {"params.net": nets[1]}
    with mock.patch.object(FakeDriver, "decisions", return_value=Decisions({1: mlp, 2: cnn})):
        for number, accuracy in enumerate([0.5, 0.7, 0.2, 0.2], 1):
            finish(service, search_id, number, accuracy=accuracy)

    header, first, _, third, _ = [
        line.split() for line in shoal("searches", "show", search_id).splitlines()[2:7]
    ]
    assert header[-6:] == ["accuracy", "MEAN", "SPREAD", "params.seed", "params.net", "params.net.drop"]
    assert (first[6:], third[-2:]) == (["0.7", "0.6", "0.1414", "1", "mlp", "0.5"], ["<cnn>", "-"])
    rows = list(csv.DictReader(io.StringIO(shoal("searches", "export", search_id))))
    columns = ["accuracy mean", "params.seed", "params.net.drop"]
    assert [[row[name] for name in columns] for row in rows[::2]] == [["0.6", "1", "0.5"], ["0.2", "0", ""]]
    page = open_page(api, service, f"/{search_id}").text
    assert ("net.drop</span></th>" in page, "± 0.1414" in page, "<cnn>" in page) == (True, True, False)
    lines = open_page(api, service, f"/{search_id}/charts/settings").json()["data"]
    assert [line["y"] for line in lines[::3]] == [[0.75, -0.12, 0], [0.25, 0.75, 1]]


@pytest.mark.slow
def test_a_scripts_steps_are_shown_and_its_search_is_offered_as_a_model_once_it_ends(shoal, api, service):
    search_id = start_search(service, trials=1)
    report_step(service, search_id, 1, 1200, accuracy=0.5)

    def offers():
        text, page = shoal("searches", "show", search_id), open_page(api, service, f"/{search_id}").text
        assert ("step 1,200" in text, "step 1,200" in page) == (True, True)
        return f"shoal models register NAME {search_id}" in text, f'name="job" value="{search_id}"' in page

    assert offers() == (False, False)
    finish(service, search_id, 1)
    assert offers() == (True, True)


@pytest.mark.slow
def test_a_job_array_is_shown_without_ranks(shoal, api, service):
    search_id = start_search(
        service, metric=None, mode="min", trials=None, space={"env.FOLD": {"grid": ["a", "b"]}}
    )
    finish(service, search_id, 1, error="no file")
    finish(service, search_id, 2)
    table = shoal("searches", "show", search_id, "--follow", status=1).splitlines()
    assert table[2].split() == ["TRIAL", "JOB", "STATE", "WORKERS", "DONE", "env.FOLD"]
    assert "no best trial" in shoal("searches", "best", search_id, status=1)
    assert shoal("searches", "export", search_id).splitlines()[1].endswith(',"a"')
    for path in ("", f"/{search_id}"):
        assert "Only 1 of 2 trials succeeded" in open_page(api, service, path).text
    for chart in ("curves", "settings"):
        assert open_page(api, service, f"/{search_id}/charts/{chart}").json()["data"] == []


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
