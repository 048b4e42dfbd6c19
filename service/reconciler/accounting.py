"""Charges jobs and tenants for the workers that they hold. Idle blocks are charged to nobody."""

from collections import Counter, defaultdict
from typing import TYPE_CHECKING

from shoal import wire
from shoal.schedulers import Resources, decayed_usage
from shoal.service.db import scheduler_inputs, tables
from shoal.service.db.stored import Node, WorkerShape
from shoal.service.tenants.tenants import HOUR_S

if TYPE_CHECKING:
    from shoal.service.active.rows import Live

_EVERY_S = 2.0
_UNWITNESSED_S = 10.0
"""The most that is charged for a block that left at some unknown time, while the service was away."""
_FORGOTTEN_SHARE = 1e-6


def account(live: "Live", half_life_s: float) -> None:
    """Charges for the time since the last charge, and moves each tenant's recent share."""
    held: dict[str, Resources] = defaultdict(Resources)
    for assignment in live.all_assignments():
        if (block := live.block_of(assignment)) and block.stopping_since is None:
            held[block.tenant] = held[block.tenant].plus(
                scheduler_inputs.resources(block.worker), len(block.nodes)
            )
            if live.now - (assignment.charged_at or live.now) >= _EVERY_S:
                charge(live, assignment, block)

    capacity = Resources()
    for node in live.nodes.values():
        capacity = capacity.plus(scheduler_inputs.resources(node.offer))
    for tenant in live.tenants.values():
        share, elapsed_s = held[tenant.name].dominant_share(capacity), live.now - tenant.recent_share_at
        if elapsed_s >= _EVERY_S and (share or tenant.recent_share):
            # A tenant with no share is not kept up to date, and has held this one for a moment only.
            elapsed_s = elapsed_s if tenant.recent_share else _EVERY_S
            recent = decayed_usage(tenant.recent_share, share, elapsed_s, half_life_s)
            tenant.recent_share = recent if share or recent > _FORGOTTEN_SHARE else 0
            tenant.recent_share_at = live.now


def charge(live: "Live", assignment: tables.Assignment, block: tables.Block, *, last: bool = False) -> None:
    """Charges for a block up to now, each clock hour's part to that hour."""
    since = assignment.charged_at or live.now
    until = min(live.now, since + _UNWITNESSED_S) if last else live.now
    assignment.charged_at = live.now
    job, tenant, workers = live.jobs[assignment.job_id], live.tenants[block.tenant], len(block.nodes)
    price = sum(
        count * _hourly_price(live.cluster.prices, block.worker, live.nodes[node].offer)
        for node, count in Counter(block.nodes).items()
        if node in live.nodes
    )
    while since < until:
        hour_at = int(since // HOUR_S) * HOUR_S
        seconds = min(until, hour_at + HOUR_S) - since
        since = hour_at + HOUR_S
        usage = live.session.get(tables.Usage, (job.id, hour_at))
        if usage is None:
            usage = tables.Usage(
                job_id=job.id, hour_at=hour_at, tenant=job.tenant, worker_s=0, gpu_s=0, cost=0
            )
            live.session.add(usage)
        usage.gpu_s += seconds * workers * block.worker.gpus
        for total in (usage, job, tenant):
            total.worker_s += seconds * workers
            total.cost += seconds / HOUR_S * price


def _hourly_price(prices: wire.Prices, worker: WorkerShape, node: Node) -> float:
    gpu_hour = prices.gpu_types.get(node.gpu_type or "", prices.gpu_hour)
    price = worker.gpus * gpu_hour + worker.cpus * prices.cpu_hour + worker.memory_gb * prices.memory_gb_hour
    return price * (prices.spot_factor if node.spot else 1)
