from datetime import UTC, datetime

import pytest

from shoal import wire
from shoal.errors import Conflict, Invalid
from shoal.service import cluster
from shoal.service.jobs import jobs
from shoal.service.runtime.interface import Node
from shoal.service.tenants import tenants, usage
from tests.support.cluster import ADMIN, settle, submit

NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)


def at(service, minutes):
    service.reconciler.clock = lambda: NOON.timestamp() + 60 * minutes
    settle(service)


def test_a_patch_changes_only_what_it_names(service):
    new = wire.NewTenant(name="vision", guarantee={"gpus": 2, "cpus": 4}, ceiling={"gpus": 8}, weight=2)
    tenants.create(service, ADMIN, new)
    with pytest.raises(Conflict):
        tenants.create(service, ADMIN, new)
    with pytest.raises(Invalid, match=r"gpus \(2\) is above the ceiling \(1\)"):
        tenants.patch(service, ADMIN, "vision", wire.TenantPatch(ceiling={"gpus": 1}))

    change = wire.TenantPatch(guarantee={"cpus": None, "memory_gb": 1})
    tenant = tenants.patch(service, ADMIN, "vision", change)
    assert (tenant.guarantee, tenant.ceiling, tenant.weight) == (
        wire.Quota(gpus=2, memory_gb=1),
        new.ceiling,
        2,
    )
    assert tenants.patch(service, ADMIN, "vision", wire.TenantPatch(ceiling=None)).ceiling == wire.Quota()


def test_held_workers_are_charged_by_the_hour_at_their_nodes_price(service):
    service.runtime.nodes = {"spot": Node("spot", cpus=4, gpus=4, memory_gb=16, gpu_type="A100", spot=True)}
    prices = wire.Prices(gpu_hour=1, gpu_types={"A100": 3}, cpu_hour=0.5, spot_factor=0.5)
    cluster.patch(service, ADMIN, wire.ClusterPatch(prices=prices))
    at(service, 30)
    job = submit(service, workers={"min": 2, "gpus": 2})
    at(service, 30)
    at(service, 120)
    assert tenants.get(service, ADMIN, "default").in_use == wire.Resources(gpus=4, cpus=2)
    service.runtime.coordinator(job).finish()
    at(service, 120)
    at(service, 300)

    # Two workers for an hour and a half, at half of 2 × 3 + 0.5.
    expected = pytest.approx((3, 9.75))
    used = usage.of_tenant(service, ADMIN, "default")
    for account in (
        jobs.get(service, ADMIN, job),
        tenants.get(service, ADMIN, "default"),
        used,
        *used.items,
    ):
        assert (account.worker_hours, account.cost) == expected
    assert used.gpu_hours == pytest.approx(6)
    assert usage.of_tenant(
        service, ADMIN, "default", until=NOON.replace(hour=13)
    ).worker_hours == pytest.approx(1)
    assert usage.of_tenant(service, ADMIN, "default", since=NOON.replace(hour=14)).items == []


def test_a_recent_share_rises_with_use_and_halves_in_a_half_life(service):
    job = submit(service, workers={"min": 2})
    for minutes in (0, 0, 60):
        at(service, minutes)
    assert tenants.get(service, ADMIN, "default").recent_share == pytest.approx(0.25, abs=0.001)
    jobs.cancel(service, ADMIN, job)
    service.reconciler.clock = lambda: NOON.timestamp() + 3600
    settle(service)
    at(service, 120)
    assert tenants.get(service, ADMIN, "default").recent_share == pytest.approx(0.125, abs=0.001)


def test_the_cluster_shows_who_holds_each_node_and_takes_changes(service):
    job = settle(service, submit(service, workers={"min": 2, "per_block": 2})).id
    view = cluster.view(service, ADMIN)
    assert (view.capacity.cpus, view.in_use.cpus, view.reachable) == (4, 2, True)
    held = [(block.job, block.workers, block.state) for node in view.nodes for block in node.blocks]
    assert held == [(job, 2, "working")]

    cluster.patch(service, ADMIN, wire.ClusterPatch(policy="drf", max_nodes=3, prices={"gpu_hour": 2}))
    view = cluster.patch(service, ADMIN, wire.ClusterPatch(prices={"cpu_hour": 1}))
    assert (view.policy, view.max_nodes, view.prices) == ("drf", 3, wire.Prices(gpu_hour=2, cpu_hour=1))
    with pytest.raises(Invalid, match="choose from"):
        cluster.patch(service, ADMIN, wire.ClusterPatch(policy="best"))
