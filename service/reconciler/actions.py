"""The calls that would make the cluster match the rows. Each is repeated until its effect shows."""

from collections.abc import Callable
from functools import partial

from shoal.service.active.rows import Live
from shoal.service.artifacts import retention
from shoal.service.context import Context
from shoal.service.coordinator.control import AttemptSettings
from shoal.service.db import tables
from shoal.service.jobs import starting_weights
from shoal.service.runtime.interface import (
    Assignment,
    BlockOrder,
    ClusterView,
    Runtime,
    WorkerShape,
)
from shoal.service.tenants import tenant_secrets

Orders = dict[str, Callable[[], None]]
"""Calls, by what they are for."""


def due(live: Live, view: ClusterView, runtime: Runtime, context: Context) -> Orders:
    storage = context.storage.url
    orders: Orders = {}

    # Whatever no row accounts for is stopped, whether it has just ended or an earlier server left it.
    kept = {block.name for block in live.blocks.values() if not block.stopping_since}
    for name in view.blocks.keys() - kept:
        orders[f"stop {name}"] = partial(runtime.stop_block, name)
    for name in view.coordinators.keys() - {attempt.coordinator for attempt in live.attempts.values()}:
        orders[f"stop {name}"] = partial(runtime.stop_coordinator, name)

    for block in live.blocks.values():
        if not (block.seen or block.stopping_since):
            worker = WorkerShape(block.worker.cpus, block.worker.gpus, block.worker.memory_gb)
            order = BlockOrder(block.name, block.nodes, worker)
            orders[f"start {block.name}"] = partial(runtime.start_block, order)
    for attempt in live.attempts.values():
        job = live.jobs[attempt.job_id]
        if attempt.address is not None:
            orders |= _handovers(live, view, runtime, attempt, context)
        elif attempt.coordinator not in view.coordinators:
            settings = _attempt_settings(live, job, attempt, storage)
            orders[f"start {attempt.coordinator}"] = partial(
                runtime.start_coordinator, attempt.coordinator, settings
            )
    return orders


def _attempt_settings(live: Live, job: tables.Job, attempt: tables.Attempt, storage: str) -> AttemptSettings:
    kept, goal = retention.listed(live.session, job.id), job.spec.checkpoints.best
    latest, best = retention.latest(kept), retention.best(kept, goal)
    return AttemptSettings(
        job_id=job.id,
        attempt=attempt.number,
        secret=attempt.secret,
        spec=job.spec,
        storage=storage,
        newest_checkpoint=latest.name if latest else None,
        best_value=best.metrics[goal.metric] if best and goal else None,
    )


def _handovers(
    live: Live, view: ClusterView, runtime: Runtime, attempt: tables.Attempt, context: Context
) -> Orders:
    job = live.jobs[attempt.job_id]
    orders: Orders = {}
    for assignment in live.assignments(job, "wanted"):
        # A block gets work only once it is on record as seen, so one that is started twice has run nothing.
        block = live.block_of(assignment)
        seen = view.blocks.get(block.name) if block else None
        if block and seen and seen.assignment != assignment.name and attempt.address:
            work = Assignment(
                assignment.name,
                job.id,
                attempt.number,
                job.spec,
                attempt.address,
                attempt.secret,
                context.storage.url,
                tenant_secrets.values(live.session, context.vault, job.spec),
                starting_weights.source(live.session, job.spec),
            )
            orders[f"assign {assignment.name}"] = partial(runtime.assign, block.name, work)
    return orders
