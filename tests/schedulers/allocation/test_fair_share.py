from dataclasses import replace

import pytest

from shoal.schedulers import Cause, Job, Node, Quota, Resources, Tenant, decayed_usage
from tests.support.snapshots import carried_out, cpu_nodes, decide, holding, measured, moves, sizes

A_AND_B = (Tenant("a", Quota(cpus=2)), Tenant("b", Quota(cpus=2)))


def test_a_borrower_gives_back_a_whole_block_and_grows_again_afterwards():
    alone = [Job("a", "a", max_workers=4)]
    (borrower,) = carried_out(alone, decide(alone, tenants=A_AND_B))
    assert [block.workers for block in borrower.blocks] == [2, 2]

    both = [borrower, Job("b", "b", max_workers=2)]
    plan = decide(both, tenants=A_AND_B)
    assert sizes(plan) == {"a": 2, "b": 2}
    assert (plan.jobs["a"].keep, plan.jobs["a"].start) == ((borrower.blocks[0].id,), ())
    assert plan.jobs["a"].cause is Cause.GUARANTEE
    assert plan.jobs["a"].reason == "Has 2 of up to 4 workers: other tenants hold 2 workers, 2 by guarantee."

    regrown = decide(carried_out(both, plan)[:1], tenants=A_AND_B).jobs["a"]
    assert (regrown.workers, regrown.keep) == (4, (borrower.blocks[0].id,))


def test_reclaiming_shrinks_jobs_before_it_stops_any():
    jobs = [
        Job("rigid", "a", min_workers=2, elastic=False, blocks=holding({"n0": 2})),
        Job("elastic", "a", max_workers=2, blocks=holding({"n1": 1}, {"n1": 1})),
        Job("owner", "b", max_workers=4),
    ]
    assert sizes(decide(jobs, tenants=(Tenant("b", Quota(cpus=1)),))) == {
        "rigid": 2,
        "elastic": 1,
        "owner": 1,
    }
    assert sizes(decide(jobs, tenants=(Tenant("b", Quota(cpus=2)),))) == {
        "rigid": 2,
        "elastic": 0,
        "owner": 2,
    }


def test_without_a_guarantee_no_other_tenants_job_is_stopped():
    jobs = [Job("a", "a", min_workers=4, elastic=False, blocks=holding({"n0": 2, "n1": 2})), Job("b", "b")]
    plan = decide(jobs, tenants=(Tenant("b", weight=100),))
    assert sizes(plan) == {"a": 4, "b": 0}
    assert plan.jobs["b"].cause is Cause.FAIR_SHARE


def test_a_tenants_guarantee_does_not_stop_its_own_larger_job():
    jobs = [
        Job("big", "a", min_workers=4, elastic=False, blocks=holding({"n0": 2, "n1": 2})),
        Job("new", "a"),
    ]
    assert sizes(decide(jobs, tenants=A_AND_B)) == {"big": 4, "new": 0}


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (Tenant("a"), Tenant("b"), (6, 6)),
        (Tenant("a", weight=2), Tenant("b"), (8, 4)),
        (Tenant("a", usage=1.0), Tenant("b"), (4, 8)),
        (Tenant("a", Quota(cpus=9)), Tenant("b"), (9, 3)),
        (Tenant("a", ceiling=Quota(cpus=2)), Tenant("b"), (2, 10)),
    ],
)
def test_shares_follow_the_terms_and_not_the_jobs_progress(a, b, expected):
    jobs = [measured("a", 1e6, tenant="a", max_workers=12), measured("b", 1e3, tenant="b", max_workers=12)]
    assert tuple(sizes(decide(jobs, cpu_nodes(3, 4), tenants=(a, b))).values()) == expected


@pytest.mark.parametrize("policy", ["drf", "shoal"])
def test_dominant_shares_match_the_example_in_the_drf_paper(policy):
    jobs = [
        Job("a", "a", max_workers=9, worker=Resources(cpus=1, memory_gb=4)),
        Job("b", "b", max_workers=9, worker=Resources(cpus=3, memory_gb=1)),
    ]
    assert sizes(decide(jobs, (Node("n", Resources(cpus=9, memory_gb=18)),), policy)) == {"a": 3, "b": 2}


def test_an_odd_worker_stays_put_while_usage_drifts():
    jobs, nodes = [Job("a", "a", max_workers=3), Job("b", "b", max_workers=3)], cpu_nodes(3, 1)
    jobs = carried_out(jobs, decide(jobs, nodes))
    assert jobs[0].workers == 2
    assert not moves(jobs, decide(jobs, nodes, tenants=(Tenant("a", usage=0.1),)))


def test_a_lowered_ceiling_shrinks_a_job_and_says_so():
    job = Job("a", "a", max_workers=4, blocks=holding({"n0": 2}, {"n1": 2}))
    decided = decide([job], tenants=(Tenant("a", ceiling=Quota(cpus=2)),)).jobs["a"]
    assert (decided.keep, decided.cause) == (("b0",), Cause.CEILING)
    assert "its ceiling is 2 CPUs" in decided.reason


def test_priority_counts_within_a_tenant_and_not_between_them():
    low = Job("low", max_workers=4, blocks=holding({"n0": 2}, {"n1": 2}))
    high = Job("high", priority=5, max_workers=4, submitted_at_s=1)
    plan = decide([low, high])
    assert (sizes(plan), plan.jobs["low"].cause) == ({"low": 1, "high": 3}, Cause.PRIORITY)
    assert sizes(decide([low, replace(high, min_workers=4)])) == {"low": 0, "high": 4}
    assert sizes(decide([low, replace(high, tenant="other")])) == {"low": 2, "high": 2}


def test_usage_halves_each_half_life_however_time_is_cut():
    assert decayed_usage(0.8, 0.0, 100, half_life_s=100) == pytest.approx(0.4)
    in_two = decayed_usage(decayed_usage(0.8, 0.3, 30, 100), 0.3, 70, 100)
    assert in_two == pytest.approx(decayed_usage(0.8, 0.3, 100, 100))
    assert decayed_usage(0.8, 0.3, -5) == 0.8
