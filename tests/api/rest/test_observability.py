import json
import logging
import re
import time
from collections import defaultdict
from pathlib import Path
from unittest import mock

import pytest
from prometheus_client.parser import text_string_to_metric_families
from pydantic import SecretStr

from shoal.errors import Unavailable
from shoal.service.telemetry import logs
from tests.support.cluster import settle, submit
from tests.support.served import start_job

ROOT = Path(__file__).parents[3]
SCRAPER = {"Authorization": "Bearer scraper"}


@pytest.fixture
def database_url(tmp_path):
    return f"sqlite:///{tmp_path / 'shoal.db'}"


@pytest.fixture
def logged(caplog):
    caplog.set_level(logging.INFO, "shoal")
    caplog.handler.setFormatter(logs.JsonFormatter())
    return lambda: [json.loads(line) for line in caplog.text.splitlines()]


def scrape(api, **options):
    reply = api.get("/metrics", **options)
    assert reply.status_code == 200
    return [sample for family in text_string_to_metric_families(reply.text) for sample in family.samples]


def total(samples, name, **labels):
    return sum(one.value for one in samples if one.name == name and labels.items() <= one.labels.items())


def test_waiting_for_a_parent_is_not_waiting_for_workers(api, service):
    parent, coordinator = start_job(service)
    start_job(service)
    child = submit(service, after=parent, workers={"min": 4})
    assert total(scrape(api), "shoal_oldest_queued_seconds") == 0
    coordinator.finish()
    before = time.time()
    assert settle(service, child).state == "queued"
    assert 0 < total(scrape(api), "shoal_oldest_queued_seconds") <= time.time() - before


def test_the_metrics_follow_jobs_and_requests(api, service):
    before = scrape(api)
    _, coordinator = start_job(service, workers={"min": 3})
    submit(service, workers={"min": 2})
    coordinator.report(10, loss=1.0, accuracy=0.5)
    settle(service)
    for made_up in ("/v1/jobs/one", "/v1/jobs/two", "/three"):
        api.get(made_up)
    after = scrape(api)

    def rise(name, **labels):
        return total(after, name, **labels) - total(before, name, **labels)

    assert [total(after, "shoal_jobs", state=state) for state in ("running", "queued", "paused")] == [1, 1, 0]
    assert (
        total(after, "shoal_workers", tenant="default") == total(after, "shoal_in_use", resource="cpus") == 3
    )
    assert total(before, "shoal_oldest_queued_seconds") == 0 < total(after, "shoal_oldest_queued_seconds")
    assert rise("shoal_records_stored_total", kind="metric_point") == 2
    assert rise("shoal_http_requests_total", route="get_job", status="404") == 2
    assert rise("shoal_http_requests_total", route="none", status="404") == 1


def test_the_metrics_token_opens_nothing_else_and_needs_no_database(api, service):
    assert api.get("/metrics", headers=SCRAPER).status_code == 401
    service.settings.metrics_token = SecretStr("scraper")
    assert api.get("/metrics", headers={"Authorization": ""}).status_code == 401
    assert api.get("/v1/jobs", headers=SCRAPER).status_code == 401
    assert total(scrape(api, headers=SCRAPER), "shoal_database_up") == 1
    with mock.patch.object(service.database, "read", side_effect=Unavailable):
        assert total(scrape(api, headers=SCRAPER), "shoal_database_up") == 0


def test_the_dashboard_and_the_docs_name_only_series_and_labels_that_are_exported(api, service):
    pools = [{"name": "spot", "cpus": 8, "max_nodes": 1, "labels": {"pool": "spot"}}]
    api.patch("/v1/cluster", json={"pools": pools}).raise_for_status()  # Some series need one.
    start_job(service)
    api.get("/v1/jobs")
    exported = defaultdict(lambda: {"job", "instance"})  # Prometheus adds these.
    for sample in scrape(api):
        exported[sample.name] |= sample.labels.keys()

    panels = json.loads((ROOT / "helm/dashboards/shoal.json").read_text())["panels"]
    for target in (target for panel in panels for target in panel["targets"]):
        query = target["expr"]
        series = set(re.findall(r"\b(?:shoal|process)_\w+", query))
        assert series
        assert series <= exported.keys()
        groupings = " ".join(re.findall(r"(?:by|on) \((.*?)\)", query))
        labels = re.findall(r"\w+", groupings) + re.findall(r"(\w+)=", query)
        labels += re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))
        assert set(labels) <= set().union(*(exported[name] for name in series)), query

    documented = set(re.findall(r"`(shoal_\w+)", (ROOT / "docs/guides/monitoring.md").read_text()))
    ours = {name for name in exported if name.startswith("shoal_") and not name.endswith("_created")}
    assert documented == {re.sub("_(bucket|count|sum)$", "", name) for name in ours}


def test_a_request_is_logged_under_the_id_that_it_is_answered_with(api, logged):
    reply = api.get("/v1/jobs/nope?ticket=secret")
    api.get("/healthz")
    (line,) = logged()
    assert line["request_id"] == reply.headers["x-request-id"]
    assert (line["method"], line["path"], line["status"]) == ("GET", "/v1/jobs/nope", 404)
    assert line["caller"] == "admin"
    assert "secret" not in str(line)


@pytest.mark.parametrize(("given", "is_kept"), [("trace-7", True), ('a "b"', False), ("x" * 129, False)])
def test_a_callers_own_id_is_kept_if_it_is_plain(api, given, is_kept):
    assert (api.get("/healthz", headers={"X-Request-Id": given}).headers["x-request-id"] == given) == is_kept


def test_a_crash_is_answered_with_the_id_of_all_that_it_logged(api, logged):
    def crash(*_):
        logging.getLogger("shoal.test").warning("about to fail")
        raise ZeroDivisionError

    with mock.patch("shoal.service.jobs.jobs.get", crash):
        reply = api.get("/v1/jobs/any")
    assert [line["request_id"] for line in logged()] == [reply.headers["x-request-id"]] * 2
    assert logged()[-1]["status"] == reply.status_code == 500


@pytest.mark.parametrize("formatter", [logs.TextFormatter, logs.JsonFormatter])
def test_a_users_text_cannot_forge_a_line(formatter):
    line = formatter().format(logging.makeLogRecord({"msg": "GET /a\nERROR forged\x1b[2J\u2028"}))
    assert line.isprintable()
    assert "forged" in line
