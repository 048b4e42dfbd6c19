"""The network interface that a worker uses, which torch's own variables choose."""

import ipaddress
import os
import socket

import psutil


def own_address(towards_coordinator: str) -> str:
    """Where other workers reach this one: on GLOO_SOCKET_IFNAME, or else as the coordinator does."""
    name = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0].strip()
    if not name:
        return towards_coordinator
    addresses = _addresses()
    if name not in addresses:
        problem = "has no IPv4 address" if name in psutil.net_if_addrs() else "this node does not have"
        raise ValueError(
            f"GLOO_SOCKET_IFNAME names the network interface {name!r}, which {problem}. "
            f"Choose one of {', '.join(sorted(addresses))}, or leave the variable out"
        )
    # Loopback may be meant for the script's own process group, and would hide this worker from other nodes.
    return towards_coordinator if ipaddress.ip_address(addresses[name]).is_loopback else addresses[name]


def check_nccl_interface() -> None:
    """NCCL reads its variable itself, but reports a wrong name as an internal error."""
    chosen = os.environ.get("NCCL_SOCKET_IFNAME", "")
    if not chosen or chosen.startswith("^"):
        return
    names, present = chosen.removeprefix("=").split(","), sorted(psutil.net_if_addrs())
    whole = chosen.startswith("=")
    if not any(one == name if whole else one.startswith(name) for one in present for name in names):
        raise ValueError(
            f"NCCL_SOCKET_IFNAME is {chosen!r}, which matches no network interface of this node. "
            f"Choose one of {', '.join(present)}, or leave the variable out"
        )


def _addresses() -> dict[str, str]:
    return {
        name: address.address
        for name, addresses in psutil.net_if_addrs().items()
        for address in reversed(addresses)
        if address.family == socket.AF_INET
    }
