"""Hosts on this machine: network namespaces on a bridge, each sending no faster than a given rate."""

import re
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import psutil

HUB = "10.77.0.254"
"""This process's own address on the bridge."""
INTERFACE = "eth0"


@dataclass(frozen=True)
class Host:
    address: str
    enter: list[str]
    """The prefix that makes a command run on this host."""
    _port: str

    def sent_bytes(self) -> int:
        return psutil.net_io_counters(pernic=True, nowrap=False)[self._port].bytes_recv


@contextmanager
def hosts(count: int, mbit: int | None) -> Iterator[list[Host]]:
    _refuse_a_real_network()
    with ExitStack() as made:
        _run("ip link add name hub type bridge")
        made.callback(_run, "ip link delete hub")
        _run(f"ip address add {HUB}/24 dev hub", "ip link set hub up")
        yield [_host(number, mbit, made) for number in range(count)]


def _host(number: int, mbit: int | None, made: ExitStack) -> Host:
    # The namespace lasts as long as the keeper process, which ends when its input is closed.
    keep = ["unshare", "--net", "sh", "-c", "echo; cat"]
    keeper = made.enter_context(subprocess.Popen(keep, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
    keeper.stdout.readline()
    address, port, there = f"10.77.0.{number + 1}", f"port{number}", f"nsenter --target {keeper.pid} --net"
    _run(f"ip link add name {port} master hub up type veth peer name {INTERFACE} netns {keeper.pid}")
    made.callback(_run, f"ip link delete {port}")
    _run(f"{there} ip address add {address}/24 dev {INTERFACE}")
    _run(f"{there} ip link set {INTERFACE} up", f"{there} ip link set lo up")
    if mbit:
        _run(f"{there} tc qdisc add dev {INTERFACE} root tbf rate {mbit}mbit burst 128kb latency 100ms")
    return Host(address, there.split(), port)


@contextmanager
def slow_pair(mbit: int) -> Iterator[list[str]]:
    """Gives this namespace two interfaces, between which each direction is limited. Nothing else is.

    It is for workers that must share a namespace with their Ray cluster.
    """
    _refuse_a_real_network()
    ends = {"slow0": "10.77.1.1", "slow1": "10.77.1.2"}
    with ExitStack() as made:
        _run("ip link add name slow0 type veth peer name slow1")
        made.callback(_run, "ip link delete slow0")
        _run("tc qdisc add dev lo root handle 1: htb")  # Packets between local addresses pass through lo.
        made.callback(_run, "tc qdisc delete dev lo root")
        for name, address in ends.items():
            _run(f"ip address add {address}/32 dev {name}", f"ip link set {name} up")
        for number, ((name, address), other) in enumerate(
            zip(ends.items(), reversed(ends.values()), strict=True), 1
        ):
            _run(
                # By default a connection to a local address comes from that address, and has no direction.
                f"ip route replace local {address} dev {name} table local src {other} mtu 1500",
                f"tc class add dev lo parent 1: classid 1:{number} htb rate {mbit}mbit"
                " burst 128kb cburst 128kb quantum 65536",
                f"tc filter add dev lo parent 1: protocol ip u32 match ip dst {address} flowid 1:{number}",
            )
        yield list(ends)


def slow_pair_bytes() -> list[int]:
    """What has gone in each direction."""
    shown = subprocess.run(
        ["tc", "-s", "class", "show", "dev", "lo"], check=True, capture_output=True, text=True
    )
    return [int(count) for count in re.findall(r"Sent (\d+) bytes", shown.stdout)]


def _refuse_a_real_network() -> None:
    if any(stats.isup for name, stats in psutil.net_if_stats().items() if name != "lo"):
        raise RuntimeError("This makes network devices, so run it under scripts/loopback-only")


def _run(*commands: str) -> None:
    for command in commands:
        subprocess.run(command.split(), check=True)
