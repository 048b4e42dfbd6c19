"""Keeps a job that would start from nothing off the nodes that it is unlikely to outlast.

Buying it steady nodes is not enough: it would start on any spot node that another job had left idle.
"""

import math
from collections import Counter
from dataclasses import replace
from functools import cache

from shoal.schedulers.estimates.forecast import Forecast
from shoal.schedulers.pools.costs import PoolCosts, overhead
from shoal.schedulers.resources import UNLIMITED, Resources
from shoal.schedulers.snapshot import Job, Pool, Snapshot

RISKY_OVERHEAD = 1.5  # Below this, a node that is already there is better than waiting for another.


def off_risky_nodes(snapshot: Snapshot) -> Snapshot:
    """Has each such waiting job avoid a risky pool, but only while a cheaper one has room for all of it."""
    present = Counter(node.pool for node in snapshot.nodes)
    unsteady = [pool for pool in snapshot.pools if pool.preemption_rate and present[pool.name]]
    if not unsteady:
        return snapshot
    costs, free = PoolCosts(snapshot.pools), _free_by_node(snapshot)
    left_in_all = UNLIMITED if snapshot.max_nodes is None else snapshot.max_nodes - len(snapshot.nodes)
    pools = {pool.name: pool for pool in snapshot.pools}

    @cache
    def room(name: str, worker: Resources, avoided: frozenset[str]) -> int:
        pool = pools[name]
        to_come = 0 if pool.sold_out else max(0, min(pool.max_nodes - present[name], left_in_all))
        nodes = (n for n in snapshot.nodes if n.pool == name and not (n.closed or n.id in avoided))
        return to_come * pool.capacity.fits(worker) + sum(free[node.id].fits(worker) for node in nodes)

    @cache
    def nodes_of(*names: str) -> frozenset[str]:
        return frozenset(node.id for node in snapshot.nodes if node.pool in names)

    def wary(job: Job) -> Job:
        if job.elastic or job.resumable or job.sharded or job.blocks:
            return job
        suitable = [pool for pool in snapshot.pools if job.accepts(pool) and pool.capacity.fits(job.worker)]
        roomy = [pool for pool in suitable if room(pool.name, job.worker, job.avoided) >= job.min_workers]
        if not roomy:
            return job
        forecast = Forecast(job, roomy[0].capacity.fits(job.worker), job.min_workers)

        def is_better(pool: Pool, than: Pool) -> bool:
            # However many share the node, or the job might buy nodes that it then avoids.
            return overhead(pool, forecast) < overhead(than, forecast) and all(
                costs.rank(pool, forecast, workers) < costs.rank(than, forecast, workers)
                for workers in (1, UNLIMITED)
            )

        risky = tuple(
            pool.name
            for pool in suitable
            if pool in unsteady
            and overhead(pool, forecast) > RISKY_OVERHEAD
            and any(is_better(other, pool) for other in roomy)
        )
        return replace(job, avoided=job.avoided | nodes_of(*risky), risky_pools=risky) if risky else job

    return replace(snapshot, jobs=tuple(map(wary, snapshot.jobs)))


def _free_by_node(snapshot: Snapshot) -> dict[str, Resources]:
    """A part of a GPU counts as a whole one, so that no job waits for room that is not there."""
    free = {node.id: node.capacity for node in snapshot.nodes}
    for job in snapshot.jobs:
        for block in job.blocks:
            worker = job.worker._replace(gpus=math.ceil(job.worker.gpus))
            for node, workers in block.layout.items():
                free[node] = free[node].plus(worker, -workers)
    return free
