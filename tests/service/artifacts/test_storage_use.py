from unittest import mock

import pytest

from shoal.errors import Conflict
from shoal.model_wire import NewModel
from shoal.search_wire import SearchPatch
from shoal.service import dry_run
from shoal.service.artifacts import measuring, quotas, registry, storage_use
from shoal.service.jobs import submission
from shoal.service.searches import searches
from shoal.service.tenants import tenants
from shoal.spec import JobSpec
from shoal.wire import TenantPatch
from tests.support.cluster import ADMIN, settle, submit
from tests.support.leftovers import clean_up, delete, fill, finished_job, upload
from tests.support.people import add_tenants
from tests.support.searches import finish, look, start_search
from tests.support.served import start_job, store_output

LOG, OUTPUT, FROZEN = 3 * (len("a line") + 50), len("an output"), len("frozen")


def sizes(stored):
    return stored.checkpoint_bytes, stored.output_bytes, stored.log_bytes, stored.model_bytes


def report(service, **page):
    with mock.patch.object(service, "storage", None):  # No request may look at the files.
        return storage_use.of_tenant(service, ADMIN, "default", **page)


def set_quota(service, quota_bytes):
    quota_gb = None if quota_bytes is None else quota_bytes / 1e9
    tenants.patch(service, ADMIN, "default", TenantPatch(storage_quota_gb=quota_gb))


def test_storage_is_counted_once_by_kind_tenant_and_job(service):
    add_tenants(service, "speech")
    small, large = (
        finished_job(service, bytes(100), code=upload(service, bytes(7))),
        finished_job(service, bytes(1000)),
    )
    submit(service)
    for name, source in {"net": {}, "twin": {}, "files": {"output": "."}}.items():
        registry.register(service, ADMIN, NewModel(name=name, job=large, **source))
    clean_up(service)
    found = report(service)
    assert {job.job: sizes(job) for job in found.items} == {
        large: (0, OUTPUT, LOG, 1000 + OUTPUT),
        small: (100, OUTPUT, LOG, 0),
    }
    assert (*sizes(found), found.upload_bytes) == (100 + FROZEN, 2 * OUTPUT, 2 * LOG, 1000 + OUTPUT, 7)
    assert [one.total_bytes for one in (*found.items, found)] == [
        *(sum(sizes(one)) for one in found.items),
        sum(sizes(found)) + 7,
    ]
    first = report(service, limit=1)
    assert [one.job for one in (*first.items, *report(service, cursor=first.next).items)] == [large, small]
    assert [one.total_bytes for one in storage_use.list_tenants(service, ADMIN).items] == [
        found.total_bytes,
        0,
    ]

    for job in (small, large):
        delete(service, job)
    assert (report(service).items, sizes(report(service))) == ([], (FROZEN, 0, 0, 1000 + OUTPUT))
    for name in ("net:1", "twin:1", "files:1"):
        registry.remove(service, ADMIN, None, name)
    clean_up(service)
    assert report(service).total_bytes == 0


def test_the_outputs_of_a_running_job_are_measured_now_and_then(service):
    job, _ = start_job(service)
    store_output(service, job, "a", bytes(10))
    clean_up(service)
    store_output(service, job, "b", bytes(10))
    clean_up(service)
    assert report(service).output_bytes == 10
    with mock.patch("time.time", return_value=measuring.time.time() + 60):
        measuring.measure(service)
    assert report(service).output_bytes == 20


def test_past_the_quota_new_work_is_refused_and_running_work_goes_on(service):
    code, old = upload(service, b"code"), finished_job(service, bytes(10_000))
    (running, coordinator), search = start_job(service), start_search(service, trials=2, parallel=1)
    clean_up(service, grace_s=60)
    set_quota(service, report(service).total_bytes + 5)
    for too_large in (
        lambda: upload(service, bytes(9)),
        lambda: registry.register(service, ADMIN, NewModel(name="net", job=old, output=".")),
    ):
        with pytest.raises(Conflict, match="this needs 9 B more"):
            too_large()

    fill(service, running)
    for refused in (
        lambda: submit(service),
        lambda: start_search(service),
        lambda: dry_run.forecast(service, ADMIN, JobSpec(command="train")),
        lambda: searches.extend(service, ADMIN, search, SearchPatch(trials=3)),
    ):
        with pytest.raises(Conflict, match=r"storage quota of 10.\d kB.*shoal storage default"):
            refused()
    assert upload(service, b"code") == code
    coordinator.finish()
    for number in (1, 2):
        finish(service, search, number, accuracy=0.5)
    assert (settle(service, running).state, look(service, search).state) == ("succeeded", "succeeded")
    registry.register(service, ADMIN, NewModel(name="net", job=running))

    delete(service, old)
    submit(service)
    set_quota(service, 0)
    set_quota(service, None)
    submit(service)


def test_requests_go_by_the_last_count_of_a_tenant_with_many_jobs(service, monkeypatch):
    monkeypatch.setattr(quotas, "_MANY_JOBS", 1)
    large = finished_job(service, bytes(1000))
    set_quota(service, 500)
    quotas.count_large_tenants(service)
    with mock.patch.object(storage_use, "total", wraps=storage_use.total) as total:
        requests = [submission.JobRequest(ADMIN, JobSpec(command="train"), None)] * 3
        assert [type(one) for one in submission.accept(service, requests)] == [Conflict] * 3
        assert total.call_count == 1, "a small tenant is counted, once for a whole batch"

    set_quota(service, 2000)
    submit(service)
    quotas.count_large_tenants(service)
    with mock.patch.object(storage_use, "total", side_effect=AssertionError):
        submit(service)
        set_quota(service, 500)
        with pytest.raises(Conflict, match=r"It keeps 1.\d+ kB"):
            submit(service)
    delete(service, large)
    quotas.count_large_tenants(service)
    submit(service)
