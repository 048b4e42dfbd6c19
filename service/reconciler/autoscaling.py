"""What is asked of the cluster's autoscaler, and what is done when spot nodes never come."""

import math
from collections import Counter
from dataclasses import replace

from shoal.schedulers import Snapshot
from shoal.service.db import tables
from shoal.service.runtime.interface import NodeDemand, WorkerShape

_GPU_TYPE_LABEL = "ray.io/accelerator-type"
PATIENCE_S = 600
"""How long a spot pool has to deliver a node. If it does not, it is passed over for as long again."""


def demand(cluster: tables.Cluster) -> list[NodeDemand]:
    """Each node that the policy wants, as one worker that fills it."""
    wanted = []
    for pool in cluster.pools:
        labels = pool.labels | ({_GPU_TYPE_LABEL: pool.gpu_type} if pool.gpu_type else {})
        node = NodeDemand(WorkerShape(pool.cpus, pool.gpus, 0), 1, pool.spot, labels)
        wanted += [node] * cluster.nodes_wanted.get(pool.name, 0)
    return wanted


class SpotSupply:
    """Shows the policy a sold-out spot pool as full, so that it turns to on-demand nodes."""

    def __init__(self) -> None:
        self._waiting: dict[str, tuple[float, int]] = {}
        """Since when each pool has been asked for more, and the nodes it had then."""
        self._sold_out_at: dict[str, float] = {}

    def limit_sold_out_pools(self, snapshot: Snapshot, wanted: dict[str, int]) -> Snapshot:
        now, present = snapshot.now_s, Counter(node.pool for node in snapshot.nodes)
        pools = []
        for pool in snapshot.pools:
            since, had = self._waiting.pop(pool.name, (now, present[pool.name]))
            if pool.spot and pool.name in wanted and present[pool.name] <= had:
                if now - since < PATIENCE_S:
                    self._waiting[pool.name] = since, present[pool.name]
                else:
                    self._sold_out_at[pool.name] = now
            sold_out = now - self._sold_out_at.get(pool.name, -math.inf) < PATIENCE_S
            pools.append(
                replace(pool, max_nodes=min(pool.max_nodes, present[pool.name])) if sold_out else pool
            )
        return replace(snapshot, pools=tuple(pools))
