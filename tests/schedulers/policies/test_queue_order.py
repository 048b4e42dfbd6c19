from dataclasses import replace

import pytest

from shoal.schedulers import Job, MoveCosts, Tenant
from shoal.schedulers.estimates.duration import known_left_s
from tests.support.snapshots import cpu_nodes, decide, holding, measured, sizes

ONE_SLOT = cpu_nodes(count=1, slots=1)
HOUR_S = 3600


def rigid(name, **fields):
    return Job(name, elastic=False, **fields)


def started(jobs, nodes=ONE_SLOT, **fields):
    return [name for name, workers in sizes(decide(jobs, nodes, **fields)).items() if workers]


def resumable(ran_s, since_s, **fields):
    """A job that holds the one slot, at a time when the clock shows `ran_s`."""
    blocks = holding({"n0": 1}, started_at_s=ran_s - since_s)
    return rigid("running", resumable=True, ran_s=ran_s, blocks=blocks, **fields)


@pytest.mark.parametrize(
    ("fields", "by_progress_s", "left_s"),
    [
        ({}, None, None),
        ({"time_limit_s": 500}, None, 400),
        ({"time_limit_s": 500}, 30, 30),
        ({"time_limit_s": 500}, 9000, 400),
        ({"time_limit_s": 50}, None, 0),
        ({"earlier_run_s": 300}, None, 200),
        ({"earlier_run_s": 300}, 700, 700),
        ({"earlier_run_s": 90}, None, None),
        ({"earlier_run_s": 90, "time_limit_s": 500}, None, 400),
    ],
)
def test_time_left_is_by_progress_then_earlier_runs_and_within_the_limit(fields, by_progress_s, left_s):
    assert known_left_s(Job("job", ran_s=100, **fields), by_progress_s) == left_s


def test_like_jobs_that_declare_nothing_start_in_order_whether_rigid_or_elastic():
    assert started([rigid("late", submitted_at_s=2), Job("early", submitted_at_s=1)]) == ["early"]
    assert started([Job("late", submitted_at_s=2), rigid("early", submitted_at_s=1)]) == ["early"]


def test_smaller_jobs_start_first():
    jobs = [rigid("large", min_workers=3), rigid("a", submitted_at_s=1), rigid("b", min_workers=2)]
    assert started(jobs, cpu_nodes()) == ["a", "b"]


@pytest.mark.parametrize("said", [{"time_limit_s": 86400}, {"earlier_run_s": 86400}, {"resumable": True}])
def test_a_job_of_which_something_is_known_goes_first_but_not_before_a_higher_priority(said):
    known = rigid("known", submitted_at_s=1, **said)
    assert started([rigid("silent"), known]) == ["known"]
    assert started([rigid("silent", priority=1), known]) == ["silent"]


def test_what_a_job_declares_gains_it_nothing_against_another_tenant_or_user():
    brief = rigid("brief", user="ann", time_limit_s=1)
    heavy = Tenant("default", usage=0.5, user_usage={"ann": 0.5})
    assert started([brief, rigid("other", tenant="other")], tenants=(heavy,)) == ["other"]
    assert started([brief, rigid("other", user="bo")], tenants=(heavy,)) == ["other"]


def test_estimated_starts_follow_the_same_order():
    running = measured("running", 500, max_workers=1, blocks=holding({"n0": 1}))
    plan = decide([running, measured("long", 900), measured("short", 100, submitted_at_s=1)], ONE_SLOT)
    assert plan.jobs["short"].starts_at_s < plan.jobs["long"].starts_at_s


def test_a_resumable_job_is_stopped_for_one_that_has_had_far_less():
    def winner(running, **waiting):
        new = rigid("new", submitted_at_s=running.ran_s, **waiting)
        return started([running, new], now_s=running.ran_s)

    long = resumable(8 * HOUR_S, since_s=HOUR_S)
    assert winner(long, resumable=True) == ["new"]
    assert winner(long, time_limit_s=600) == ["new"]
    assert winner(long, resumable=True, ran_s=4.1 * HOUR_S) == ["running"]
    assert winner(long) == ["running"]
    assert winner(replace(long, resumable=False), resumable=True) == ["running"]
    assert winner(replace(long, time_limit_s=8 * HOUR_S + 60), resumable=True) == ["running"]


def test_a_sweep_of_like_resumable_jobs_runs_in_order_and_does_not_take_turns():
    later = rigid("later", resumable=True, submitted_at_s=1)
    assert started([resumable(3 * HOUR_S, since_s=3 * HOUR_S), later], now_s=3 * HOUR_S) == ["running"]
    assert started([rigid("stopped", resumable=True, ran_s=HOUR_S), later], now_s=2) == ["stopped"]
    known = {"earlier_run_s": 9 * HOUR_S}
    running = resumable(5 * HOUR_S, since_s=5 * HOUR_S, **known)
    assert started([running, replace(later, **known)], now_s=5 * HOUR_S) == ["running"]


def test_a_resumable_job_runs_for_long_enough_to_pay_for_its_restart():
    new = rigid("new", resumable=True, submitted_at_s=9 * HOUR_S)
    slow = MoveCosts(restart_s=300)
    for running, winner in (
        (resumable(9 * HOUR_S, since_s=599), "running"),
        (resumable(9 * HOUR_S, since_s=600), "new"),
        (resumable(9 * HOUR_S, since_s=5999, costs=slow), "running"),
        (resumable(9 * HOUR_S, since_s=6000, costs=slow), "new"),
    ):
        assert started([running, new], now_s=9 * HOUR_S) == [winner]


def test_a_resumable_job_that_has_waited_long_runs_until_it_has_had_its_part_of_the_time():
    def winner(ran_s):
        now_s = 100 * HOUR_S + ran_s
        old = rigid("old", resumable=True, ran_s=ran_s, blocks=holding({"n0": 1}, started_at_s=100 * HOUR_S))
        return started([old, rigid("new", resumable=True, submitted_at_s=now_s)], now_s=now_s)

    assert winner(4 * HOUR_S) == ["old"]
    assert winner(5 * HOUR_S) == ["new"]


def test_a_stopped_job_gets_its_turn_among_a_stream_of_new_ones():
    def winner(now_s):
        new = rigid("new", resumable=True, submitted_at_s=now_s)
        return started([rigid("old", resumable=True, ran_s=4 * HOUR_S), new], now_s=now_s)

    assert winner(100 * HOUR_S) == ["new"]
    assert winner(101 * HOUR_S) == ["old"]
