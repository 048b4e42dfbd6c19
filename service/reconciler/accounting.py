"""Charges jobs and tenants for the workers that they hold. Idle blocks are charged to nobody."""

from collections import defaultdict
from functools import partial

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
    """Moves each tenant's recent share of the cluster, and each of its users', towards the share held now."""
    held: dict[str, dict[str, Resources]] = defaultdict(lambda: defaultdict(Resources))
    for assignment, block in _held_blocks(rows):
        by_user, user = held[block.tenant], rows.jobs[assignment.job_id].owner or ""
        by_user[user] = by_user[user].plus(scheduler_inputs.held_by(block))
    capacity = scheduler_inputs.total(scheduler_inputs.resources(node.offer) for node in rows.nodes.values())
    for tenant in rows.tenants.values():
        by_user, elapsed_s = held[tenant.name], rows.now - tenant.recent_share_at
        share = scheduler_inputs.total(by_user.values()).dominant_share(capacity)
        if elapsed_s >= _EVERY_S and (share or tenant.recent_share):
            # A tenant with no share is not kept up to date, and has held this one for a moment only.
            elapsed_s = elapsed_s if tenant.recent_share else _EVERY_S
            moved = partial(_moved_towards, elapsed_s=elapsed_s, half_life_s=half_life_s)
            tenant.recent_share, tenant.recent_share_at = moved(tenant.recent_share, share), rows.now
            tenant.user_shares = {
                user: recent
                for user in sorted({*by_user, *tenant.user_shares})
                if (recent := moved(tenant.user_shares.get(user, 0), by_user[user].dominant_share(capacity)))
            }


def _moved_towards(recent: float, share: float, elapsed_s: float, half_life_s: float) -> float:
    recent = decayed_usage(recent, share, elapsed_s, half_life_s)
    return recent if share or recent > _NEGLIGIBLE_SHARE else 0


def _held_blocks(rows: ActiveRows) -> list[tuple[tables.Assignment, tables.Block]]:
    pairs = [(assignment, rows.block_of(assignment)) for assignment in rows.all_assignments()]
    return [(assignment, block) for assignment, block in pairs if block and block.stopping_since is None]
