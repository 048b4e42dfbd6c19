"""What workers and nodes cost at the admin's prices, and the pools as the scheduler buys from them."""

from dataclasses import replace

from shoal import schedulers, wire
from shoal.schedulers.pools.supply import Supply
from shoal.service.db import scheduler_inputs, stored, tables


def hourly_price(
    prices: wire.Prices, held: stored.WorkerShape | wire.Pool, node: stored.Node | wire.Pool
) -> float:
    """What the resources of a worker, or of a whole node, cost on that kind of node."""
    gpu_hour = prices.gpu_types.get(node.gpu_type or "", prices.gpu_hour)
    price = held.gpus * gpu_hour + held.cpus * prices.cpu_hour + held.memory_gb * prices.memory_gb_hour
    return price * (prices.spot_factor if node.spot else 1)


def priced_pools(cluster: tables.Cluster, now: float) -> tuple[schedulers.Pool, ...]:
    """The pools with their prices, their rates of preemption, and whether they are sold out."""
    return tuple(
        supply_of(given, cluster, now).applied_to(
            replace(pool, price=_node_price(given, cluster.prices)), now
        )
        for given, pool in zip(cluster.pools, scheduler_inputs.pools(cluster), strict=True)
    )


def supply_of(pool: wire.Pool, cluster: tables.Cluster, now: float) -> Supply:
    """The pool's record, which is empty if the pool is new."""
    return next((one for one in cluster.pool_supply if one.pool == pool.name), Supply(pool.name, now))


def _node_price(pool: wire.Pool, prices: wire.Prices) -> float | None:
    """The cluster's prices are 0 until they are set, so only a pool's own price can say that it is free."""
    if pool.price is not None:
        return pool.price
    gpus_unpriced = pool.gpus and not prices.gpu_types.get(pool.gpu_type or "", prices.gpu_hour)
    return None if gpus_unpriced else hourly_price(prices, pool, pool) or None
