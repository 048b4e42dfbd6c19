"""What the service asks the autoscaler for, and what it learns about the pools."""

from dataclasses import replace

import pytest

from shoal import wire
from shoal.schedulers.pools.supply import HOUR_S, PATIENCE_S
from shoal.service import cluster
from shoal.service.jobs import jobs
from shoal.service.runtime.interface import Node
from shoal.service.telemetry.prometheus import exposition
from tests.support.cluster import ADMIN, FakeCluster, scripted_service, settle, skip_ahead, submit


def pool(name, **fields):
    return wire.Pool(**{"name": name, "cpus": 8, "max_nodes": 2, "labels": {"pool": name}} | fields)


def configure(service, *pools, **prices):
    cluster.patch(service, ADMIN, wire.ClusterPatch(policy="shoal", pools=pools, prices=prices))
    settle(service)


def asked(service):
    settle(service)
    return [demand.labels["pool"] for demand in service.runtime.wanted]


def deliver(service, node_id, name="spot"):
    service.runtime.nodes[node_id] = Node(node_id, 8, 0, 16, labels={"pool": name}, spot=name == "spot")
    settle(service)


def lose(service, node_id):
    del service.runtime.nodes[node_id]
    service.runtime.lost_nodes |= {node_id}


def supply(service):
    settle(service)
    return {one.pool: one for one in cluster.view(service, ADMIN).supply}


def test_each_pool_that_does_not_deliver_is_passed_over_and_demand_lapses_with_the_job(service):
    configure(service, pool("dear", price=3), pool("spot", spot=True, price=1), pool("steady", price=2))
    job = submit(service, workers={"cpus": 8})
    assert asked(service) == asked(service) == ["spot"]
    [demand] = service.runtime.wanted
    assert (demand.worker.cpus, demand.workers, demand.spot) == (8, 1, True)
    skip_ahead(service, PATIENCE_S)
    assert asked(service) == asked(service) == ["steady"]
    jobs.cancel(service, ADMIN, job)
    assert asked(service) == []

    submit(service, workers={"cpus": 8, "spot": False})
    assert asked(service) == asked(service) == ["steady"]
    skip_ahead(service, PATIENCE_S)
    assert asked(service) == ["dear"]


def test_a_pool_s_own_price_counts_before_the_one_that_the_cluster_s_prices_imply(service):
    pools = pool("own", price=0.5), pool("spot", spot=True, memory_gb=10), pool("steady")
    configure(service, *pools)
    assert [one.price for one in supply(service).values()] == [0.5, None, None]
    submit(service, workers={"cpus": 8})
    configure(service, *pools, cpu_hour=0.1, memory_gb_hour=0.02, spot_factor=0.4)
    assert [one.price for one in supply(service).values()] == pytest.approx([0.5, 0.4, 0.8])
    assert asked(service) == ["spot"]
    configure(service, *pools, spot_factor=0.6)
    assert asked(service) == ["own"]


def test_lost_nodes_count_as_preemptions_and_turn_a_fixed_size_job_to_on_demand(service):
    configure(service, pool("spot", spot=True, price=1), pool("steady", price=2))
    job = submit(service, elastic=False, workers={"cpus": 8})
    assert asked(service) == ["spot"]
    jobs.cancel(service, ADMIN, job)
    for number in range(20):
        deliver(service, f"spot-{number}")
    skip_ahead(service, HOUR_S / 10)
    service.runtime.nodes["spot-2"] = replace(service.runtime.nodes["spot-2"], draining=True)
    settle(service)
    service.runtime.nodes = {}
    service.runtime.lost_nodes = frozenset(f"spot-{number}" for number in range(2, 20))

    spot, steady = supply(service).values()
    assert (spot.preemptions, spot.node_hours) == pytest.approx((18, 2), rel=0.05)
    assert (spot.preemption_rate, steady.preemption_rate) == pytest.approx((18.5 / 12, 0), rel=0.05)
    submit(service, elastic=False, workers={"cpus": 8})
    submit(service, workers={"cpus": 8})
    assert asked(service) == ["spot", "steady"]


def test_a_long_fixed_size_job_leaves_an_idle_spot_node_alone_until_no_other_comes(service):
    configure(service, pool("spot", spot=True, price=1), pool("steady", price=2))
    deliver(service, "idle")
    job = submit(service, elastic=False, workers={"cpus": 8}, time_limit_s=72 * HOUR_S)
    assert asked(service) == asked(service) == ["steady"]
    assert "it keeps off spot, where preemptions would cost too much" in settle(service, job).reason
    skip_ahead(service, PATIENCE_S)
    assert settle(service, job).state == "running"
    assert asked(service) == []


def test_nodes_that_go_with_the_head_are_no_preemptions(service):
    configure(service, pool("spot", spot=True))
    deliver(service, "one")
    service.runtime.reachable = False
    settle(service)
    service.runtime.reachable, service.runtime.nodes = True, {}
    assert supply(service)["spot"].preemptions == 0


def test_a_pool_that_replaces_the_nodes_it_loses_is_not_sold_out(service):
    configure(service, pool("spot", spot=True, max_nodes=4), pool("steady"))
    deliver(service, "first")
    for _ in range(3):
        submit(service, workers={"cpus": 8})
    assert asked(service) == asked(service) == ["spot"] * 2
    skip_ahead(service, PATIENCE_S - 100)
    lose(service, "first")
    deliver(service, "second")
    skip_ahead(service, 200)
    assert not supply(service)["spot"].sold_out


def test_a_restart_forgets_neither_preemptions_nor_what_is_sold_out(tmp_path):
    runtime = FakeCluster()
    with scripted_service(tmp_path, runtime) as service:
        configure(service, pool("spot", spot=True), pool("steady"))
        deliver(service, "one")
        lose(service, "one")
        submit(service, workers={"cpus": 8})
        assert asked(service) == asked(service) == ["spot"]
        skip_ahead(service, PATIENCE_S)
        assert asked(service) == ["steady"]
    with scripted_service(tmp_path, runtime) as service:
        assert asked(service) == ["steady"]
        assert supply(service)["spot"].preemptions == pytest.approx(1, rel=0.05)
        assert b'shoal_pool_sold_out{pool="spot"} 1.0' in exposition(service)


def test_a_dead_autoscaler_raises_the_alarm_only_where_there_are_pools(service):
    service.runtime.autoscaler_up = False
    settle(service)
    assert b"shoal_autoscaler_up" not in exposition(service)
    configure(service, pool("spot", spot=True))
    assert b"shoal_autoscaler_up 0.0" in exposition(service)
