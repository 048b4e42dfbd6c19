"""Charges jobs and tenants for the workers that they hold. Idle blocks are charged to nobody."""

from collections import defaultdict

from shoal.schedulers import Resources, decayed_usage
from shoal.service.active.rows import ActiveRows
from shoal.service.db import scheduler_inputs, tables
from shoal.service.tenants import usage

_EVERY_S = 2.0
_NEGLIGIBLE_SHARE = 1e-6


def charge_jobs(rows: ActiveRows) -> None:
    """Charges each job for the time since its last charge."""
    due = defaultdict(list)
    for assignment, block in _held_blocks(rows):
        if rows.now - (assignment.charged_at or rows.now) >= _EVERY_S:
            due[assignment.job_id].append((assignment, block))

    def charge(job: tables.Job) -> None:
        for assignment, block in due[job.id]:
            rows.charge(assignment, block)

    with usage.preloaded(rows.session, due, rows.now):
        rows.for_each([rows.jobs[job_id] for job_id in due], "record its usage", charge)


def update_recent_shares(rows: ActiveRows, half_life_s: float) -> None:
    """Moves each tenant's recent share of the cluster towards the share that it holds now."""
    held: dict[str, Resources] = defaultdict(Resources)
    for _, block in _held_blocks(rows):
        held[block.tenant] = held[block.tenant].plus(scheduler_inputs.held_by(block))
    capacity = scheduler_inputs.total(scheduler_inputs.resources(node.offer) for node in rows.nodes.values())
    for tenant in rows.tenants.values():
        share, elapsed_s = held[tenant.name].dominant_share(capacity), rows.now - tenant.recent_share_at
        if elapsed_s >= _EVERY_S and (share or tenant.recent_share):
            # A tenant with no share is not kept up to date, and has held this one for a moment only.
            elapsed_s = elapsed_s if tenant.recent_share else _EVERY_S
            recent = decayed_usage(tenant.recent_share, share, elapsed_s, half_life_s)
            tenant.recent_share = recent if share or recent > _NEGLIGIBLE_SHARE else 0
            tenant.recent_share_at = rows.now


def _held_blocks(rows: ActiveRows) -> list[tuple[tables.Assignment, tables.Block]]:
    pairs = [(assignment, rows.block_of(assignment)) for assignment in rows.all_assignments()]
    return [(assignment, block) for assignment, block in pairs if block and block.stopping_since is None]
