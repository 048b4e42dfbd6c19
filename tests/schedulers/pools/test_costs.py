"""Which pool a job's nodes are bought from."""

import random
from dataclasses import replace
from statistics import fmean

import pytest

from shoal.schedulers import POLICY_NAMES, Job, Pool, Quota, Resources, Snapshot, Tenant, policy_named
from shoal.schedulers.estimates.forecast import Forecast
from shoal.schedulers.pools.costs import overhead

GPU = Resources(gpus=1)
ON_DEMAND = Pool("on-demand", Resources(gpus=4), 10, price=12)
SPOT = Pool("spot", Resources(gpus=4), 10, spot=True, price=4, preemption_rate=0.2)
FIXED = Job("fixed", min_workers=8, max_workers=8, worker=GPU, elastic=False, time_limit_s=6 * 3600)


def wanted(jobs, *pools, policy="shoal", **fields):
    return policy_named(policy).plan(Snapshot(0, (), tuple(jobs), pools=pools, **fields)).nodes_wanted


@pytest.mark.parametrize("policy", POLICY_NAMES)
def test_only_a_job_that_would_lose_much_work_pays_for_on_demand(policy):
    def bought(**changes):
        return wanted([replace(FIXED, **changes)], ON_DEMAND, SPOT, policy=policy)

    assert bought() == bought(time_limit_s=None, service_s=8 * 6 * 3600) == {"on-demand": 2}
    assert bought(time_limit_s=None) == bought(earlier_run_s=600) == {"spot": 2}
    assert bought(resumable=True) == bought(elastic=True) == {"spot": 2}
    assert bought(elastic=True, sharded=True, per_block=8) == {"spot": 2}
    assert bought(time_limit_s=1e9) == {"on-demand": 2}


def test_the_overhead_of_starting_over_is_what_random_preemptions_cause():
    rng, run_s, delay_s = random.Random(0), FIXED.time_limit_s, SPOT.boot_s + FIXED.costs.restart_s

    def paid_s():
        total_s = 0
        while (lasts_s := min(rng.expovariate(0.2 / 3600) for _ in range(2))) < delay_s + run_s:
            total_s += lasts_s
        return total_s + delay_s + run_s

    expected = fmean(paid_s() for _ in range(5000)) / run_s
    assert overhead(SPOT, Forecast(FIXED, 4, 8)) == pytest.approx(expected, rel=0.04)


def test_an_elastic_job_leaves_the_cheapest_pool_if_its_nodes_hardly_outlast_their_boot():
    calm = replace(SPOT, name="calm", price=4.4)
    job = replace(FIXED, elastic=True)
    assert wanted([job], calm, SPOT) == {"spot": 2}
    assert wanted([job], calm, replace(SPOT, preemption_rate=6)) == {"calm": 2}


def test_a_large_node_is_bought_only_if_enough_workers_would_share_it():
    small = Pool("small", GPU, 10, price=4)
    jobs = [Job(f"job-{i}", worker=GPU) for i in range(5)]
    assert wanted(jobs[:2], ON_DEMAND, small) == {"small": 2}
    assert wanted(jobs, ON_DEMAND, small) == {"on-demand": 1, "small": 1}
    capped = (Tenant("default", ceiling=Quota(gpus=1)),)
    assert wanted(jobs, ON_DEMAND, small, tenants=capped) == {"small": 1}


@pytest.mark.parametrize("job", [FIXED, replace(FIXED, elastic=True, sharded=True, per_block=1)])
def test_cheap_small_nodes_do_not_use_up_a_cap_that_only_large_ones_fit_under(job):
    small = Pool("small", GPU, 10, price=1)
    assert wanted([job], small, ON_DEMAND) == {"small": 8}
    assert wanted([job], small, ON_DEMAND, max_nodes=2) == {"on-demand": 2}


@pytest.mark.parametrize("cpu_price", [None, 5])
def test_without_prices_a_cpu_job_orders_no_gpus_while_a_cpu_pool_can_grow(cpu_price):
    gpu = Pool("gpu", Resources(1, 4), 1, spot=True)
    cpu = Pool("cpu", Resources(0, 96), 1, price=cpu_price)
    assert wanted([Job("a")], gpu, cpu) == {"cpu": 1}
    assert wanted([Job("a")], gpu, replace(cpu, max_nodes=0)) == {"gpu": 1}


def test_a_pool_without_a_price_is_not_taken_to_be_free():
    job = replace(FIXED, elastic=True)
    assert wanted([job], replace(ON_DEMAND, price=None), replace(SPOT, price=400)) == {"spot": 2}
    assert wanted([job], replace(ON_DEMAND, price=0), SPOT) == {"on-demand": 2}


def test_a_sold_out_pool_is_asked_only_if_no_other_can_grow():
    job, sold_out = replace(FIXED, elastic=True), replace(SPOT, sold_out=True)
    assert wanted([job], sold_out, ON_DEMAND) == {"on-demand": 2}
    assert wanted([job], sold_out, replace(ON_DEMAND, max_nodes=0)) == {"spot": 2}
    # Half of the job's minimum would stand idle while the other half did not come.
    assert wanted([job], sold_out, replace(ON_DEMAND, max_nodes=1)) == {}
