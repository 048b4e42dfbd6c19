from dataclasses import replace

import pytest

from shoal.schedulers import Cause, Job, Quota, Tenant
from shoal.schedulers.policies.reservations import RESERVE_AFTER_S
from tests.support.snapshots import carried_out, decide, holding, measured, sizes

BIG = Job("big", min_workers=4, elastic=False, submitted_at_s=1)
OLD = measured("old", 500, max_workers=1, blocks=holding({"n0": 1}))
LATE_S = RESERVE_AFTER_S + 1


@pytest.mark.parametrize("elastic", [True, False])
@pytest.mark.parametrize("tenant", ["default", "other"])
def test_a_stream_of_small_jobs_does_not_starve_a_large_rigid_one(elastic, tenant):
    jobs, ends_at_s = [OLD, BIG], {"old": 500}
    for now_s in range(100, 1200, 100):  # Each small job runs for 300 s, so the cluster is never empty.
        jobs = [job for job in jobs if ends_at_s.get(job.id, now_s + 1) > now_s]
        jobs.append(Job(f"small-{now_s}", tenant, elastic=elastic, submitted_at_s=now_s))
        plan = decide(jobs, now_s=now_s)
        if plan.jobs["big"].workers:
            assert now_s > RESERVE_AFTER_S
            return
        jobs = list(carried_out(jobs, plan))
        ends_at_s = {job.id: now_s + 300 for job in jobs if job.blocks} | ends_at_s
    pytest.fail("The large job never started.")


def test_reserved_room_is_backfilled_by_what_can_stop_or_will_end_in_time():
    rigid = {"elastic": False, "submitted_at_s": 2}
    jobs = [
        OLD,
        BIG,
        measured("brief", 100, **rigid),
        measured("long", 900, **rigid),
        Job("unknown", **rigid),
    ]
    plan = decide([*jobs, Job("elastic", submitted_at_s=2)], now_s=LATE_S)
    assert sizes(plan) == {"old": 1, "big": 0, "brief": 1, "long": 0, "unknown": 0, "elastic": 1}
    assert plan.jobs["long"].cause is Cause.RESERVED


def test_a_job_that_others_guarantees_keep_out_reserves_nothing():
    jobs = [replace(OLD, tenant="owner"), BIG, Job("small", elastic=False, submitted_at_s=2)]
    plan = decide(jobs, now_s=LATE_S, tenants=(Tenant("owner", Quota(cpus=1)),))
    assert sizes(plan) == {"old": 1, "big": 0, "small": 1}


def test_a_heavy_users_reservation_does_not_stop_a_light_users_job():
    small = Job("small", "light", submitted_at_s=2, blocks=holding({"n0": 1}))
    assert sizes(decide([BIG, small], now_s=LATE_S)) == {"big": 4, "small": 0}
    heavy = (Tenant("default", usage=0.9),)
    assert sizes(decide([BIG, small], now_s=LATE_S, tenants=heavy)) == {"big": 0, "small": 1}


def test_a_job_is_not_stopped_for_an_overdue_one_that_does_not_fit_yet():
    """Or it and `low`, which its priority outranks, would take the same room from each other for ever."""
    high = Job("high", "b", priority=1, submitted_at_s=3, blocks=holding({"n0": 1}))
    low = Job("low", "b", min_workers=3, max_workers=3, submitted_at_s=2)
    small = Job("small", "b", submitted_at_s=4, blocks=holding({"n1": 1}))
    plan = decide([OLD, BIG, high, low, small], now_s=2 * LATE_S)
    assert sizes(plan) == {"old": 1, "big": 0, "high": 1, "low": 0, "small": 1}
