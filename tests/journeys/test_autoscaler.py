"""The service against Ray's real autoscaler."""

import pytest

from shoal import wire
from shoal.schedulers.pools.supply import PATIENCE_S
from shoal.service import cluster
from shoal.service.app import Service
from shoal.service.doctor.checks import examine
from shoal.service.jobs import jobs
from shoal.service.settings import Settings
from tests.support.cluster import ADMIN, skip_ahead, submit
from tests.support.processes import wait_until

POOLS = [
    wire.Pool(name=name, cpus=1, max_nodes=1, labels={"shoal/pool": name}, **fields)
    for name, fields in {
        "gpu": {"gpus": 4, "spot": True, "price": 4},
        "dear": {"price": 0.3},
        "cheap": {"price": 0.2},
        "scarce": {"spot": True, "price": 0.1},
    }.items()
]


@pytest.mark.ray
def test_a_node_comes_from_the_cheapest_pool_that_delivers_and_is_given_back(tmp_path, monkeypatch):
    from tests.support.ray_autoscaler import autoscaled_cluster

    with autoscaled_cluster(tmp_path, POOLS, sold_out=["scarce"]) as ray:
        for name, value in ray.env.items():
            monkeypatch.setenv(name, value)
        settings = Settings(home=tmp_path / "home", ray=ray.address, pools=POOLS, idle_block_s=0)
        with Service(settings) as service:

            def turn_until(condition):
                def turn():
                    service.reconciler.turn()
                    return condition(view := cluster.view(service, ADMIN)) and view

                return wait_until(turn, 240)

            job = submit(service, command="true", elastic=False, workers={"gpus": 0})
            turn_until(lambda view: view.autoscaler_up and ray.orders())
            assert ray.orders() == ["ordered scarce"]

            # Doctor finds the pools in the database.
            findings = {one.check: one for one in examine(Settings(home=settings.home, ray=ray.address))}
            assert findings["autoscaler"].ok

            skip_ahead(service, PATIENCE_S)
            view = turn_until(lambda view: view.nodes and "ended scarce" in ray.orders())
            assert [node.labels["shoal/pool"] for node in view.nodes] == ["cheap"]
            assert [one.pool for one in view.supply if one.sold_out] == ["scarce"]

            turn_until(lambda _: jobs.get(service, ADMIN, job).state == "succeeded")
            ray.give_back_idle_nodes()
            view = turn_until(lambda view: not view.nodes and "ended cheap" in ray.orders())
            assert sorted(ray.orders()) == ["ended cheap", "ended scarce", "ordered cheap", "ordered scarce"]
            assert [one.preemptions for one in view.supply] == [0] * 4
