"""What the pages say, and what their forms do."""

import html
import math
import re

import pytest
from sqlalchemy import delete

from shoal.errors import Unavailable
from shoal.service import cluster
from shoal.service.artifacts import files
from shoal.service.db import tables
from shoal.service.jobs import jobs
from shoal.service.tenants import tenants
from shoal.wire import ClusterPatch, TenantPatch
from tests.support.cluster import settle, submit
from tests.support.searches import look, report, start_search
from tests.support.served import start_job, store_checkpoint

pytestmark = pytest.mark.slow

RECIPE = {"recipe": "image-classification"}


def words(reply):
    """What a reader sees of a page."""
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", reply.text)).split())


def faults(reply):
    """The errors beside each field."""
    found = re.findall(r'<div id="([\w.]+)-help">\s*<p class="fault">(.*?)</p>', reply.text)
    return {field: html.unescape(fault) for field, fault in found}


def test_a_waiting_job_says_why_on_its_page_and_in_the_queue(pages, service):
    start_job(service, workers={"min": 4})
    waiting = settle(service, submit(service, name="next"))
    assert f"Why it waits {waiting.reason}" in words(pages.get(f"/jobs/{waiting.id}"))
    assert f"next {waiting.reason}" in words(pages.get("/cluster")).partition("Queue")[2]


def test_the_page_of_a_job_or_a_search_links_its_parents(pages, service):
    first, second = submit(service), submit(service)
    fields = {"after": [first], "inputs": {"data": second}}
    for path in (f"/jobs/{submit(service, **fields)}", f"/searches/{start_search(service, fields)}"):
        page = pages.get(path)
        assert f"after {first} · inputs/data from {second}" in words(page)
        assert all(f'/jobs/{parent}">' in page.text for parent in (first, second))


def test_a_failed_job_shows_its_error_first(pages, service):
    job_id, coordinator = start_job(service)
    coordinator.finish("Traceback:\n\x1b[31mValueError: no data\x1b[0m")
    settle(service)
    shown = words(pages.get(f"/jobs/{job_id}"))
    assert shown.index("Why it failed Traceback: ValueError: no data") < shown.index("Progress")


def test_warnings_come_before_a_job_s_progress_however_many_events_follow(pages, service):
    job_id, coordinator = start_job(service)
    for kind in ["warning", "skipped", "differed", *["checkpoint"] * 200]:
        coordinator.tell(kind, 0)
    coordinator.finish()
    settle(service)
    top = words(pages.get(f"/jobs/{job_id}")).partition("Progress")[0]
    assert re.findall("[a-z]+", top.partition("Warnings")[2])[:3] == ["warning", "skipped", "differed"]


def test_a_job_says_where_its_time_goes(pages, service):
    job_id, coordinator = start_job(service)
    coordinator.progress(100, time_s={"global_averaging": 1, "compute": 3, "resize": 0}, sent_bytes=2_500_000)
    settle(service)
    shown = words(pages.get(f"/jobs/{job_id}"))
    assert "2.5 MB sent between blocks ■ compute 75.0% ■ global averaging 25.0% Log" in shown


def test_a_job_is_shown_with_its_owner_and_its_time_limit(pages, service):
    job_id, coordinator = start_job(service, elastic=False, resumable=True, time_limit_s=600)
    coordinator.ran_s = 90
    settle(service)
    shown = words(pages.get(f"/jobs/{job_id}"))
    for expected in ("by admin", "Time run 1m 30s of a limit of 10m", "resumable"):
        assert expected in shown


def test_a_script_without_a_loop_is_shown_in_its_own_steps(pages, service):
    job_id, coordinator = start_job(service, elastic=False)
    coordinator.progress(40, total_samples=100, epochs=0, samples_per_s=2.0, unit="steps")
    coordinator.report(40, loss=1)
    settle(service)
    shown = words(pages.get(f"/jobs/{job_id}"))
    assert ("step 40" in shown, "at 2 steps/s" in shown, "samples" in shown) == (True, True, False)
    figure = pages.get(f"/jobs/{job_id}/charts/curve", params={"metric": "loss"}).json()
    assert figure["layout"]["xaxis"]["title"]["text"] == "steps"
    coordinator.progress(40, total_samples=0, epochs=0, samples_per_s=2.0, unit="steps")
    settle(service)
    assert "Time left – at 2 steps/s; the script has not reported" in words(pages.get(f"/jobs/{job_id}"))


def test_a_job_is_shown_while_storage_is_away(pages, service, monkeypatch):
    def away(*_, **__):
        raise Unavailable("Storage cannot be used.")

    monkeypatch.setattr(files, "outputs", away)
    reply = pages.get(f"/jobs/{submit(service)}")
    assert (reply.status_code, "Storage cannot be used." in reply.text) == (200, True)


def test_a_curve_marks_events_and_what_is_not_finite(pages, service):
    job_id, coordinator = start_job(service)
    for samples, loss in enumerate([2, math.nan, 1, math.inf]):
        coordinator.report(samples, loss=loss)
    coordinator.tell("notice", 2)
    coordinator.tell("checkpoint", 3)
    settle(service)
    line, marks = pages.get(f"/jobs/{job_id}/charts/curve?metric=loss").json()["data"]
    assert (line["y"], marks["x"]) == ([2, None, 1, None], [1, 2, 3])
    assert marks["marker"]["symbol"] == ["circle-open", "diamond", "circle-open"]
    assert "loss inf" in words(pages.get("/jobs"))


def test_the_buttons_of_a_job(pages, service, admin):
    job_id, coordinator = start_job(service)
    coordinator.say("first line")
    store_checkpoint(service, job_id, "00001-000001", b"weights")
    path = f"/jobs/{job_id}"
    assert pages.get(f"{path}/log.txt").text == "[b1/0] first line\n"
    assert pages.get(f"{path}/checkpoints/00001-000001/model.safetensors").content == b"weights"
    for typed, pinned in [("yes", True), ("", False)]:
        pages.post(f"{path}/checkpoints/00001-000001", data={"pinned": typed})
        assert files.checkpoints(service, admin, job_id).items[0].pinned == pinned
    for action, state in [("pause", "paused"), ("resume", "running"), ("cancel", "cancelled")]:
        pages.post(f"{path}/{action}")
        assert settle(service, job_id).state == state
    assert "cannot be changed" in words(pages.post(f"{path}/scale", data={"workers.max": "2"}))


def test_only_a_sharded_jobs_dialog_changes_its_blocks(pages, service):
    assert "Workers in a block" not in pages.get(f"/jobs/{submit(service)}").text
    path = f"/jobs/{submit(service, workers={'min': 2, 'max': 2, 'per_block': 2, 'sharded': True})}"
    field = 'name="workers.per_block"[^>]* value="{}"'
    assert re.search(field.format(2), pages.get(path).text)
    pages.post(f"{path}/scale", data={"workers.min": "2", "workers.max": "2", "workers.per_block": "1"})
    assert re.search(field.format(1), pages.get(path).text)


def test_a_comparison_lists_only_the_settings_that_differ(pages, service):
    ids = [submit(service, params={"lr": 0.1, "seed": 1}), submit(service, params={"seed": 1}, retries=2)]
    shown = words(pages.get("/compare", params={"job": ids}))
    assert shown.endswith("Settings that differ params.lr 0.1 – retries 0 2")
    with_a_missing_one = words(pages.get("/compare", params={"job": ["jgone", *ids]}))
    assert "There is no job jgone." in with_a_missing_one
    assert with_a_missing_one.endswith("retries 0 2")


def test_a_search_ranks_its_trials_and_places_their_settings(pages, service):
    search_id = start_search(service, space={"params.lr": {"loguniform": [0.001, 0.1]}})
    for number, accuracy in [(1, 0.5), (2, 0.9), (3, math.nan)]:
        report(service, search_id, number, 1, accuracy=accuracy)
    board = words(pages.get(f"/searches/{search_id}")).partition("Leaderboard")[2]
    assert re.findall(r"trial (\d) (\S+)", board) == [("2", "0.9"), ("1", "0.5"), ("3", "–")]
    assert "accuracy 0.9" in words(pages.get("/searches"))

    lines = pages.get(f"/searches/{search_id}/charts/settings").json()["data"]
    rates = [trial.settings["params.lr"] for trial in look(service, search_id).trials]
    assert [line["y"] for line in lines] == [
        pytest.approx([(math.log10(rates[n]) + 3) / 2, n]) for n in (0, 1)
    ]
    pages.post(f"/searches/{search_id}/cancel")
    assert look(service, search_id).state == "cancelled"


def test_the_cluster_page_gives_a_tenants_limits_for_its_users(pages, service, admin):
    tenants.patch(service, admin, "default", TenantPatch(user_ceiling={"cpus": 37}, max_priority=41))
    assert '<td class="number">37</td><td class="number">41</td>' in re.sub(
        r">\s+<", "><", pages.get("/cluster").text
    )


def test_the_cluster_page_lists_the_pools_and_warns_of_a_dead_autoscaler(pages, service, admin):
    pool = {"name": "cheap", "cpus": 8, "spot": True, "max_nodes": 3, "price": 1.5}
    cluster.patch(service, admin, ClusterPatch(pools=[pool]))
    text = words(pages.get("/cluster"))
    assert "cheap 0 of 3 0 1.5 0.050" in text
    assert "not at work" not in text
    service.runtime.autoscaler_up = False
    settle(service)
    assert "autoscaler is not at work" in pages.get("/cluster").text


def test_a_server_that_is_starting_is_not_said_to_have_lost_its_cluster(pages, service):
    assert "has not answered" not in pages.get("/cluster").text
    with service.database.write() as session:
        session.execute(delete(tables.Node))
    service.runtime.reachable = False
    settle(service)
    shown = words(pages.get("/cluster"))
    assert ("has not answered yet" in shown, "does not answer" in shown) == (True, False)


def test_a_tenants_use_is_drawn_against_its_terms(pages, service, admin):
    tenants.patch(service, admin, "default", TenantPatch(guarantee={"cpus": 1}, ceiling={"cpus": 3}))
    figure = pages.get("/cluster/charts/use?tenant=default&resource=cpus&period=day").json()
    assert {line["name"]: line["y"][0] for line in figure["data"]} == {
        "in use": 0,
        "guarantee now": 1,
        "ceiling now": 3,
    }


@pytest.mark.parametrize(
    ("path", "status", "cause"),
    [
        ("/nowhere", 404, "no page at this address"),
        ("/jobs/nope", 404, "no job 'nope'"),
        ("/jobs?state=runing", 422, "bad 'state'"),
        ("/jobs?q=%00", 422, "NUL"),
        (f"/jobs/j0/charts/curve?metric=loss&end={10**30}", 422, "bad 'end'"),
    ],
)
def test_an_error_is_a_page_that_names_the_cause(pages, path, status, cause):
    reply = pages.get(path)
    assert (reply.status_code, cause in words(reply)) == (status, True)


def test_the_form_reads_values_as_a_spec_file_would(pages, service, admin):
    typed = {
        "name": " 007 ",
        "command": "ignored",
        "params": "lr: 1e-3\r\nepochs: 2\r\n",
        "workers.max": " 2 ",
    }
    form = RECIPE | typed | {"rest": "env: {DEBUG: 1.10}\r\nworkers: {spot: no}", "nonce": "n"}
    assert pages.post("/submit", data=form).url == pages.post("/submit", data=form).url
    [job] = jobs.list_jobs(service, admin).items
    assert (job.name, job.spec.command, job.spec.params) == ("007", None, {"lr": 0.001, "epochs": 2})
    assert (job.spec.workers.max, job.spec.workers.spot, job.spec.env) == (2, False, {"DEBUG": "1.10"})


def test_the_form_shows_each_error_beside_its_field(pages, service, admin):
    for typed, expected in [
        (
            {"workers.min": "two", "priority": "1.5"},
            {"workers.min": "whole number", "priority": "whole number"},
        ),
        ({"workers.min": "3", "workers.max": "2"}, {"workers.min": "min (3) is above max (2)"}),
        ({"params": "epocs: 2"}, {"params": "did you mean 'epochs'?"}),
        ({"params": "a: [", "rest": "just words"}, {"params": "line", "rest": "field: value"}),
        ({"rest": "retrys: 1"}, {"rest": "did you mean 'retries'?"}),
        ({"rest": "priority: 1", "priority": "2"}, {"priority": "also given"}),
        ({"recipe": ""}, {"command": "what each worker runs"}),
    ]:
        reply = pages.post("/submit", data=RECIPE | typed | {"name": "as typed"})
        assert faults(reply).keys() == expected.keys()
        assert all(cause in faults(reply)[field] for field, cause in expected.items()), faults(reply)
        assert 'value="as typed"' in reply.text
    assert "It was not submitted There is no tenant" in words(
        pages.post("/submit", data=RECIPE | {"tenant": "x"})
    )
    assert jobs.list_jobs(service, admin).items == []


def test_a_copy_has_the_spec_of_the_original(pages, service, admin):
    spec = {
        "params": {"rate": 1e-7, "tag": "1e3", "on": "no"},
        "sync": {"local_steps": 1},
        "env": {"A": "01"},
    }
    original = submit(service, name="copied", workers={"min": 2, "max": 3, "spot": False}, **spec)
    form = pages.get("/submit", params={"like": original}).text
    typed = re.findall(r'<input id="([\w.]+)"[^>]* value="([^"]*)"', form)
    typed += re.findall(r'<textarea id="(\w+)"[^>]*>(.*?)</textarea>', form, re.DOTALL)
    pages.post("/submit", data={field: html.unescape(value) for field, value in typed})
    copy, first = jobs.list_jobs(service, admin).items
    assert copy.spec == first.spec


def test_the_plan_in_force_is_shown(pages, service):
    job_id, coordinator = start_job(service, sync="auto")
    coordinator.progress(100, overlap=True, compression="bf16")
    settle(service)
    assert "local steps 2 · block rounds 4 · overlap · bf16" in words(pages.get(f"/jobs/{job_id}"))
