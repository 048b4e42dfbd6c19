"""What blocks take from the cluster, given that a GPU which some of them share is taken whole, and once."""

import hashlib
from collections.abc import Iterable
from typing import NamedTuple

from shoal.schedulers import Resources
from shoal.service.active.rows import ActiveRows
from shoal.service.db import scheduler_inputs, tables


class Holder(NamedTuple):
    """A block that exists or is planned."""

    worker: Resources
    nodes: list[str]
    device: str | None
    """The cluster's name for the GPU that it shares, if it has a part of one."""


def of_block(block: tables.Block) -> Holder:
    return _holder(block.tenant, scheduler_inputs.resources(block.worker), block.nodes, block.device)


def of_assignment(rows: ActiveRows, assignment: tables.Assignment) -> Holder:
    job = rows.jobs[assignment.job_id]
    worker = scheduler_inputs.worker_resources(job.spec)
    return _holder(job.tenant, worker, assignment.nodes, assignment.device)


def room_beside(holders: Iterable[Holder], node: tables.Node) -> Resources:
    """What they leave of the node, which is negative if they do not fit."""
    room, shared = scheduler_inputs.resources(node.offer), set()
    for worker, nodes, device in holders:
        room = room.plus(worker._replace(gpus=0) if device else worker, -nodes.count(node.id))
        shared.add(device)
    return room.plus(Resources(gpus=len(shared - {None})), -1)


def _holder(tenant: str, worker: Resources, nodes: list[str], number: int) -> Holder:
    if not 0 < worker.gpus < 1:
        return Holder(worker, nodes, None)
    # The tenant is part of the name, so that no two tenants' blocks can meet on a device.
    digest = hashlib.sha256(repr((tenant, nodes[0], number)).encode()).hexdigest()
    return Holder(worker, nodes, f"gpu-{digest[:24]}")
