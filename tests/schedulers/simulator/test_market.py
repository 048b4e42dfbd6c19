"""The simulated cloud, and replays that buy from it."""

from dataclasses import replace

import pytest

from shoal.schedulers import MoveCosts, Pool, Resources
from shoal.schedulers.simulator.cloud import Cloud
from shoal.schedulers.simulator.engine import Setup
from shoal.schedulers.simulator.market import replay_buying
from shoal.schedulers.simulator.workloads import NodeChange, Submission, _fixed_duration

HOUR_S = 3600
STEADY = Pool("steady", Resources(gpus=4), 4, price=12)
SPOT = replace(STEADY, name="spot", spot=True, price=3)
SETUP = Setup(nodes=4, costs=MoveCosts())
# One machine, which is replaced every half an hour.
CHURN = [NodeChange(0, True, "a"), NodeChange(1800, False, "a"), NodeChange(1800, True, "b")]
CHURN += [NodeChange(3600, False, "b"), NodeChange(3600, True, "c")]


def job(hours, name="job", at_s=0):
    return Submission(name, at_s, _fixed_duration(hours * HOUR_S), 4, 1, rigid=True)


def buy(jobs, pools, trace=(), **rules):
    cloud = Cloud(pools, trace)
    return replay_buying(jobs, "shoal", replace(SETUP, **rules), cloud, 24 * HOUR_S), cloud


def test_a_node_is_paid_for_from_its_order_until_it_has_idled_for_five_minutes():
    bill, cloud = buy([job(1), job(1, "later", 10 * HOUR_S + 1)], [STEADY])
    # Each job waits for a tick, a boot and its start. The last node is still there at the end.
    assert (bill.mean_jct_s, bill.unfinished) == (pytest.approx(HOUR_S + 60 + 60 + 20, abs=1), 0)
    assert cloud.node_hours["steady"] * 60 == pytest.approx(62 + 4 + 62)
    assert bill.cost == pytest.approx(12 * cloud.node_hours["steady"])


def test_an_empty_spot_market_is_passed_over_after_ten_minutes():
    bill, cloud = buy([job(1)], [SPOT, STEADY])
    assert list(cloud.node_hours) == ["steady"]
    assert bill.mean_jct_s - buy([job(1)], [STEADY])[0].mean_jct_s == pytest.approx(600, abs=60)


def test_a_job_that_cannot_outlast_a_spot_node_ends_only_if_it_resumes_or_can_buy_another_kind():
    bill, cloud = buy([job(2)], [SPOT], CHURN)
    assert (bill.unfinished, bill.mean_jct_s) == (1, 24 * HOUR_S)
    assert cloud.pools()[0].preemption_rate > 1  # So the trace has gone on repeating.

    resumed, cloud = buy([job(2)], [SPOT, STEADY], CHURN, resumable=True)
    assert (resumed.unfinished, list(cloud.node_hours)) == (0, ["spot"])
    moved, cloud = buy([job(2)], [SPOT, STEADY], CHURN)
    assert (moved.unfinished, list(cloud.node_hours)) == (0, ["spot", "steady"])
    assert moved.cost > 24 > resumed.cost
