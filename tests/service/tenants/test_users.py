"""A tenant's users on the scripted cluster of four slots: their shares, ceiling and priorities."""

import pytest
from sqlalchemy import select, update

from shoal.access_wire import Role, TenantsFile
from shoal.errors import Forbidden, Invalid
from shoal.search_wire import SearchPatch
from shoal.service import dry_run
from shoal.service.db import tables
from shoal.service.identity import audit, auth
from shoal.service.identity.auth import Caller
from shoal.service.jobs import jobs
from shoal.service.jobs.owners import fill_in_the_rest
from shoal.service.searches import searches, trials
from shoal.service.tenants import tenants
from shoal.spec import JobSpec
from shoal.wire import JobPatch, Quota, TenantPatch
from tests.support.cluster import ADMIN, scripted_service, settle, skip_ahead
from tests.support.people import issue
from tests.support.searches import finish, look, search_spec

pytestmark = pytest.mark.slow

ANN, BO = (Caller(name, {"default": Role.MEMBER}) for name in ("ann", "bo"))
LEAD = Caller("lead", {"default": Role.ADMIN})


@pytest.fixture
def plain(tmp_path):
    with scripted_service(tmp_path, policy="shoal") as service:
        yield service


def spec(**fields):
    return JobSpec(command="python train.py", **fields)


def submit(service, caller, count=1, **fields):
    return [jobs.submit(service, caller, spec(**fields)).id for _ in range(count)]


def set_terms(service, **terms):
    return tenants.patch(service, ADMIN, "default", TenantPatch(**terms))


def held(service):
    """Workers by owner, once the reconciler has come to rest."""
    settle(service)
    workers = {}
    with service.database.read() as session:
        for job in session.scalars(select(tables.Job).where(tables.Job.allocated > 0)):
            workers[job.owner] = workers.get(job.owner, 0) + job.allocated
    return workers


def owners(service, table):
    with service.database.read() as session:
        return list(session.scalars(select(table.owner).order_by(table.number)))


def test_the_next_free_worker_goes_to_the_user_who_has_none(plain):
    first, *_ = submit(plain, ANN, 8)
    settle(plain)
    (late,) = submit(plain, BO)
    assert held(plain) == {"ann": 4}
    plain.runtime.coordinator(first).finish()
    assert held(plain) == {"ann": 3, "bo": 1}
    assert jobs.get(plain, BO, late).state == "running"


def test_users_alternate_where_one_job_fills_the_cluster(plain):
    first, *_ = submit(plain, ANN, 3, workers=4)
    submit(plain, BO, workers=4)
    assert held(plain) == {"ann": 4}
    skip_ahead(plain, 60)
    settle(plain)
    plain.runtime.coordinator(first).finish()
    assert held(plain) == {"bo": 4}


def test_a_lower_ceiling_for_users_shrinks_what_runs_and_refuses_what_cannot(plain):
    (job,) = submit(plain, ANN, workers={"min": 1, "max": 4})
    assert held(plain) == {"ann": 4}
    set_terms(plain, user_ceiling={"cpus": 2})
    assert held(plain) == {"ann": 2}
    assert "user ann uses 2 CPUs" in jobs.get(plain, ANN, job).reason
    for change in (
        lambda: submit(plain, LEAD, workers=3),
        lambda: jobs.patch(plain, ANN, job, JobPatch(workers={"min": 3})),
    ):
        with pytest.raises(Invalid, match="ceiling of 2 CPUs for each user"):
            change()
    set_terms(plain, user_ceiling=None)
    assert held(plain) == {"ann": 4}


def test_a_dry_run_counts_what_its_caller_holds(plain):
    set_terms(plain, user_ceiling={"cpus": 2})
    submit(plain, ANN, workers=2)
    settle(plain)
    assert [dry_run.forecast(plain, who, spec()).workers for who in (ANN, BO)] == [0, 1]


def test_a_search_keeps_its_users_share_against_anothers_long_queue(plain):
    search_id = searches.submit(plain, BO, search_spec(trials=20)).id
    assert held(plain) == {"bo": 4}
    queue = submit(plain, ANN, 8)
    assert held(plain) == {"ann": 2, "bo": 2}
    for job in queue[:2]:
        plain.runtime.coordinator(job).finish()
        assert held(plain) == {"ann": 2, "bo": 2}
    for _ in range(5):
        running = next(one for one in look(plain, search_id).trials if one.state == "running")
        finish(plain, search_id, running.number, accuracy=0.5)
        assert held(plain) == {"ann": 2, "bo": 2}


def test_a_search_that_arrives_behind_a_long_queue_gets_its_users_share(plain):
    queue = submit(plain, ANN, 8)
    settle(plain)
    searches.submit(plain, BO, search_spec(trials=20))
    for job in queue[:3]:
        settle(plain)
        plain.runtime.coordinator(job).finish()
    assert held(plain) == {"ann": 2, "bo": 2}


def test_a_search_opens_trials_within_its_users_ceiling_and_gives_up_below_their_minimum(plain):
    set_terms(plain, user_ceiling={"cpus": 2})
    search_id = searches.submit(plain, BO, search_spec({"workers": 2}, trials=2, parallel=1)).id
    assert held(plain) == {"bo": 2}
    set_terms(plain, user_ceiling={"cpus": 1})
    for _ in range(2):
        assert held(plain) == {}
        skip_ahead(plain, trials.CEILING_WAIT_S + 1)
    assert "ceiling for each user is below its minimum" in look(plain, search_id).reason


def test_owners_are_stored_and_are_found_for_rows_that_the_first_release_wrote(service):
    token = issue(service, name="ci", tenant="default", role="member")
    submit(service, auth.authenticate(service, token.secret))
    searches.submit(service, BO, search_spec(parallel=1))
    settle(service)
    expected = [["default/ci", "bo"], ["bo"]]
    assert [owners(service, table) for table in (tables.Job, tables.Search)] == expected
    assert [job.owner for job in jobs.list_jobs(service, BO).items] == ["bo", "default/ci"]

    with service.database.write() as session:
        for table in (tables.Job, tables.Search):
            session.execute(update(table).values(owner=None))
    settle(service)
    assert [owners(service, table) for table in (tables.Job, tables.Search)] == expected


def test_the_owner_is_found_for_a_job_that_ended_while_the_first_release_led(service):
    job = jobs.cancel(service, BO, jobs.submit(service, BO, spec()).id)
    with service.database.write() as session:
        session.execute(update(tables.Job).values(owner=None))
    assert [fill_in_the_rest(service), fill_in_the_rest(service)] == [True, False]
    assert [one.id for one in jobs.list_jobs(service, BO, owner="bo").items] == [job.id]


@pytest.mark.parametrize(
    "send",
    [
        lambda service, who, n: jobs.submit(service, who, spec(priority=n)),
        lambda service, who, n: dry_run.forecast(service, who, spec(priority=n)),
        lambda service, who, n: searches.submit(service, who, search_spec({"priority": n})),
        lambda service, who, n: searches.submit(
            service, who, search_spec(space={"priority": {"choice": [0, n, 1]}})
        ),
        lambda service, who, n: jobs.patch(service, who, submit(service, ANN)[0], JobPatch(priority=n)),
        lambda service, who, n: searches.extend(
            service, who, searches.submit(service, ANN, search_spec()).id, SearchPatch(priority=n)
        ),
    ],
    ids=["job", "dry run", "search", "space", "job's change", "search's change"],
)
def test_only_admins_set_a_priority_above_the_limit(plain, send):
    set_terms(plain, max_priority=2)
    send(plain, ANN, 2)
    with pytest.raises(Forbidden, match="3 is above 2, the highest that a member of tenant default may set"):
        send(plain, ANN, 3)
    send(plain, LEAD, 3)
    send(plain, ADMIN, 3)


def test_under_a_limit_members_change_only_their_own_priorities(plain):
    (job,), search_id = submit(plain, ANN), searches.submit(plain, ANN, search_spec()).id
    trial = look(plain, search_id).trials[0].id
    assert jobs.patch(plain, BO, job, JobPatch(priority=-1)).spec.priority == -1
    set_terms(plain, max_priority=0)
    for change in (
        lambda who: jobs.patch(plain, who, job, JobPatch(priority=-5)),
        lambda who: jobs.patch(plain, who, trial, JobPatch(priority=-5)),
        lambda who: searches.extend(plain, who, search_id, SearchPatch(priority=-5)),
    ):
        with pytest.raises(Forbidden, match="only ann or one of its admins"):
            change(BO)
        assert change(ANN).spec.priority == -5


def test_a_new_limit_leaves_earlier_priorities_but_allows_no_more_trials_at_them(plain):
    (job,), search_id = (
        submit(plain, ANN, priority=9),
        searches.submit(plain, ANN, search_spec({"priority": 9})).id,
    )
    set_terms(plain, max_priority=0)
    assert jobs.patch(plain, ANN, job, JobPatch(workers={"max": 2})).spec.priority == 9
    searches.extend(plain, ANN, search_id, SearchPatch(worker_hours=1))
    with pytest.raises(Forbidden, match="9 is above 0"):
        searches.extend(plain, ANN, search_id, SearchPatch(trials=9))
    assert searches.extend(plain, ANN, search_id, SearchPatch(trials=9, priority=0)).trials_wanted == 9


def test_the_terms_for_users_are_patched_applied_and_audited_like_the_others(service):
    set_terms(service, user_ceiling={"gpus": 2}, max_priority=0)
    tenant = set_terms(service, user_ceiling={"cpus": 3}, weight=2)
    assert (tenant.user_ceiling, tenant.max_priority) == (Quota(gpus=2, cpus=3), 0)
    with pytest.raises(Forbidden):
        tenants.patch(service, LEAD, "default", TenantPatch(max_priority=None))

    file = TenantsFile(tenants=[{"name": "default", "weight": 2}, {"name": "new", "max_priority": 5}])
    tenants.apply(service, ADMIN, file)
    assert not tenants.apply(service, ADMIN, file).changes
    assert [entry.detail for entry in audit.list_entries(service, ADMIN).items[:4]] == [
        '{"guarantee":{},"ceiling":{},"weight":1.0,"max_priority":5}',
        '{"user_ceiling":{},"max_priority":null}',
        '{"weight":2.0,"user_ceiling":{"gpus":2.0,"cpus":3.0}}',
        '{"user_ceiling":{"gpus":2.0},"max_priority":0}',
    ]
