"""Hosts on this machine: network namespaces on a bridge, each sending no faster than a given rate."""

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
    if any(stats.isup for name, stats in psutil.net_if_stats().items() if name != "lo"):
        raise RuntimeError("This makes network devices, so run it under scripts/loopback-only")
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


def _run(*commands: str) -> None:
    for command in commands:
        subprocess.run(command.split(), check=True)
