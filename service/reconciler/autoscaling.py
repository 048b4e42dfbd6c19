"""What is asked of the cluster's autoscaler, and the record of what each pool delivers and loses."""

from collections import Counter
from collections.abc import Iterable

from shoal.service.active.rows import ActiveRows
from shoal.service.db import pricing, scheduler_inputs, stored, tables
from shoal.service.reconciler import to_stored
from shoal.service.runtime.interface import ClusterView, NodeDemand, WorkerShape

_GPU_TYPE_LABEL = "ray.io/accelerator-type"
_MEASURE_EVERY_S = 60  # While no node comes or goes. Measuring at every turn would be a write at every turn.


def demand(cluster: tables.Cluster) -> list[NodeDemand]:
    """Each node that the policy wants, as one worker that fills it."""
    wanted = []
    for pool in cluster.pools:
        labels = pool.labels | ({_GPU_TYPE_LABEL: pool.gpu_type} if pool.gpu_type else {})
        node = NodeDemand(WorkerShape(pool.cpus, pool.gpus, 0), 1, pool.spot, labels)
        wanted += [node] * cluster.nodes_wanted.get(pool.name, 0)
    return wanted


def record_supply(rows: ActiveRows, view: ClusterView) -> None:
    """Compares the cluster with the rows of the last turn, so this must come before they are updated."""
    cluster, now = rows.cluster, rows.now
    cluster.autoscaler_up = view.autoscaler_up

    def by_pool(nodes: Iterable[stored.Node]) -> Counter[str | None]:
        return Counter(scheduler_inputs.pool_of(node, cluster) for node in nodes)

    # Nodes that went with a lost head are neither present nor known as lost, and say nothing of their pool.
    present = {node.id for node in view.nodes}
    kept = by_pool(node.offer for node in rows.nodes.values() if node.id in present)
    lost = by_pool(rows.nodes[node_id].offer for node_id in (rows.nodes.keys() - present) & view.lost_nodes)
    came = by_pool(to_stored.node(node) for node in view.nodes if node.id not in rows.nodes)

    records = []
    for pool in cluster.pools:
        name, supply = pool.name, pricing.supply_of(pool, cluster, now)
        if present != rows.nodes.keys() or now - supply.measured_at_s >= _MEASURE_EVERY_S:
            supply = supply.measured(now, kept[name] + lost[name], lost[name])
        records.append(supply.awaited(now, asked=name in cluster.nodes_wanted, delivered=came[name] > 0))
    cluster.pool_supply = records
