"""What the form makes of a search's fields, and what a copy keeps."""

import html
import re

import pytest

from shoal.service.jobs import jobs
from shoal.service.searches import searches
from tests.api.web.test_pages import faults
from tests.support.cluster import settle, submit
from tests.support.searches import search_spec

pytestmark = pytest.mark.slow

SEARCH = {"kind": "search", "command": "python train.py", "search.metric": "loss", "search.mode": "min"}
ODD_TEXTS = [
    "1e3",
    "007",
    "tRue",
    "nUll",
    "0o17",
    "0x1F",
    "1_000",
    ".iNf",
    " 1",
    "a\nb\n",
    "",
    "a, b",
    "é: #",
    "\xa01",
]


def variable(index=0, field="params.lr", kind="choice", values="0.1, 0.2", when=""):
    parts = {"field": field, "kind": kind, "values": values, "when": when}
    return {f"variable.{index}.{name}": text for name, text in parts.items()}


def as_a_browser_would_send(page):
    sent = re.findall(r'<input id="([\w.]+)"[^>]* value="([^"]*)"', page)
    sent += re.findall(r'<input type="radio" name="(\w+)" value="(\w+)" checked', page)
    sent += re.findall(r'<textarea id="(\w+)"[^>]*>\n(.*?)</textarea>', page, re.DOTALL)
    for name, options in re.findall(r'<select id="([\w.]+)"(.*?)</select>', page, re.DOTALL):
        sent += [(name, value) for value in re.findall(r'value="([^"]*)" selected', options)]
    return {name: html.unescape(value).replace("\n", "\r\n") for name, value in sent}


def test_each_error_of_a_search_is_beside_its_field(pages, service, admin):
    for typed, field, cause in [
        (variable(values=""), "variable.0.values", "Give its values"),
        (variable(values="[1, 2"), "variable.0.values", "cannot be read"),
        (variable(field=""), "variable.0.field", "Name a field"),
        (variable(7), "variable.7.field", "varied twice"),
        (variable(field="lr"), "variable.0.field", "unknown field"),
        (variable(field="tenant"), "variable.0.field", "cannot vary"),
        (variable(1, "params.lr2", "loguniform", "0, 1"), "variable.1.values", "above 0"),
        (variable(kind="integer", values="1, many"), "variable.0.values", "whole number"),
        (variable(1, "retries", values="1, -1"), "variable.1.values", "greater than or equal to 0"),
        (variable(when="sgd"), "variable.0.when", "no value"),
        (variable(1, "params.decay", when="params.lr: 7"), "variable.1.when", "not one of its listed"),
        ({"search.metric": ""}, "search.metric", "Give a metric"),
        ({"search.mode": ""}, "search.mode", "lower or a higher loss"),
        ({"search.worker_hours": "0"}, "search.worker_hours", "greater than 0"),
        ({"search.repeats": "2", "search.target": "1"}, "search.target", "lucky seed"),
        (variable(kind="grid") | {"search.searcher": "tpe"}, "search.searcher", "cannot cover a grid"),
        (variable(kind="grid") | {"search.trials": "1"}, "search.trials", "has 2 points"),
        ({"rest": "search: {sed: 1}"}, "rest", "did you mean 'seed'"),
    ]:
        reply = pages.post("/submit", data=(sent := SEARCH | variable() | typed))
        assert (reply.status_code, list(faults(reply))) == (422, [field]), typed
        assert cause in faults(reply)[field]
        kept = as_a_browser_would_send(reply.text)
        assert {name: kept[name] for name in sent} == sent
    assert "Give at least one variable." in pages.post("/submit", data=SEARCH).text
    assert searches.list_searches(service, admin).items == []


@pytest.mark.parametrize(
    ("field", "typed", "values"),
    [
        ("params.x", "1e-3, two, '3',", [0.001, "two", "3"]),
        ("params.x", "[1, 2]", [1, 2]),
        ("params.x", "[64, 64], [128]", [[64, 64], [128]]),
        ("env.CUDA", "11.10, 12", ["11.10", "12"]),
    ],
)
def test_values_are_read_as_in_a_file(pages, service, admin, field, typed, values):
    pages.post("/submit", data=SEARCH | variable(field=field, values=typed))
    [search] = searches.list_searches(service, admin).items
    assert search.spec.search.space[field].choice == values


def test_the_fields_of_a_search_are_ignored_for_one_job(pages, service, admin):
    pages.post("/submit", data=SEARCH | variable(values="[") | {"kind": "job"})
    assert (len(jobs.list_jobs(service, admin).items), searches.list_searches(service, admin).items) == (
        1,
        [],
    )


def test_any_refusal_keeps_what_was_typed(pages, service, admin):
    jobs.cancel(service, admin, parent := submit(service))
    settle(service)
    reply = pages.post("/submit", data={"command": "python typed.py", "rest": f"after: {parent}"})
    assert reply.status_code == 409
    assert as_a_browser_would_send(reply.text)["command"] == "python typed.py"


@pytest.mark.parametrize(
    "fields",
    [
        {"params": {"texts": ODD_TEXTS, "empty": {}, "none": None, "whole": 2.0}, "env": {"A": "tRue"}},
        {"workers": {"min": 2, "per_block": 2, "sharded": True}, "sync": "auto", "time_limit_s": 60},
        {"elastic": False, "resumable": True, "outputs": ["out/"], "requirements": "requirements.txt"},
    ],
)
def test_a_copy_of_a_job_has_every_field(pages, service, admin, fields):
    original = jobs.get(service, admin, submit(service, **fields))
    reply = pages.post("/submit", data=as_a_browser_would_send(pages.get(f"/submit?like={original.id}").text))
    copy = jobs.get(service, admin, reply.url.path.rpartition("/")[2])
    assert copy.spec.model_dump_json() == original.spec.model_dump_json()


@pytest.mark.parametrize(
    ("job", "search"),
    [
        ({}, {"mode": "min", "space": {"params.x": {"choice": ODD_TEXTS}, "params.y": {"choice": [[1, 2]]}}}),
        (
            {},
            {
                "seed": 3,
                "grace_samples": 10,
                "time_s": 90,
                "rank_by": "best",
                "repeats": 2,
                "searcher": "tpe",
            },
        ),
        ({}, {"space": {"params.net": {"choice": [{"width": {"integer": [1, 9]}}, "none"]}}}),
        ({}, {"metric": None, "mode": "min", "trials": None, "space": {"params.x": {"grid": [1, 2]}}}),
        ({"workers": {"min": 2}}, {"space": {"workers.min": {"choice": [1, 2]}}}),
        (
            {"sync": {"local_steps": 2, "block_rounds": 4, "warmup": 0.05}},
            {"space": {"sync.local_steps": {"choice": [1, 2]}}},
        ),
    ],
)
def test_a_copy_of_a_search_has_every_field(pages, service, admin, job, search):
    original = searches.submit(service, admin, search_spec(job, **search))
    form = pages.get("/submit", params={"like_search": original.id}).text
    reply = pages.post("/submit", data=as_a_browser_would_send(form))
    copy = searches.get(service, admin, reply.url.path.rpartition("/")[2])
    assert copy.spec.model_dump_json() == original.spec.model_dump_json()
