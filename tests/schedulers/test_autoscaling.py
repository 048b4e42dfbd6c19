from dataclasses import replace

from shoal.schedulers import Job, Pool, Quota, Resources, Snapshot, StepTiming, Tenant, policy_named
from tests.support.snapshots import cpu_nodes, decide, measured

POOLS = (
    Pool("firm", Resources(cpus=2), max_nodes=8),
    Pool("spot", Resources(cpus=2), max_nodes=2, spot=True),
)
LONG = measured("a", 1e5, max_workers=10, timings=(StepTiming(1, 1, 100, 1.0), StepTiming(2, 1, 100, 0.5)))


def wanted(*jobs, **fields):
    return decide(jobs, cpu_nodes(1, pool="firm"), pools=POOLS, **fields).nodes_wanted


def test_spot_comes_before_on_demand_unless_the_job_forbids_it():
    assert wanted(LONG) == {"spot": 2, "firm": 2}
    assert wanted(replace(LONG, allow_spot=False)) == {"firm": 4}


def test_demand_stops_at_the_caps_and_at_the_tenants_ceiling():
    assert wanted(replace(LONG, max_workers=100)) == {"spot": 2, "firm": 7}
    assert wanted(LONG, max_nodes=2) == {"spot": 1}
    assert wanted(LONG, tenants=(Tenant("default", ceiling=Quota(cpus=4)),)) == {"spot": 1}


def test_no_node_is_wanted_for_a_job_that_would_not_gain_or_is_about_to_end():
    bound_by_sync = (StepTiming(1, 1, 100, 1.0), StepTiming(2, 1, 100, 0.95, 0.45))
    assert wanted(replace(LONG, timings=bound_by_sync)) == {}
    assert wanted(measured("a", 60, max_workers=10)) == {}
    assert wanted() == {}


def test_a_waiting_job_gets_the_nodes_it_lacks_but_only_if_they_would_be_enough():
    rigid = Job("a", min_workers=6, elastic=False)
    assert wanted(rigid) == {"spot": 2}
    assert wanted(rigid, max_nodes=2) == {}


def test_an_empty_cluster_is_grown_for_its_first_job():
    assert policy_named("shoal").plan(Snapshot(0, (), (Job("a"),), pools=POOLS)).nodes_wanted == {"spot": 1}
