import socket
from types import SimpleNamespace

import psutil
import pytest

from shoal.trainers.network import check_nccl_interface, own_address
from shoal.trainers.sync import gloo
from tests.support import toy
from tests.support.threaded_job import run_in_threads


@pytest.fixture(autouse=True)
def interfaces(monkeypatch):
    addresses = {"lo": "127.0.0.1", "eth0": "192.0.2.1", "ib0": "198.51.100.1", "down0": None}
    listed = {
        name: [SimpleNamespace(family=socket.AF_INET6, address="fe80::1")]
        + [SimpleNamespace(family=socket.AF_INET, address=address)] * bool(address)
        for name, address in addresses.items()
    }
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: listed)


@pytest.mark.parametrize(
    ("chosen", "address"),
    [("", "192.0.2.1"), ("ib0", "198.51.100.1"), ("ib0,eth0", "198.51.100.1"), ("lo", "192.0.2.1")],
)
def test_a_worker_is_reached_on_the_chosen_interface(monkeypatch, chosen, address):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", chosen)
    assert own_address("192.0.2.1") == address


@pytest.mark.parametrize(("chosen", "problem"), [("ib", "this node does not have"), ("down0", "has no IPv4")])
def test_a_wrong_name_is_refused_with_the_right_ones(monkeypatch, chosen, problem):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", chosen)
    with pytest.raises(ValueError, match=f"'{chosen}', which {problem}.*one of eth0, ib0, lo"):
        own_address("192.0.2.1")


@pytest.mark.parametrize(
    ("right", "wrong"), [("ib", "en"), ("=ib0", "=ib"), ("en,eth", "en,wl"), ("^en", "x")]
)
def test_nccls_variable_is_checked_by_nccls_rules(monkeypatch, right, wrong):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", right)
    check_nccl_interface()
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", wrong)
    with pytest.raises(ValueError, match="matches no network interface"):
        check_nccl_interface()


@pytest.mark.slow
def test_blocks_listen_on_that_address(tmp_path, monkeypatch):
    hosts, real_group = set(), gloo.gloo_group

    def gloo_group(store, rank, size, host, timeout):
        hosts.add(host)
        return real_group(store, rank, size, host, timeout)

    monkeypatch.setattr(gloo, "gloo_group", gloo_group)
    monkeypatch.setattr("shoal.trainers.coordinator_client.own_address", lambda _: "127.0.0.2")
    run_in_threads(tmp_path, toy.script(8, 8, 1), [1, 1], sync={})
    assert hosts == {"127.0.0.2"}
