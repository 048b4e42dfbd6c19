"""Searches on a real Ray cluster of four slots, under a real `Tuner`. The tests share its two blocks."""

from pathlib import Path

import psutil
import pytest

from shoal.search_spec import SearchSpec
from shoal.specfile import read_spec_file, revised
from shoal.wire import TenantPatch
from tests.support.journey import PATIENCE_S, SCRIPTS, ServeProcess
from tests.support.processes import wait_until
from tests.support.ray_cluster import RayCluster

pytestmark = [pytest.mark.ray, pytest.mark.timeout(1200)]

# A trial of this length lasts a minute, unless it is stopped.
LONG = 300


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("searches")
    with RayCluster(folder / "ray.log", nodes=1, slots=4) as cluster:
        server = ServeProcess(folder / "home", cluster)
        try:
            server.start()
            yield server
        finally:
            server.kill()


def start(client, qualities, short):
    """A search over two-worker trials in this order, of which the first `short` end by themselves."""
    grid = [{"quality": one, "epochs": 2 if n < short else LONG} for n, one in enumerate(qualities)]
    search = {"metric": "score", "mode": "max", "space": {"params": {"grid": grid}}}
    spec = SearchSpec(command="python trial.py", workers={"min": 2, "per_block": 2}, search=search)
    return client.submit_search(spec, SCRIPTS).id


def until_ended(client, search_id, trials):
    for search in client.follow_search(search_id):
        assert "keeps failing" not in search.reason
        if search.trials_ended >= trials:
            return


def finish(client, search_id):
    *_, search = client.follow_search(search_id)
    assert search.state == "succeeded", search.reason
    assert {trial.state for trial in search.trials} == {"succeeded"}
    return search


def processes(mark):
    found = psutil.Process().children(recursive=True)
    return [one for one in found if mark in " ".join(one.as_dict(["cmdline"])["cmdline"] or ())]


def set_ceiling(client, cpus):
    client.update_tenant("default", TenantPatch(ceiling={"cpus": cpus}))


def test_a_search_outlasts_a_halved_quota_and_returns_every_slot(server):
    client = server.client
    set_ceiling(client, 4)
    search_id = start(client, [1 - number / 100 for number in range(4)] + [0.1] * 8, short=4)
    (driver,) = wait_until(lambda: processes("tuning.driver"))
    until_ended(client, search_id, 5)
    assert driver.is_running(), "a new driver gives the same verdicts, but late"
    wait_until(lambda: client.cluster().in_use.cpus == 4, PATIENCE_S)

    set_ceiling(client, 2)
    wait_until(lambda: client.cluster().in_use.cpus <= 2, PATIENCE_S)
    usage = [sum(trial.allocated for trial in search.trials) for search in client.follow_search(search_id)]
    assert max(usage[len(usage) // 2 :]) == 2

    search = finish(client, search_id)
    assert len(search.trials) == 12
    assert all("not among the best" in trial.stopped_early for trial in search.trials[4:])
    assert all(list(client.checkpoints(trial.id)) for trial in search.trials)
    assert (search.best.number, search.best.value) == (1, 0.75)
    assert client.cluster().in_use.cpus == 0
    assert {block.state for node in client.cluster().nodes for block in node.blocks} == {"idle"}
    wait_until(lambda: not processes("ray::StandIn") and not processes("tuning.driver"))


def test_a_search_outlives_its_driver_and_the_server_and_remembers_its_trials(server):
    client = server.client
    set_ceiling(client, None)
    # Each later trial beats the one before, so only a scheduler that knows the first five would stop it.
    qualities = [1.0] * 5 + [number / 100 for number in range(1, 16)]
    search_id = start(client, qualities, short=5)

    until_ended(client, search_id, 5)
    (driver,) = processes("tuning.driver")
    assert not [name for name in driver.environ() if name.startswith("SHOAL_")]
    driver.kill()
    until_ended(client, search_id, 14)
    server.kill()
    server.start()

    search = finish(client, search_id)
    assert [trial.settings["params"]["quality"] for trial in search.trials] == qualities
    assert [bool(trial.stopped_early) for trial in search.trials] == [False] * 5 + [True] * 15


def test_the_example_runs(server):
    spec = read_spec_file(Path(__file__).parents[2] / "examples/search/search.yaml")
    if not Path(spec.params["path"]).exists():
        pytest.skip("Debian's dataset-fashion-mnist is not installed")
    shorter = {"search.trials": 2, "params.epochs": 1, "workers": {"min": 2, "per_block": 2}}
    assert finish(server.client, server.client.submit_search(revised(spec, shorter)).id).best.value > 0.5
