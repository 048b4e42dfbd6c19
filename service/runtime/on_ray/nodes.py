"""Ray's nodes in Shoal's terms, and asking its autoscaler for more."""

import math
import time
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

from shoal.service import ray_internals
from shoal.service.runtime.interface import Node, NodeDemand, WorkerShape

NODE_LABEL = "ray.io/node-id"
MARKET_LABEL = "ray.io/market-type"
_GPU_LABEL = "ray.io/accelerator-type"
_SPOT_LABELS = {
    MARKET_LABEL: "spot",
    "eks.amazonaws.com/capacityType": "spot",
    "karpenter.sh/capacity-type": "spot",
    "cloud.google.com/gke-spot": "true",
    "kubernetes.azure.com/scalesetpriority": "spot",
}
_GB = 1 << 30
_HEARTBEAT_EVERY_S = 10
_SILENCE_S = 60


def bundle(worker: WorkerShape) -> dict[str, float]:
    amounts = {"CPU": worker.cpus, "GPU": worker.gpus, "memory": int(worker.memory_gb * _GB)}
    return {name: amount for name, amount in amounts.items() if amount}


def living_nodes() -> list[Node]:
    """The cluster's living nodes, with the head first."""
    draining = ray_internals.draining_nodes()
    rows = [row for row in ray.nodes() if row["Alive"]]  # type: ignore[no-untyped-call]
    rows.sort(key=lambda row: (ray_internals.HEAD_RESOURCE not in row["Resources"], row["NodeID"]))
    return [
        Node(
            id=row["NodeID"],
            cpus=int(row["Resources"].get("CPU", 0)),
            gpus=int(row["Resources"].get("GPU", 0)),
            memory_gb=row["Resources"].get("memory", 0) / _GB,
            gpu_type=row["Labels"].get(_GPU_LABEL),
            labels={name: value for name, value in row["Labels"].items() if name != NODE_LABEL},
            spot=any(row["Labels"].get(name, "").lower() == value for name, value in _SPOT_LABELS.items()),
            draining=row["NodeID"] in draining,
            host=row["NodeManagerHostname"],
        )
        for row in rows
    ]


def lost_nodes() -> frozenset[str]:
    """The dead nodes that Ray remembers, without those that the autoscaler ended for being idle."""
    dead = [row for row in ray.nodes() if not row["Alive"]]  # type: ignore[no-untyped-call]
    return frozenset(row["NodeID"] for row in dead if not ray_internals.was_given_back(row))


def run_on(node: str, task: Any, *arguments: object) -> Any:
    """Starts a remote function on a node, where it takes no CPU from jobs. Returns its result's reference."""
    return task.options(num_cpus=0, max_retries=0, label_selector={NODE_LABEL: node}).remote(*arguments)


class AutoscalerWatch:
    """Tells whether an autoscaler is at work. Nothing in Ray or KubeRay restarts one that has died."""

    def __init__(self) -> None:
        self._heartbeat = 0
        self._read_at_s = self._changed_at_s = -math.inf

    def is_up(self) -> bool:
        now_s = time.monotonic()
        if now_s - self._read_at_s >= _HEARTBEAT_EVERY_S:
            heartbeat, self._read_at_s = ray_internals.autoscaler_heartbeat(), now_s
            if heartbeat != self._heartbeat:
                self._heartbeat, self._changed_at_s = heartbeat, now_s
        return now_s - self._changed_at_s < _SILENCE_S


class AutoscalerRequests:
    """Asks for nodes with placement groups that no present node may take.

    `request_resources` would not do: Ray Train overwrites it every 20 s. The groups go with their driver, so
    a server that has died asks for nothing.
    """

    def __init__(self) -> None:
        self._asked: list[tuple[NodeDemand, PlacementGroup]] = []
        self._present: set[str] = set()

    def replace(self, wanted: list[NodeDemand], nodes: list[Node]) -> None:
        self.withdraw_if_nodes_came(nodes)
        missing = [demand for demand in wanted if demand.workers]
        for demand, group in list(self._asked):
            if demand in missing:
                missing.remove(demand)
            else:
                ray.util.remove_placement_group(group)
                self._asked.remove((demand, group))
        for demand in missing:
            self._asked.append((demand, self._ask(demand)))

    def withdraw_if_nodes_came(self, nodes: list[Node]) -> None:
        """Withdraws all requests once a node has come, or their groups would take its room from blocks."""
        present = {node.id for node in nodes}
        while self._asked and not present <= self._present:
            ray.util.remove_placement_group(self._asked.pop()[1])
        self._present = present

    def _ask(self, demand: NodeDemand) -> PlacementGroup:
        selector = {
            MARKET_LABEL: "spot" if demand.spot else "!spot",
            **demand.labels,
            NODE_LABEL: f"!in({','.join(sorted(self._present))})",
        }
        group: PlacementGroup = ray.util.placement_group(
            [bundle(demand.worker)] * demand.workers, bundle_label_selector=[selector] * demand.workers
        )
        return group
