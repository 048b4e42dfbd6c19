from sqlalchemy import update

from shoal.service.db import tables
from shoal.service.history import expiry, history
from shoal.service.jobs import jobs
from tests.support.cluster import ADMIN, events, scripted_service, settle
from tests.support.processes import wait_until
from tests.support.served import start_job


def job_with_history(service, finished_days_ago=None):
    job, coordinator = start_job(service)
    for step in range(4):
        coordinator.report(step, loss=1.0)
        coordinator.say("a line")
    if finished_days_ago is not None:
        coordinator.finish()
    settle(service)
    with service.database.write() as session:
        earlier = tables.Job.finished_at - 86400 * (finished_days_ago or 0)
        session.execute(update(tables.Job).filter_by(id=job).values(finished_at=earlier))
    return job


def kept(service, job):
    return len(history.metrics(service, ADMIN, job).items) + len(history.logs(service, ADMIN, job).items)


def test_old_history_goes_a_little_at_a_time_and_the_job_stays(service, monkeypatch):
    monkeypatch.setattr(expiry, "_ROWS", 3)
    old, recent, running = (job_with_history(service, days) for days in (31, 29, None))
    left = []
    while expiry.expire(service, days=30):
        left.append(kept(service, old))
    assert left == [5, 2, 0]
    assert (kept(service, recent), kept(service, running)) == (8, 8)
    assert jobs.get(service, ADMIN, old).metrics == {"loss": 1.0}
    (event,) = events(service, old, "expired")
    assert "30 days" in event.message


def test_a_started_service_expires_by_itself(tmp_path):
    with scripted_service(tmp_path, history_days=1) as service:
        job = job_with_history(service, 2)
        service.start()
        wait_until(lambda: not kept(service, job))
