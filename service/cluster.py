"""The cluster as the reconciler last saw it, and the admin's choices for it."""

import time
from collections import Counter
from collections.abc import Iterable
from typing import Literal

from sqlalchemy import select
from sqlalchemy.orm import Session

from shoal import wire
from shoal.access_wire import Role
from shoal.errors import Invalid
from shoal.schedulers import Resources, policy_named
from shoal.service.context import Context
from shoal.service.db import pricing, scheduler_inputs, tables
from shoal.service.db.replies import from_row
from shoal.service.identity import audit
from shoal.service.identity.auth import Caller
from shoal.service.notifications import hosts


def view(context: Context, caller: Caller) -> wire.Cluster:
    """The nodes and who holds them. Other tenants' blocks are counted, but not listed."""
    with context.database.read() as session:
        cluster = session.scalars(select(tables.Cluster)).one()
        nodes = session.scalars(select(tables.Node).order_by(tables.Node.id)).all()
        blocks = session.scalars(select(tables.Block).order_by(tables.Block.id)).all()
        work = {
            row.block_id: row for row in session.scalars(select(tables.Assignment).filter_by(ended_at=None))
        }

    used = {node.id: Resources() for node in nodes}
    holders: dict[str, list[wire.NodeBlock]] = {node.id: [] for node in nodes}
    for block in blocks:
        assignment = work.get(block.id)
        state = _state(block, assignment)
        for node_id, workers in Counter(node for node in block.nodes if node in used).items():
            if state != "idle":
                used[node_id] = used[node_id].plus(scheduler_inputs.resources(block.worker), workers)
            if caller.has(Role.VIEWER, block.tenant):
                name, job = (assignment.name, assignment.job_id) if assignment else (None, None)
                holder = wire.NodeBlock(
                    block=name, state=state, workers=workers, tenant=block.tenant, job=job
                )
                holders[node_id].append(holder)

    offered = {node.id: scheduler_inputs.resources(node.offer) for node in nodes}
    now = time.time()
    closed = scheduler_inputs.closed_nodes(nodes, now)
    return from_row(
        wire.Cluster,
        cluster,
        capacity=scheduler_inputs.total(offered.values()),
        in_use=scheduler_inputs.total(used.values()),
        supply=_supply(cluster, nodes, now),
        autoscaler_up=cluster.autoscaler_up if cluster.pools and cluster.reachable else None,
        nodes=[
            from_row(
                wire.Node,
                node.offer,
                capacity=offered[node.id],
                in_use=used[node.id],
                closed=_why_closed(caller, node, closed.get(node.id)) or _describe_faults(caller, node, now),
                blocks=holders[node.id],
            )
            for node in nodes
        ],
    )


def patch(context: Context, caller: Caller, change: wire.ClusterPatch) -> wire.Cluster:
    """Changes the policy, the autoscaler's pools and cap, prices or webhooks' hosts, or reopens nodes."""
    caller.require_admin()
    with context.database.write() as session:
        cluster = session.scalars(select(tables.Cluster).with_for_update()).one()
        if change.policy is not None:
            cluster.policy = checked_policy(change.policy)
        if "max_nodes" in change.model_fields_set:
            cluster.max_nodes = change.max_nodes
        if change.pools is not None:
            if len({pool.name for pool in change.pools}) < len(change.pools):
                raise Invalid("Two pools have the same name.")
            cluster.pools = change.pools
        if change.prices is not None:
            cluster.prices = cluster.prices.model_copy(update=change.prices.model_dump(exclude_unset=True))
        if change.webhook_hosts is not None:
            cluster.webhook_hosts = hosts.checked_entries(change.webhook_hosts)
        for prefix in change.reopen:
            _reopen(session, prefix)
        if change.reopen or session.is_modified(cluster):
            audit.record(
                session, caller, "cluster.update", None, "cluster", change.model_dump_json(exclude_unset=True)
            )
    context.changed.set()
    return view(context, caller)


def checked_policy(name: str) -> str:
    try:
        policy_named(name)
    except ValueError as error:
        raise Invalid(str(error)) from None
    return name


def _supply(cluster: tables.Cluster, nodes: Iterable[tables.Node], now: float) -> list[wire.PoolSupply]:
    present = Counter(scheduler_inputs.pool_of(node.offer, cluster) for node in nodes)
    return [
        from_row(
            wire.PoolSupply,
            pricing.supply_of(given, cluster, now),
            nodes=present[pool.name],
            price=pool.price,
            preemption_rate=pool.preemption_rate,
            sold_out=pool.sold_out,
        )
        for given, pool in zip(cluster.pools, pricing.priced_pools(cluster, now), strict=True)
    ]


def _reopen(session: Session, prefix: str) -> None:
    nodes = [node for node in session.scalars(select(tables.Node)) if node.id.startswith(prefix)]
    nodes = [node for node in nodes if node.id == prefix] or nodes
    if len(nodes) != 1:
        raise Invalid(f"{'Several nodes have' if nodes else 'No node has'} an id that begins {prefix!r}.")
    nodes[0].faults, nodes[0].losses, nodes[0].avoided_until = [], [], 0


def _describe_faults(caller: Caller, node: tables.Node, now: float) -> str | None:
    faults, to_all = node.recent_faults(now), node.closes_to(None, now)
    if not (visible := [fault for fault in faults if caller.has(Role.VIEWER, fault.tenant)]):
        return "Its hardware has failed lately." if to_all else None
    last, whom = visible[-1], "every tenant" if to_all else f"tenant {visible[-1].tenant}"
    return f"Closed to {whom}, since its hardware seems to have failed in job {last.job}: {last.reason}"


def _why_closed(caller: Caller, node: tables.Node, reason: str | None) -> str | None:
    """Only an admin sees why a node is avoided, since that quotes the failure of any tenant's job."""
    is_hidden = reason == node.avoided_for and not caller.is_cluster_admin
    return "It has had failures lately." if is_hidden else reason


def _state(
    block: tables.Block, assignment: tables.Assignment | None
) -> Literal["starting", "working", "leaving", "idle"]:
    if block.stopping_since or (assignment and assignment.phase != "wanted"):
        return "leaving"
    if assignment is None:
        return "idle"
    return "working" if assignment.working else "starting"
