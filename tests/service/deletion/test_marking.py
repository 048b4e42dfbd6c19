"""Who may delete what, and that it is gone at once."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import text, update

from shoal.access_wire import Role
from shoal.errors import Conflict, Forbidden, NotFound
from shoal.search_wire import SearchPatch
from shoal.service.db import tables
from shoal.service.identity import audit
from shoal.service.identity.auth import Caller
from shoal.service.jobs import browse, jobs, submission
from shoal.service.searches import searches
from shoal.spec import JobSpec
from tests.support.cluster import ADMIN, settle, submit
from tests.support.leftovers import delete, finished_job
from tests.support.processes import wait_until
from tests.support.searches import finish, look, start_search
from tests.support.served import start_job

on_sqlite = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)

OLGA, MAX, BOSS = (
    Caller(name, {"default": role})
    for name, role in {"olga": Role.MEMBER, "max": Role.MEMBER, "boss": Role.ADMIN}.items()
)


def cancelled_job(service, caller, key=None):
    return jobs.cancel(service, caller, jobs.submit(service, caller, JobSpec(command="train"), key).id).id


def test_a_job_leaves_every_list_at_once_and_frees_its_key(service):
    job, other = cancelled_job(service, OLGA, "key"), cancelled_job(service, OLGA)
    delete(service, job, OLGA)
    assert [one.id for one in jobs.list_jobs(service, ADMIN).items] == [other]
    listing = browse.browse(service, ADMIN)
    assert ([one.id for one in listing.jobs], listing.total) == ([other], 1)
    for fields in ({"after": [job]}, {"start_from": {"job": job}}):
        with pytest.raises(NotFound, match=r"no job.*It was deleted on \d{4}-"):
            submit(service, **fields)
    with pytest.raises(NotFound, match=f"^There is no job '{job}'.$"):
        jobs.get(service, Caller("outsider", {"speech": Role.ADMIN}), job)
    (entry,) = audit.list_entries(service, ADMIN, action="job.delete").items
    assert (entry.actor, entry.tenant, entry.target) == ("olga", "default", job)
    assert cancelled_job(service, OLGA, "key") != job


@on_sqlite
def test_only_its_owner_or_an_admin_deletes_a_job(service):
    first, second, earlier, unknown = (cancelled_job(service, OLGA) for _ in range(4))
    with service.database.write() as session:
        session.execute(update(tables.Job).filter_by(id=earlier).values(owner=None))  # As release 0.1.0 does.
        session.execute(update(tables.Job).filter_by(id=unknown).values(owner=""))
    with pytest.raises(Forbidden, match="only by its owner, olga"):
        delete(service, first, MAX)
    with pytest.raises(Forbidden, match="role member"):
        delete(service, first, Caller("olga", {"default": Role.VIEWER}))
    with pytest.raises(Forbidden, match="no known owner"):
        delete(service, unknown, OLGA)
    for job, caller in {first: OLGA, second: BOSS, earlier: OLGA, unknown: BOSS}.items():
        delete(service, job, caller)
    assert jobs.list_jobs(service, ADMIN).items == []


def test_what_is_not_over_is_refused_and_a_trial_goes_only_with_its_search(service):
    with pytest.raises(Conflict, match=r"is running.*Cancel it first"):
        delete(service, start_job(service)[0])
    search = start_search(service, trials=1)
    with pytest.raises(Conflict, match="only what is over"):
        delete(service, search)
    finish(service, search, 1, accuracy=0.5)
    (trial,) = look(service, search).trials
    with pytest.raises(Conflict, match=f"shoal delete {search}"):
        delete(service, trial.id)

    follower = submit(service, after=[trial.id])
    with pytest.raises(Conflict, match=f"Search {search} is needed by job {follower}"):
        delete(service, search)
    jobs.cancel(service, ADMIN, follower)
    delete(service, search)
    assert searches.list_searches(service, ADMIN).items == []
    with pytest.raises(NotFound):
        jobs.get(service, ADMIN, trial.id)


def test_a_job_stays_until_those_that_need_it_are_over(service):
    parent = finished_job(service)
    reader = submit(service, inputs={"data": {"job": parent}})
    search = start_search(service, {"after": [parent]}, trials=1)
    with pytest.raises(Conflict, match=f"needed by search {search}, job {reader}, job "):
        delete(service, parent)
    service.runtime.coordinator(reader).finish()
    finish(service, search, 1, accuracy=0.5)
    assert look(service, search).state == "succeeded"
    delete(service, parent)
    with pytest.raises(NotFound, match=f"after: There is no job '{parent}'"):
        searches.extend(service, ADMIN, search, SearchPatch(trials=2))


@on_sqlite
def test_a_job_stays_for_one_that_has_yet_to_choose_its_checkpoint(service):
    (source, coordinator), (parent, _) = start_job(service), start_job(service)
    waiting = submit(service, after=[parent], start_from={"job": source})
    coordinator.finish()
    settle(service)
    with pytest.raises(Conflict, match=f"needed by job {waiting}"):
        delete(service, source)


@pytest.mark.slow
@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_a_deletion_waits_for_a_submit_that_names_the_job(service, monkeypatch):
    parent, enqueue, deletions = finished_job(service), submission._enqueue, []

    def is_blocked():
        with service.database.read() as session:
            return session.scalar(text("SELECT count(*) FROM pg_locks WHERE NOT granted"))

    def delete_meanwhile(*arguments):
        deletions.append(pool.submit(delete, service, parent))
        wait_until(lambda: is_blocked() or deletions[0].done())
        enqueue(*arguments)

    monkeypatch.setattr(submission, "_enqueue", delete_meanwhile)
    with ThreadPoolExecutor() as pool:
        child = submit(service, after=[parent])
        with pytest.raises(Conflict, match=child):
            deletions[0].result()
