from sqlalchemy import update

from shoal.service.artifacts import files
from shoal.service.db import tables
from shoal.service.deletion import age_rule
from shoal.service.identity import audit
from shoal.service.jobs import jobs
from shoal.service.searches import searches
from shoal.service.tenants import tenants
from shoal.wire import TenantPatch
from tests.support.cluster import ADMIN, scripted_service, submit
from tests.support.leftovers import CHECKPOINT, contents, fill, finished_job
from tests.support.people import add_tenants
from tests.support.processes import wait_until
from tests.support.searches import finish, look, start_search, trial


def age(service, days):
    with service.database.write() as session:
        for table in (tables.Job, tables.Search):
            session.execute(update(table).values(finished_at=table.finished_at - days * 86400))


def left_after_the_rule(service):
    while age_rule.apply(service):
        pass
    listed = [*jobs.list_jobs(service, ADMIN).items, *searches.list_searches(service, ADMIN).items]
    return {one.id for one in listed}


def finished_search(service):
    search = start_search(service, trials=1)
    fill(service, job := trial(service, search, 1).id)
    finish(service, search, 1, accuracy=0.5)
    assert look(service, search).state == "succeeded"
    return search, job


def test_old_jobs_and_searches_go_unless_they_are_pinned_or_needed(service, monkeypatch):
    monkeypatch.setattr(age_rule, "_AT_A_TIME", 1)
    add_tenants(service, "speech")
    needed, pinned, plain = (finished_job(service) for _ in range(3))
    needed_search, pinned_search, plain_search = (finished_search(service) for _ in range(3))
    elsewhere = jobs.cancel(service, ADMIN, submit(service, tenant="speech")).id
    age(service, 2)
    recent = finished_job(service)
    age(service, 29)
    child = submit(service, after=[needed, needed_search[1]])
    for job in (pinned, pinned_search[1]):
        files.pin(service, ADMIN, job, CHECKPOINT, True)
    assert {plain, *plain_search} < left_after_the_rule(service)

    tenants.patch(service, ADMIN, "default", TenantPatch(delete_after_days=30))
    staying = {elsewhere, recent, child}
    assert left_after_the_rule(service) == {*staying, needed, pinned, *needed_search, *pinned_search}
    entries = audit.list_entries(service, ADMIN, actor="(age rule)").items
    assert {one.target: one.action for one in entries} == {
        plain: "job.delete",
        plain_search[0]: "search.delete",
    }
    assert "more than 30 days" in entries[0].detail

    jobs.cancel(service, ADMIN, child)
    for job in (pinned, pinned_search[1]):
        files.pin(service, ADMIN, job, CHECKPOINT, False)
    assert left_after_the_rule(service) == staying


def test_a_started_service_applies_the_rule_and_purges_by_itself(tmp_path):
    with scripted_service(tmp_path) as service:
        before = contents(service)
        finished_job(service)
        age(service, 2)
        tenants.patch(service, ADMIN, "default", TenantPatch(delete_after_days=1))
        service.start()
        wait_until(lambda: contents(service) == before)
