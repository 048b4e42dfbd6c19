"""The rows, as the snapshot that a policy decides on."""

from collections import Counter, defaultdict
from dataclasses import replace

from sqlalchemy import select

from shoal import schedulers
from shoal.schedulers.pools.risk import off_risky_nodes
from shoal.service.active.rows import ActiveRows
from shoal.service.coordinator.metrics.curves import LOSS
from shoal.service.db import pricing, scheduler_inputs, tables
from shoal.service.db.job_state import UNFINISHED
from shoal.service.reconciler import hardware_faults
from shoal.service.reconciler.curve_cache import CurveCache

_SAVE_AND_RESTORE_S = 2.0
_TIMINGS = (
    select(*tables.StepTiming.__table__.c)
    .where(tables.StepTiming.job_id.in_(select(tables.Job.id).where(tables.Job.state.in_(UNFINISHED))))
    .order_by(tables.StepTiming.measured_at)
)


def take(rows: ActiveRows, curves: CurveCache) -> schedulers.Snapshot:
    """Blocks that are on their way out are left out, so their room can be planned at once."""
    timings = _timings(rows) if rows.jobs else {}
    closed = rows.closed_nodes()
    snapshot = schedulers.Snapshot(
        now_s=rows.now,
        nodes=tuple(
            scheduler_inputs.node(node.offer, rows.cluster, closed=node.id in closed)
            for node in rows.nodes.values()
            if node.offer.cpus
        ),
        jobs=tuple(
            _job(rows, job, curves, tuple(timings.get(job.id, ())))
            for job in rows.jobs.values()
            if rows.may_grow(job) or rows.assignments(job, "wanted")
        ),
        tenants=tuple(scheduler_inputs.tenant(tenant) for tenant in rows.tenants.values()),
        pools=pricing.priced_pools(rows.cluster, rows.now),
        max_nodes=rows.cluster.max_nodes,
    )
    return off_risky_nodes(snapshot)


def _job(
    rows: ActiveRows, row: tables.Job, curves: CurveCache, timings: tuple[schedulers.StepTiming, ...]
) -> schedulers.Job:
    blocks = tuple(
        schedulers.Block(
            one.name,
            Counter(one.nodes),
            starting=not one.working,
            started_at_s=one.working_at or rows.now,
            device=one.device,
        )
        for one in rows.assignments(row, "wanted")
        if rows.nodes.keys() >= set(one.nodes)  # The loss of a node may have failed to be recorded.
    )
    job = scheduler_inputs.request(row.id, row.spec)
    queued_at = row.ready_at or row.submitted_at  # Waiting for its parents earns it no place in the queue.
    job = replace(job, submitted_at_s=queued_at, blocks=blocks, service_s=row.worker_s, timings=timings)
    job = replace(job, user=row.owner or "", ran_s=row.ran_s, earlier_run_s=row.earlier_run_s)
    if avoided := hardware_faults.avoided_by(rows, row, job):
        job = replace(job, avoided=avoided)
    if row.start_cost_s is not None:
        # Nothing shows when a script has loaded its state, so that is taken to last as long as saving it.
        restart_s = row.start_cost_s + max(_SAVE_AND_RESTORE_S, 2 * (row.stop_cost_s or 0))
        job = replace(job, costs=schedulers.MoveCosts(start_s=row.start_cost_s, restart_s=restart_s))
    may_grow = rows.may_grow(row)
    return _with_reports(_with_bounds(_resharded(job, may_grow), row, may_grow=may_grow), row, curves)


def _resharded(job: schedulers.Job, may_grow: bool) -> schedulers.Job:
    """A sharded job whose `per_block` has been changed gives up its blocks, once it may have new ones."""
    if not job.sharded or all(block.workers == job.per_block for block in job.blocks):
        return job
    if may_grow:
        return replace(job, blocks=())
    size = job.blocks[0].workers
    return replace(job, per_block=size, min_workers=size, max_workers=job.workers)


def _with_bounds(job: schedulers.Job, row: tables.Job, *, may_grow: bool) -> schedulers.Job:
    """The sizes that the job can have now, which may differ from those of its spec."""
    held = job.workers
    if row.spec.check and held and not job.sites:  # A check stays at the size that it began with.
        return replace(job, min_workers=held, max_workers=held, preferred_workers=0)
    if not may_grow:
        return replace(job, min_workers=min(job.min_workers, held), max_workers=min(job.max_workers, held))
    waits = row.training is not None and row.training.holding is not None
    trains = not waits and any(not block.starting for block in job.blocks)
    if job.elastic and trains and held < job.min_workers:
        # Its minimum has been raised. Asking for all or nothing would stop it wherever there is no room.
        return replace(job, min_workers=held, preferred_workers=job.min_workers)
    return job


def _with_reports(job: schedulers.Job, row: tables.Job, curves: CurveCache) -> schedulers.Job:
    training, adaptive, rule = row.training, row.spec.adaptive_batch, row.spec.stop
    if training is None:
        return job
    if adaptive and training.unit == "samples":
        bounds, discounts = adaptive.bounds(training.base_batch_size), adaptive.effective_samples
        job = replace(job, batch_bounds=bounds, batch=training.batch_size, discounts_samples=discounts)
    if rule:
        patience = rule.patience and rule.patience * training.dataset_size
        curve = curves.of(row, rule.metric)
        job = replace(job, stop=schedulers.StopRule(curve, rule.mode, rule.target, patience, rule.min_delta))
    starts_over = row.starts_over and all(block.starting for block in job.blocks)
    return replace(
        job,
        budget_samples=training.total_samples or None,
        done_samples=0 if starts_over else training.samples,
        base_batch=training.base_batch_size,
        noise_scale=training.noise_scale,
        local_steps=training.local_steps,
        block_rounds=training.block_rounds,
        losses=curves.of(row, LOSS),
    )


def _timings(rows: ActiveRows) -> dict[str, list[schedulers.StepTiming]]:
    timings = defaultdict(list)
    for row in rows.session.execute(_TIMINGS):
        timings[row.job_id].append(
            schedulers.StepTiming(
                workers=row.workers,
                nodes=row.nodes,
                batch=row.batch_size,
                step_s=row.step_s,
                sync_s=row.sync_s,
                blocks=row.blocks,
                local_steps=row.local_steps,
                block_rounds=row.block_rounds,
                earlier_run=row.steps == 0,
            )
        )
    return timings
