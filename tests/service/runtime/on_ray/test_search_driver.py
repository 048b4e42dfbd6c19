"""Searches with a real driver process, on the scripted cluster."""

import psutil
import pytest

from shoal.service.runtime.on_ray.search_driver import DriverProcess
from shoal.service.searches import searches
from tests.support.cluster import ADMIN, FakeCluster, scripted_service
from tests.support.processes import is_gone, wait_until
from tests.support.searches import coordinator, finish, look, report, start_search

pytestmark = pytest.mark.slow

SPACE = {"params.lr": {"grid": list(range(16))}}


class ClusterWithRealDrivers(FakeCluster):
    def __init__(self, log):
        super().__init__(nodes=4, slots=4)
        self._log = log

    def start_search_driver(self, search_id, wake):
        return DriverProcess(search_id, self._log, wake)


def driver_process():
    children = psutil.Process().children()
    (driver,) = [one for one in children if "shoal.service.tuning.driver" in (one.as_dict()["cmdline"] or ())]
    return driver


def until_made(service, search_id, count):
    wait_until(lambda: len(look(service, search_id).trials) >= count)


def test_a_search_is_one_process_without_credentials_however_many_trials_are_open(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOAL_ADMIN_TOKEN", "a-token-that-only-the-server-knows")
    with scripted_service(tmp_path, ClusterWithRealDrivers(tmp_path / "log")) as service:
        search_id = start_search(service, trials=16, space=SPACE)
        until_made(service, search_id, 16)
        for number in (1, 16):
            report(service, search_id, number, 1, accuracy=number / 100)
            wait_until(lambda number=number: coordinator(service, search_id, number).desired.rung.at == 4)

        driver = driver_process()
        assert driver.children() == []
        assert driver.net_connections("inet") == [], "without a connection, it can start nothing on Ray"
        assert not [name for name in driver.environ() if name.startswith("SHOAL_")]
        searches.cancel(service, ADMIN, search_id)
        assert look(service, search_id).state == "cancelled"
        wait_until(lambda: is_gone(driver.pid))


def test_a_search_outlives_its_driver_and_the_server_and_remembers_its_trials(tmp_path):
    def is_stopped_early(service, number):
        """Each later trial beats the one before, so only a driver that knows the first would stop it."""
        until_made(service, search_id, number)
        report(service, search_id, number, 1, accuracy=number / 100)
        reason = wait_until(lambda: coordinator(service, search_id, number).desired.stop)
        finish(service, search_id, number)
        return "not among the best" in reason

    cluster = ClusterWithRealDrivers(tmp_path / "log")
    with scripted_service(tmp_path, cluster) as service:
        search_id = start_search(service, trials=16, space=SPACE, parallel=1)
        until_made(service, search_id, 1)
        report(service, search_id, 1, 1, accuracy=1.0)
        finish(service, search_id, 1)
        until_made(service, search_id, 2)
        driver_process().kill()
        assert is_stopped_early(service, 2)
    with scripted_service(tmp_path, cluster) as service:
        assert is_stopped_early(service, 3)
        assert [one.settings["params.lr"] for one in look(service, search_id).trials[:3]] == [0, 1, 2]
