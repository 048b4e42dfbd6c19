"""How a tenant's users take turns, and the ceiling for each of them."""

from dataclasses import replace

import pytest

from shoal.schedulers import POLICY_NAMES, Job, Pool, Quota, Resources, Tenant, refusal
from shoal.schedulers.policies.baselines import TIRESIAS_THRESHOLD_S
from tests.support.snapshots import carried_out, cpu_nodes, decide, holding, moves, sizes

CAPPED = (Tenant("default", user_ceiling=Quota(cpus=2)),)


def queued(user, count, after_s=0, **fields):
    return [Job(f"{user}{i}", user=user, submitted_at_s=after_s + i, **fields) for i in range(count)]


def running(user, count, **fields):
    jobs = queued(user, count, **fields)
    return [replace(job, blocks=holding({f"n{i // 2}": 1})) for i, job in enumerate(jobs)]


def started(plan):
    return {job for job, workers in sizes(plan).items() if workers}


@pytest.mark.parametrize("policy", sorted(set(POLICY_NAMES) - {"fifo"}))
def test_a_freed_worker_goes_to_one_users_only_job_and_not_to_anothers_hundredth(policy):
    jobs = [*running("ann", 3), *queued("ann", 100)[3:], *queued("bo", 1, after_s=100)]
    plan = decide(jobs, policy=policy, now_s=100)
    assert started(plan) == {"ann0", "ann1", "ann2", "bo0"}
    assert plan.jobs["ann3"].cause == "user_share"
    assert (
        "user ann holds 3 workers, and the other users of tenant default hold 1" in plan.jobs["ann3"].reason
    )
    jobs = carried_out(jobs, plan)
    assert not moves(jobs, decide(jobs, policy=policy, now_s=101))


def test_priority_comes_before_shares():
    assert started(decide([*queued("ann", 5, priority=1), *queued("bo", 1)])) == {f"ann{i}" for i in range(4)}


def test_where_one_job_fits_at_a_time_the_user_who_has_had_less_goes_first():
    jobs = [
        *queued("ann", 3, min_workers=4, max_workers=4),
        *queued("bo", 1, 9, min_workers=4, max_workers=4),
    ]
    assert started(decide(jobs)) == {"ann0"}
    assert started(decide(jobs, tenants=(Tenant("default", user_usage={"ann": 0.01}),))) == {"bo0"}


def test_an_odd_worker_does_not_change_hands_as_usage_drifts():
    jobs, nodes = queued("ann", 1, max_workers=5) + queued("bo", 1, max_workers=5), cpu_nodes(5, slots=1)
    jobs = carried_out(jobs, decide(jobs, nodes))
    for user in ("ann", "bo"):
        assert not moves(jobs, decide(jobs, nodes, tenants=(Tenant("default", user_usage={user: 0.1}),)))


def test_a_guarantee_takes_its_workers_from_the_user_who_has_most():
    late = Job("bo0", user="bo", submitted_at_s=9, blocks=holding({"n1": 1}))
    jobs = [*running("ann", 3), late, Job("owed", "speech")]
    assert started(decide(jobs, tenants=(Tenant("speech", Quota(cpus=1)),))) == {
        "ann0",
        "ann1",
        "bo0",
        "owed",
    }


def test_resumable_jobs_that_have_had_their_turn_give_another_user_an_equal_share():
    fields = {"elastic": False, "resumable": True}
    jobs = running("ann", 4, ran_s=10**5, **fields) + queued("bo", 4, after_s=10**5, **fields)
    plan = decide(jobs, now_s=10**5 + 10)
    assert sorted(job.rstrip("0123") for job in started(plan)) == ["ann", "ann", "bo", "bo"]
    jobs = carried_out(jobs, plan)
    assert not moves(jobs, decide(jobs, now_s=10**5 + 11))


def test_under_tiresias_only_a_job_of_the_first_queue_stops_another():
    old = running("ann", 4, service_s=TIRESIAS_THRESHOLD_S)
    newcomers = [Job("new", user="bo", submitted_at_s=9), *queued("cy", 1, 9, service_s=TIRESIAS_THRESHOLD_S)]
    assert started(decide(old + newcomers, policy="tiresias")) == {"ann0", "ann1", "ann2", "new"}


@pytest.mark.parametrize("policy", POLICY_NAMES)
def test_a_user_at_the_ceiling_is_told_so_and_holds_nobody_up(policy):
    plan = decide(queued("ann", 3) + queued("bo", 1, after_s=9), policy=policy, tenants=CAPPED)
    assert started(plan) == {"ann0", "ann1", "bo0"}
    assert plan.jobs["ann2"].cause == "user_ceiling"
    assert plan.jobs["ann2"].reason.startswith(
        "Waiting for 1 worker: user ann uses 2 CPUs, "
        "and tenant default has a ceiling of 2 CPUs for each user."
    )


def test_no_node_is_asked_for_beyond_a_users_ceiling():
    pools = (Pool("more", Resources(cpus=1), max_nodes=9),)
    plan = decide(queued("ann", 5) + queued("bo", 1), cpu_nodes(1, slots=1), tenants=CAPPED, pools=pools)
    assert plan.nodes_wanted == {"more": 2}


def test_a_job_larger_than_the_ceiling_for_a_user_is_refused():
    assert refusal(Job("j", min_workers=2, max_workers=4), CAPPED[0], cpu_nodes()) is None
    why = refusal(Job("j", min_workers=3, max_workers=4), CAPPED[0], cpu_nodes())
    assert (
        why == "The job needs 3 workers of 1 CPU, but tenant default has a ceiling of 2 CPUs for each user."
    )
