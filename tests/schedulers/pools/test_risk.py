"""Which present nodes a fixed-size job keeps off."""

from dataclasses import replace

import pytest

from shoal.schedulers import POLICY_NAMES, Block, Job, Node, Pool, Resources, Snapshot, policy_named
from shoal.schedulers.pools.risk import off_risky_nodes

GPU, FOUR = Resources(gpus=1), Resources(gpus=4)
STEADY = Pool("steady", FOUR, 1, price=12)
SPOT = Pool("spot", FOUR, 10, spot=True, price=4, preemption_rate=0.6)
LONG = Job("long", min_workers=4, max_workers=4, worker=GPU, elastic=False, time_limit_s=6 * 3600)
SPOT_NODE, STEADY_NODE = Node("a", FOUR, spot=True, pool="spot"), Node("b", FOUR, pool="steady")


def outcome(job=LONG, *others, nodes=(SPOT_NODE,), pools=(SPOT, STEADY), policy="shoal", **fields):
    """The nodes that the job starts on, and those that are asked for."""
    snapshot = off_risky_nodes(Snapshot(0, nodes, (job, *others), pools=pools, **fields))
    plan = policy_named(policy).plan(snapshot)
    return [node for layout in plan.jobs[job.id].start for node in layout], plan.nodes_wanted


@pytest.mark.parametrize("policy", POLICY_NAMES)
def test_a_long_job_buys_a_steady_node_and_starts_on_it_although_a_spot_node_is_idle(policy):
    assert outcome(policy=policy) == ([], {"steady": 1})
    assert outcome(nodes=(SPOT_NODE, STEADY_NODE), policy=policy) == (["b"], {})


@pytest.mark.parametrize("change", [{"time_limit_s": 600}, {"resumable": True}, {"elastic": True}])
def test_a_job_with_little_to_lose_takes_the_spot_node(change):
    assert outcome(replace(LONG, **change)) == (["a"], {})


def test_no_job_waits_for_a_pool_that_has_no_room_for_it_or_is_no_cheaper():
    holder = Job("holder", worker=GPU, elastic=False, blocks=(Block("1", {"b": 1}),))
    assert outcome(LONG, holder, nodes=(SPOT_NODE, STEADY_NODE)) == (["a"], {})
    assert outcome(nodes=(SPOT_NODE, replace(STEADY_NODE, closed=True))) == (["a"], {})
    assert outcome(max_nodes=1) == (["a"], {})
    for change in ({"sold_out": True}, {"price": 100}, {"capacity": Resources(gpus=2)}):
        assert outcome(pools=(SPOT, replace(STEADY, **change))) == (["a"], {})


def test_a_job_does_not_keep_off_the_pool_that_it_would_buy_from():
    # The large node is the cheaper for each GPU, but not for this job alone.
    large = replace(STEADY, capacity=Resources(gpus=64), price=64)
    assert outcome(nodes=(), pools=(SPOT, large)) == ([], {"spot": 1})
    assert outcome(pools=(SPOT, large)) == (["a"], {})
