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
    for now_s in range(
        100, 1200 if elastic else 2200, 100
    ):  # Each small job runs for 300 s, so the cluster is never empty.
        jobs = [job for job in jobs if ends_at_s.get(job.id, now_s + 1) > now_s]
        jobs.append(Job(f"small-{now_s}", tenant, elastic=elastic, submitted_at_s=now_s))
        plan = decide(jobs, now_s=now_s)
        if plan.jobs["big"].workers:
            assert now_s > RESERVE_AFTER_S
            return
        jobs = list(carried_out(jobs, plan, now_s))
        ends_at_s = {job.id: now_s + 300 for job in jobs if job.blocks} | ends_at_s
    pytest.fail("The large job never started.")


@pytest.mark.parametrize(
    "ending", [{}, {"timings": (), "time_limit_s": 500}, {"timings": (), "earlier_run_s": 600, "ran_s": 100}]
)
@pytest.mark.parametrize(
    ("fields", "starts"),
    [
        ({}, False),
        ({"elastic": True}, True),
        ({"resumable": True}, True),
        ({"time_limit_s": 480}, True),
        ({"time_limit_s": 481}, False),
        ({"earlier_run_s": 100}, True),
        ({"budget_samples": 10_000, "timings": OLD.timings}, True),
        ({"budget_samples": 90_000, "timings": OLD.timings}, False),
    ],
)
def test_reserved_room_is_backfilled_by_what_can_stop_or_will_end_in_time(fields, starts, ending):
    old = replace(OLD, **ending)
    job = Job("new", **{"elastic": False, "submitted_at_s": LATE_S} | fields)
    plan = decide([old, BIG, job], now_s=LATE_S)
    assert plan.jobs["new"].cause is (Cause.FULL if starts else Cause.RESERVED)


def test_room_is_not_backfilled_while_nobody_knows_when_it_will_be_needed():
    brief = Job("brief", elastic=False, submitted_at_s=LATE_S, time_limit_s=1)
    assert sizes(decide([replace(OLD, timings=()), BIG, brief], now_s=LATE_S))["brief"] == 0


@pytest.mark.parametrize(
    ("ran_s", "waited_s", "held_back"),
    [(9000, 100, True), (9000, 101, False), (100, 900, True), (101, 900, False)],
)
def test_a_rigid_job_is_held_back_until_it_has_waited_a_quarter_as_long_or_all_in_the_way_are_that_new(
    ran_s, waited_s, held_back
):
    now_s = LATE_S + 400
    running = Job("running", elastic=False, blocks=holding({"n0": 1}, started_at_s=now_s - ran_s))
    small = Job("small", elastic=False, submitted_at_s=now_s - waited_s)
    assert sizes(decide([running, BIG, small], now_s=now_s))["small"] == (not held_back)


def test_a_resumable_job_in_the_reserved_room_stops_as_soon_as_the_large_job_fits():
    small = Job("small", elastic=False, resumable=True, submitted_at_s=2)
    small = replace(small, blocks=holding({"n1": 1}, started_at_s=LATE_S))
    assert sizes(decide([OLD, BIG, small], now_s=LATE_S)) == {"old": 1, "big": 0, "small": 1}
    assert sizes(decide([BIG, small], now_s=LATE_S)) == {"big": 4, "small": 0}


def test_a_job_that_its_ceiling_keeps_out_holds_back_only_jobs_under_that_ceiling():
    def new(name, tenant="default", user=""):
        return Job(name, tenant, user=user, elastic=False, submitted_at_s=LATE_S)

    jobs = [OLD, BIG, new("own"), new("colleague", user="bo"), new("stranger", "other")]
    for terms, starts in (
        ({}, []),
        ({"ceiling": Quota(cpus=4)}, ["stranger"]),
        ({"user_ceiling": Quota(cpus=4)}, ["colleague", "stranger"]),
    ):
        plan = decide(jobs, now_s=LATE_S, tenants=(Tenant("default", **terms),))
        assert [name for name, workers in sizes(plan).items() if workers] == ["old", *starts]


def test_a_job_that_others_guarantees_keep_out_reserves_nothing():
    jobs = [replace(OLD, tenant="owner"), BIG, Job("small", elastic=False, submitted_at_s=LATE_S)]
    plan = decide(jobs, now_s=LATE_S, tenants=(Tenant("owner", Quota(cpus=1)),))
    assert sizes(plan) == {"old": 1, "big": 0, "small": 1}


def test_a_heavy_users_reservation_does_not_stop_a_light_users_job():
    small = Job("small", "light", submitted_at_s=2, blocks=holding({"n0": 1}))
    assert sizes(decide([BIG, small], now_s=LATE_S)) == {"big": 4, "small": 0}
    heavy = (Tenant("default", usage=0.9),)
    assert sizes(decide([BIG, small], now_s=LATE_S, tenants=heavy)) == {"big": 0, "small": 1}
    colleague, heavy = replace(small, tenant="default", user="bo"), Tenant("default", user_usage={"": 0.9})
    assert sizes(decide([BIG, colleague], now_s=LATE_S)) == {"big": 4, "small": 0}
    assert sizes(decide([BIG, colleague], now_s=LATE_S, tenants=(heavy,))) == {"big": 0, "small": 1}


def test_a_job_is_not_stopped_for_an_overdue_one_that_does_not_fit_yet():
    """Or it and `low`, which its priority outranks, would take the same room from each other for ever."""
    high = Job("high", "b", priority=1, submitted_at_s=3, blocks=holding({"n0": 1}))
    low = Job("low", "b", min_workers=3, max_workers=3, submitted_at_s=2)
    small = Job("small", "b", submitted_at_s=4, blocks=holding({"n1": 1}))
    plan = decide([OLD, BIG, high, low, small], now_s=2 * LATE_S)
    assert sizes(plan) == {"old": 1, "big": 0, "high": 1, "low": 0, "small": 1}


def test_a_resumable_job_is_not_stopped_for_an_overdue_one_of_lower_priority():
    high = Job("high", priority=1, elastic=False, resumable=True, ran_s=LATE_S, blocks=holding({"n0": 1}))
    small = Job("small", submitted_at_s=LATE_S)
    assert sizes(decide([high, BIG, small], now_s=LATE_S)) == {"high": 1, "big": 0, "small": 1}


def test_a_higher_priority_that_cannot_start_does_not_hand_a_running_jobs_room_to_another_tenant():
    def started(user_ceiling):
        first = Job("first", user="ann", priority=1, min_workers=2, max_workers=2, blocks=holding({"n0": 2}))
        second = Job("second", user="ann", priority=1)
        low = [Job(f"low-{i}", user="bo", elastic=False, blocks=holding({"n1": 1})) for i in range(2)]
        tenants = (Tenant("default", user_ceiling=user_ceiling),)
        plan = decide([first, second, *low, Job("stranger", "other")], tenants=tenants)
        return [name for name, workers in sizes(plan).items() if workers]

    assert started(Quota(cpus=2)) == ["first", "low-0", "low-1"]
    assert "second" in started(Quota())


def test_a_users_queue_at_their_ceiling_does_not_keep_another_user_from_reserving():
    size = {"min_workers": 2, "max_workers": 2}
    running = Job("running", user="ann", blocks=holding({"n0": 2}), **size)
    queued, large = Job("queued", user="ann", **size), Job("large", user="bo", submitted_at_s=1, **size)
    small = Job("small", "other", submitted_at_s=2, blocks=holding({"n1": 1}))
    tenants = (Tenant("default", user_ceiling=Quota(cpus=2)),)
    plan = decide([running, queued, large, small], now_s=LATE_S, tenants=tenants)
    assert sizes(plan) == {"running": 2, "queued": 0, "large": 2, "small": 0}
