"""Searches whose trials really train: one on a Ray cluster, and the example on plain processes."""

from pathlib import Path

import psutil
import pytest

from shoal.client import Client
from shoal.search_spec import SearchSpec
from shoal.service.app import Service
from shoal.service.settings import Settings
from shoal.specfile import read_spec_file, revised
from shoal.wire import TenantPatch
from tests.support.journey import PATIENCE_S, SCRIPTS, ServeProcess
from tests.support.process_runtime import ProcessRuntime
from tests.support.processes import wait_until
from tests.support.ray_cluster import RayCluster
from tests.support.served import served


@pytest.fixture
def client(tmp_path):
    with RayCluster(tmp_path / "ray.log", nodes=1, slots=4) as cluster:
        server = ServeProcess(tmp_path / "home", cluster)
        try:
            server.start()
            yield server.client
        finally:
            server.kill()


def finish(client, search_id):
    *_, search = client.follow_search(search_id)
    assert search.state == "succeeded", search.reason
    assert {trial.state for trial in search.trials} == {"succeeded"}
    return search


def drivers():
    found = psutil.Process().children(recursive=True)
    return [one for one in found if "tuning.driver" in " ".join(one.as_dict(["cmdline"])["cmdline"] or ())]


@pytest.mark.ray
@pytest.mark.timeout(1200)
def test_a_search_outlasts_a_halved_quota_and_returns_every_slot(client):
    client.update_tenant("default", TenantPatch(ceiling={"cpus": 4}))
    # Two good trials end by themselves. A poor one would last a minute, unless it is stopped.
    good, poor = [{"quality": one, "epochs": 2} for one in (1, 0.99)], {"quality": 0.1, "epochs": 300}
    goal = {"metric": "score", "mode": "max", "space": {"params": {"grid": good + [poor] * 6}}}
    spec = SearchSpec(command="python trial.py", workers={"min": 2, "per_block": 2}, search=goal)
    search_id = client.submit_search(spec, SCRIPTS).id
    (driver,) = wait_until(drivers)
    wait_until(lambda: client.search(search_id).trials_ended >= 2, PATIENCE_S)
    assert driver.is_running(), "a new driver gives the same verdicts, but late"
    wait_until(lambda: client.cluster().in_use.cpus == 4, PATIENCE_S)

    client.update_tenant("default", TenantPatch(ceiling={"cpus": 2}))
    wait_until(lambda: client.cluster().in_use.cpus <= 2, PATIENCE_S)
    usage = [sum(trial.allocated for trial in search.trials) for search in client.follow_search(search_id)]
    assert max(usage[len(usage) // 2 :]) == 2

    search = finish(client, search_id)
    assert len(search.trials) == 8
    assert all("not among the best" in trial.stopped_early for trial in search.trials[2:])
    assert all(list(client.checkpoints(trial.id)) for trial in search.trials)
    assert (search.best.number, search.best.value) == (1, 0.75)
    assert client.cluster().in_use.cpus == 0
    assert {block.state for node in client.cluster().nodes for block in node.blocks} == {"idle"}
    wait_until(lambda: not drivers())


@pytest.mark.slow
def test_the_example_runs(tmp_path):
    spec = read_spec_file(Path(__file__).parents[2] / "examples/search/search.yaml")
    if not Path(spec.params["path"]).exists():
        pytest.skip("Debian's dataset-fashion-mnist is not installed")
    shorter = revised(spec, {"search.trials": 2, "params.epochs": 1})
    with Service(Settings(home=tmp_path), ProcessRuntime(nodes=1)) as service, served(service) as url:
        service.start()
        client = Client(url, service.admin_token)
        assert finish(client, client.submit_search(shorter).id).best.value > 0.5
