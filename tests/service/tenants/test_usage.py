from sqlalchemy import update

from shoal.access_wire import Role
from shoal.service.db import tables
from shoal.service.identity.auth import Caller
from shoal.service.jobs import jobs
from shoal.service.tenants import usage
from shoal.spec import JobSpec
from tests.support.cluster import ADMIN
from tests.support.leftovers import clean_up, contents, delete


def charged_job(service, owner, hours):
    """Its usage is as a replica of release 0.1.0 writes it, with no name or owner."""
    job = jobs.submit(service, Caller(owner, {"default": Role.MEMBER}), JobSpec(command="train")).id
    with service.database.write() as session:
        for hour in range(hours):
            session.add(
                tables.Usage(
                    job_id=job, hour_at=3600 * hour, tenant="default", worker_s=3600, gpu_s=0, cost=2
                )
            )
    return jobs.cancel(service, ADMIN, job).id


def reports(service):
    first = usage.of_tenant(service, ADMIN, "default", limit=2)
    rest = usage.of_tenant(service, ADMIN, "default", cursor=first.next)
    return (
        first,
        rest,
        usage.of_tenant(service, ADMIN, "default", owner="olga"),
        usage.to_csv(service, ADMIN, owner="olga"),
    )


def test_usage_has_owners_and_present_names_and_outlives_its_jobs(service):
    ids = [charged_job(service, *one) for one in [("olga", 1), ("max", 2), ("olga", 4), ("", 8)]]
    with service.database.write() as session:
        session.execute(update(tables.Job).filter_by(id=ids[0]).values(name="renamed"))
    first, rest, of_olga, table = before = reports(service)
    assert [one.job for one in (*first.items, *rest.items)] == ids
    assert [(one.owner, one.worker_hours) for one in first.owners] == [(None, 8), ("max", 2), ("olga", 5)]
    assert (first.cost, of_olga.cost, [one.owner for one in of_olga.items]) == (30, 10, ["olga", "olga"])
    assert table.removeprefix("\ufeff").replace('"', "").splitlines()[:2] == [
        "tenant,job,name,worker_hours,gpu_hours,cost,owner",
        f"default,{ids[0]},renamed,1.0,0.0,2.0,olga",
    ]

    for job in ids[:3]:
        delete(service, job)
    assert reports(service) == before
    clean_up(service)
    assert (contents(service)["jobs"], reports(service)) == (1, before)
