"""The calls that would make the cluster match the rows. Each is repeated until its effect shows."""

from collections.abc import Callable
from functools import partial

from sqlalchemy import func, select

from shoal import placeholders
from shoal.service.active.rows import ActiveRows
from shoal.service.artifacts import retention
from shoal.service.context import Context
from shoal.service.coordinator.control import AttemptSettings
from shoal.service.db import tables
from shoal.service.jobs import starting_weights
from shoal.service.reconciler import devices
from shoal.service.runtime.interface import Assignment, BlockOrder, ClusterView, Runtime, WorkerShape
from shoal.service.tenants import tenant_secrets
from shoal.spec import SITE_LABEL

Calls = dict[str, Callable[[], None]]
"""Calls to the runtime, by their purpose."""


def prepare_calls(rows: ActiveRows, view: ClusterView, runtime: Runtime, context: Context) -> Calls:
    calls: Calls = {}

    # Whatever no row accounts for is stopped, whether it has just ended or an earlier server left it.
    kept = {block.name for block in rows.blocks.values() if not block.stopping_since}
    for name in view.blocks.keys() - kept:
        calls[f"stop {name}"] = partial(runtime.stop_block, name)
    for name in view.coordinators.keys() - {attempt.coordinator for attempt in rows.attempts.values()}:
        calls[f"stop {name}"] = partial(runtime.stop_coordinator, name)
    # A block that is stopping may still have processes on its GPU.
    for name in view.devices - {devices.of_block(one).device for one in rows.blocks.values()}:
        calls[f"release {name}"] = partial(runtime.release_device, name)

    for block in rows.blocks.values():
        if not (block.seen or block.stopping_since):
            worker = WorkerShape(block.worker.cpus, block.worker.gpus, block.worker.memory_gb)
            order = BlockOrder(block.name, block.nodes, worker, devices.of_block(block).device)
            calls[f"start {block.name}"] = partial(runtime.start_block, order)
    for_job = partial(_calls_for_job, rows, view, runtime, context)
    for own in rows.for_each(rows.jobs_with_attempts(), "start its processes", for_job).values():
        calls |= own
    return calls


def _calls_for_job(
    rows: ActiveRows, view: ClusterView, runtime: Runtime, context: Context, job: tables.Job
) -> Calls:
    """Starts the job's coordinator, and once that has an address, hands the job to its blocks."""
    attempt, calls = rows.attempts[job.id], Calls()
    if attempt.address is None:
        if (name := attempt.coordinator) not in view.coordinators:
            settings = _attempt_settings(rows, job, context.storage.url)
            calls[f"start {name}"] = partial(runtime.start_coordinator, name, settings)
        return calls
    for assignment in rows.assignments(job, "wanted"):
        # A block gets work only once it is on record as seen, so one that is started twice has run nothing.
        block = rows.block_of(assignment)
        seen = view.blocks.get(block.name) if block else None
        if block and seen and seen.assignment != assignment.name:
            search_id = rows.session.scalar(select(tables.Trial.search_id).filter_by(job_id=job.id))
            work = Assignment(
                assignment.name,
                job.id,
                attempt.number,
                placeholders.filled(job.spec),
                attempt.address,
                attempt.secret,
                context.storage.url,
                tenant_secrets.values(rows.session, context.vault, job.spec),
                starting_weights.source(rows.session, job.spec),
                job_name=job.submitted_name or job.name,
                search_id=search_id,
                unpassed_params=placeholders.unpassed(job.spec) if search_id else [],
                first_workers=job.first_workers,
                first_job=job.inheritance.first_job if job.inheritance else None,
                site=rows.nodes[block.nodes[0]].offer.labels[SITE_LABEL] if job.spec.federated else None,
            )
            calls[f"assign {assignment.name}"] = partial(runtime.assign, block.name, work)
    return calls


def _attempt_settings(rows: ActiveRows, job: tables.Job, storage: str) -> AttemptSettings:
    kept, goal = retention.list_kept(rows.session, job.id), job.spec.checkpoints.best
    latest, best = retention.latest(kept), retention.best(kept, goal)
    return AttemptSettings(
        job_id=job.id,
        attempt=job.attempts,
        secret=rows.attempts[job.id].secret,
        spec=job.spec,
        storage=storage,
        newest_checkpoint=latest.name if latest else None,
        best_value=best.metrics[goal.metric] if best and goal else None,
        ran_s=job.ran_s,
        idle_gpus_s=rows.limits.max_idle_gpu_s,
        last_steps=_last_steps(rows, job) if job.spec.saves_on_sigterm and job.metrics else {},
    )


def _last_steps(rows: ActiveRows, job: tables.Job) -> dict[str, int]:
    point = tables.MetricPoint
    query = select(point.name, func.max(point.samples)).filter_by(job_id=job.id, rolled_back=False)
    return dict(rows.session.execute(query.group_by(point.name)).all())
