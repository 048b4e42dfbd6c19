"""What each node of a Ray cluster says of itself. As a program, this asks them all and prints the answers.

Ray sends the functions of a driver's main module by value, so nodes with another Shoal, or none, can answer.
"""

import json
import logging
import os
import subprocess
import sys
import time
from dataclasses import asdict, dataclass, replace
from typing import Any

from shoal.protocol.version import PROTOCOL, describe_mismatch, installed_protocol

_NODE_PATIENCE_S = 90
_AUTOSCALER_PATIENCE_S = 20
_COUNT_GPUS = "from torch import cuda; print(cuda.device_count() if cuda.is_available() else 0)"


@dataclass(frozen=True)
class NodeReport:
    name: str
    takes_workers: bool
    gpus: int
    usable_gpus: int = 0
    shoal: str | None = None
    error: str | None = None
    """The rest of a sentence that starts with the node's name."""


def count_gpus(env: dict[str, str] | None = None) -> int:
    """How many GPUs torch can use on this machine."""
    counted = subprocess.run([sys.executable, "-c", _COUNT_GPUS], env=env, capture_output=True, text=True)
    return 0 if counted.returncode else int(counted.stdout.split()[-1])


def _inspect_node(node: NodeReport, storage: str, sample: str | None) -> NodeReport:
    """Runs on the node, and completes its report."""
    if (protocol := installed_protocol()) != PROTOCOL:
        return replace(node, error=describe_mismatch("", protocol).lstrip())
    try:
        from shoal import __version__
        from shoal.storage.stores import Storage
    except ImportError as error:
        return replace(node, error=f"cannot import Shoal: {error}.")
    try:
        if sample:
            with Storage(storage).read(sample) as file:
                file.read()
    except OSError as error:
        return replace(node, error=f"cannot read what this machine has put in storage: {error}.")
    # Ray may have hidden the GPUs from a task that holds none.
    env = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    return replace(node, shoal=__version__, usable_gpus=count_gpus(env) if node.gpus else 0)


def _autoscaler_fault() -> str | None:
    from shoal.service.ray_internals import autoscaler_heartbeat

    if not (first := autoscaler_heartbeat()):
        return (
            "There are pools, but Ray's autoscaler v2 has never run here. "
            "Start the head with RAY_enable_autoscaler_v2=1: version 1 ignores which pool is asked for."
        )
    deadline_s = time.monotonic() + _AUTOSCALER_PATIENCE_S
    while time.monotonic() < deadline_s:
        time.sleep(0.5)
        if autoscaler_heartbeat() != first:
            return None
    return (
        f"Ray's autoscaler has done nothing for {_AUTOSCALER_PATIENCE_S} s, so no node will come or go. "
        "See its log. If it has died, restart the head."
    )


def _survey(
    address: str, storage: str, sample: str | None, has_pools: bool
) -> tuple[list[NodeReport], str | None, str | None]:
    """Each node's report, and what to say about any coordinators of another release and the autoscaler."""
    import ray

    from shoal.service.runtime.on_ray.nodes import run_on

    # This import also has Ray send `installed_protocol` by value.
    from shoal.service.runtime.on_ray.versions import foreign_coordinators

    # This refuses a cluster with another version of Ray or of Python.
    ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    task = ray.remote(_inspect_node)

    def living() -> dict[str, Any]:
        return {row["NodeID"]: row for row in ray.nodes() if row["Alive"]}  # type: ignore[no-untyped-call]

    asked = {}
    for node_id, row in living().items():
        name = f"node {node_id[:12]} ({row['NodeManagerHostname']})"
        node = NodeReport(name, bool(row["Resources"].get("CPU")), int(row["Resources"].get("GPU", 0)))
        asked[node_id] = run_on(node_id, task, node, storage, sample), node
    answers = [answer for answer, _ in asked.values()]
    answered, _ = ray.wait(answers, num_returns=len(answers), timeout=_NODE_PATIENCE_S)

    def report(answer: Any, node: NodeReport) -> NodeReport:
        if answer not in answered:
            return replace(node, error=f"did not answer in {_NODE_PATIENCE_S} s.")
        try:
            found: NodeReport = ray.get(answer)
        except ray.exceptions.RayError as error:
            return replace(node, error=f"failed to answer: {str(error).strip().splitlines()[-1]}")
        return found

    # Ray lists a node for a while after it has gone, as the control plane's old ones do after an upgrade.
    reports = [report(*asked[node_id]) for node_id in living() if node_id in asked]
    actors: Any = ray.util.list_named_actors(all_namespaces=True)
    ours = [one["name"] for one in actors if one["namespace"].startswith("shoal-")]
    return reports, foreign_coordinators(ours), _autoscaler_fault() if has_pools else None


if __name__ == "__main__":
    try:
        print(json.dumps(_survey(*json.load(sys.stdin)), default=asdict))
    except Exception as failure:
        print(" ".join(str(failure).split()))
        sys.exit(1)
