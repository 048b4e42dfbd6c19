"""Converts rows and specs into the scheduler's types."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import reduce

from shoal import schedulers, wire
from shoal.service.db import tables
from shoal.service.db.stored import Node, WorkerShape
from shoal.spec import JobSpec

FARTHEST_S = 10 * 365 * 86400
"""An estimated time that lies further off than this is treated as unknown."""


def resources(of: WorkerShape | Node | wire.Pool) -> schedulers.Resources:
    return schedulers.Resources(gpus=of.gpus, cpus=of.cpus, memory_gb=of.memory_gb)


def held_by(block: tables.Block) -> schedulers.Resources:
    return schedulers.Resources().plus(resources(block.worker), len(block.nodes))


def total(amounts: Iterable[schedulers.Resources]) -> schedulers.Resources:
    return reduce(schedulers.Resources.plus, amounts, schedulers.Resources())


def worker_shape(spec: JobSpec) -> WorkerShape:
    return WorkerShape(cpus=spec.workers.cpus, gpus=spec.workers.gpus or 0, memory_gb=spec.workers.memory_gb)


def worker_resources(spec: JobSpec) -> schedulers.Resources:
    return resources(worker_shape(spec))


def with_default_gpus(spec: JobSpec, cluster: tables.Cluster, nodes: Collection[tables.Node]) -> JobSpec:
    """Gives each worker one GPU if any node has some. That is left open while no node or pool is known."""
    if spec.workers.gpus is not None:
        return spec
    gpus = [node.offer.gpus for node in nodes if node.offer.cpus] + [pool.gpus for pool in cluster.pools]
    if not gpus:
        return spec
    workers = spec.workers.model_copy(update={"gpus": int(any(gpus) or spec.workers.gpu_type is not None)})
    return spec.model_copy(update={"workers": workers})


def request(job_id: str, spec: JobSpec) -> schedulers.Job:
    """The scheduler's view of a job, from its spec alone."""
    job = schedulers.Job(
        id=job_id,
        tenant=spec.tenant,
        priority=spec.priority,
        min_workers=spec.size.min,
        max_workers=spec.size.max,
        preferred_workers=spec.size.max if spec.check else 0,
        worker=worker_resources(spec),
        per_block=spec.size.per_replica if spec.workers.sharded else spec.size.per_block,
        sharded=spec.workers.sharded,
        elastic=spec.elastic,
        resumable=spec.saves_on_sigterm,
        time_limit_s=spec.time_limit_s,
        gpu_type=spec.workers.gpu_type,
        labels=spec.workers.node_labels,
        allow_spot=spec.workers.spot,
        local_steps=spec.sync.local_steps,
        block_rounds=spec.sync.block_rounds,
    )
    if spec.federated:
        return replace(job, sites=tuple(spec.federated.sites), sharded=True, per_block=job.per_block or 1)
    return job


def tenant(row: tables.Tenant) -> schedulers.Tenant:
    return schedulers.Tenant(
        id=row.name,
        guarantee=schedulers.Quota(**row.guarantee.model_dump()),
        ceiling=schedulers.Quota(**row.ceiling.model_dump()),
        weight=row.weight,
        usage=row.recent_share,
        user_ceiling=schedulers.Quota(**row.user_ceiling.model_dump()),
        user_usage=row.user_shares,
    )


def node(offer: Node, cluster: tables.Cluster, *, closed: bool = False) -> schedulers.Node:
    return schedulers.Node(
        id=offer.id,
        capacity=resources(offer),
        gpu_type=offer.gpu_type,
        labels=offer.labels,
        spot=offer.spot,
        closed=closed,
        pool=pool_of(offer, cluster),
    )


def pool_of(offer: Node, cluster: tables.Cluster) -> str | None:
    return next((pool.name for pool in cluster.pools if _belongs(offer, pool)), None)


def pools(cluster: tables.Cluster) -> tuple[schedulers.Pool, ...]:
    return tuple(
        schedulers.Pool(pool.name, resources(pool), pool.max_nodes, pool.gpu_type, pool.labels, pool.spot)
        for pool in cluster.pools
    )


def closed_nodes(nodes: Collection[tables.Node], now: float) -> dict[str, str]:
    """The nodes that take no new blocks, with the reasons. Nodes are not avoided if none would be left."""
    unusable = {node.id: why for node in nodes if (why := node.offer.why_closed)}
    avoided = {node.id: node.avoided_for for node in nodes if node.avoided_until > now}
    closed = avoided | unusable
    return closed if any(node.offer.cpus and node.id not in closed for node in nodes) else unusable


def _belongs(offer: Node, pool: wire.Pool) -> bool:
    # Memory is not compared: a node offers a little less than its kind has.
    return (
        (offer.cpus, offer.gpus, offer.spot) == (pool.cpus, pool.gpus, pool.spot)
        and pool.gpu_type in (None, offer.gpu_type)
        and pool.labels.items() <= offer.labels.items()
    )
