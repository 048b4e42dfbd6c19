"""What to say about a cluster, or some of its nodes, on which another release of Shoal is installed."""

from typing import NamedTuple

from shoal.protocol.version import PROTOCOL, describe_mismatch
from shoal.service.runtime.interface import ClusterView
from shoal.text import node_name

_MOST_NAMED = 3


class Mismatch(NamedTuple):
    message: str
    leaves_no_nodes: bool


def check_nodes(view: ClusterView) -> Mismatch | None:
    """Names the worker nodes that speak another protocol, if there are any."""
    workers = [node for node in view.nodes if node.cpus]
    others = [node for node in workers if node.protocol != PROTOCOL]
    if not others:
        return None
    named = " ".join(
        describe_mismatch(f"Node {node_name(node.id, node.host)}", node.protocol)
        for node in others[:_MOST_NAMED]
    )
    advice = f"No job can use {len(others)} of {len(workers)} nodes until they run the server's release."
    return Mismatch(f"{named} {advice}", leaves_no_nodes=len(others) == len(workers))
