import time

import pytest

from shoal.service.coordinator.control import Event
from shoal.service.db import tables
from shoal.service.history import timelines
from shoal.service.identity.auth import Caller
from tests.support.cluster import scale, settle, submit
from tests.support.served import start_job


def test_a_block_that_has_left_keeps_its_period(service, admin):
    job_id, _ = start_job(service, workers={"min": 1, "max": 4})
    scale(service, job_id, max=2)
    settle(service)
    periods = timelines.work_periods(service, admin, job_id)
    assert sorted((len(period.nodes), period.ended_at is None) for period in periods) == [
        (2, False),
        (2, True),
    ]
    [latest] = timelines.latest_events(service, admin, job_id, kinds=["scheduled"], limit=1)
    assert latest.message.startswith("Workers: 4 → 2.")


def test_a_tenants_use_is_the_mean_over_each_step(service, admin):
    job_id, now = submit(service, workers={"cpus": 2}), time.time()
    hours_ago = [(9, 8, 1), (5, 2.5, 1), (1.25, None, 2), (None, None, 1)]
    with service.database.write() as session:
        for *times, workers in hours_ago:
            began_at, ended_at = (hours and now - 3600 * hours for hours in times)
            fields = {"working_at": began_at, "ended_at": ended_at, "nodes": ["node-0"] * workers}
            session.add(tables.Assignment(job_id=job_id, attempt=1, phase_at=now, **fields))

    use = timelines.tenant_use(service, admin, "default", "cpus", period_s=4 * 3600, steps=4)
    assert [mean for _, mean in use] == pytest.approx([2, 1, 1, 4], abs=0.05)


def test_routine_saves_do_not_crowd_out_other_events(service, admin):
    job_id, coordinator = start_job(service)
    for message in [
        "Saved checkpoint 1",
        "Checkpoint 1 is damaged",
        "Saved checkpoint 2",
        "Saved checkpoint 3",
    ]:
        coordinator.spool.add(Event(time.time(), "checkpoint", message, 0))
    assert timelines.notable_events(service, admin, job_id).saves_left_out == 0
    settle(service)
    timeline = timelines.notable_events(service, admin, job_id, limit=2)
    assert [event.message for event in timeline.events] == ["Saved checkpoint 3", "Checkpoint 1 is damaged"]
    assert timeline.saves_left_out == 2


def test_spending_is_summed_from_an_hour_on_for_the_callers_tenants(service, admin):
    job_id, since = submit(service), timelines.start_of_usage(3600)
    with service.database.write() as session:
        for hours, cost in [(-1, 1), (0, 2), (1, 4)]:
            used = {"worker_s": 1800, "gpu_s": 0, "cost": cost}
            session.add(tables.Usage(job_id=job_id, tenant="default", hour_at=since + 3600 * hours, **used))
    assert timelines.spent_since(service, admin, since) == {"default": timelines.Spent(1, 6)}
    assert timelines.spent_since(service, Caller("outsider", roles={}), since) == {}
