"""Finds the jobs that could never run, so that they can be refused when they are submitted."""

from collections.abc import Sequence

from shoal.schedulers.allocation.shapes import block_shape, nodes_to_come, room_in_blocks
from shoal.schedulers.allocation.sites import sites_without_room
from shoal.schedulers.resources import Resources, describe
from shoal.schedulers.snapshot import Job, Node, Pool, Tenant
from shoal.spec import SITE_LABEL
from shoal.text import counted


def refusal(job: Job, tenant: Tenant, nodes: Sequence[Node], pools: Sequence[Pool] = ()) -> str | None:
    """Why the job could not run even with the cluster empty and fully grown, or None if it could.

    A cluster with no nodes and no pools is taken to be still starting: only the ceilings are checked.
    """
    asked = f"{counted(job.min_workers, 'worker')} of {describe(job.worker)}"
    if tenant.ceiling.left(Resources()).fits(job.worker) < job.min_workers:
        return f"The job needs {asked}, but tenant {tenant.id} has a ceiling of {describe(tenant.ceiling)}."
    if tenant.user_ceiling.left(Resources()).fits(job.worker) < job.min_workers:
        ceiling = describe(tenant.user_ceiling)
        return f"The job needs {asked}, but tenant {tenant.id} has a ceiling of {ceiling} for each user."

    kinds: list[tuple[Node | Pool, int]] = [(node, 1) for node in nodes]
    kinds += [(pool, pool.max_nodes - sum(node.pool == pool.name for node in nodes)) for pool in pools]
    kinds = [(kind, count) for kind, count in kinds if count > 0]
    if not kinds:
        return None

    if job.sites:
        return _refusal_by_sites(job, nodes)
    suitable = [(kind, count) for kind, count in kinds if job.accepts(kind)]
    if not suitable:
        return f"The job needs {_constraints(job)}; the cluster has none among {_count_nodes(kinds)}."
    room = sum(kind.capacity.fits(job.worker) * count for kind, count in suitable)
    if room == 0:
        largest = max(kind.capacity for kind, _ in suitable)
        return f"A worker needs {describe(job.worker)}, but the largest node for it has {describe(largest)}."
    if room < job.min_workers:
        return f"The job needs {asked}, but there is room for {room} on {_count_nodes(suitable)}."
    if job.sharded:
        slots = [node.capacity.fits(job.worker) for node in nodes if job.accepts(node)]
        to_come = nodes_to_come(job, nodes, pools)
        room = room_in_blocks(block_shape(job, slots, to_come), slots + to_come, job.min_workers)
        if room < job.min_workers:
            blocks = counted(room // job.stride, "such block")
            return (
                f"The job needs {asked}, in blocks of {job.stride} that all lie alike on their nodes, "
                f"but there is room for {blocks} on {_count_nodes(suitable)}."
            )
    return None


def _refusal_by_sites(job: Job, nodes: Sequence[Node]) -> str | None:
    if not (lacking := sites_without_room(job, nodes)):
        return None
    site = lacking[0]
    if not any(node.labels.get(SITE_LABEL) == site for node in nodes):
        return f"Site {site} has no node: none has the label {SITE_LABEL}={site}."
    block = f"{counted(job.stride, 'worker')} of {describe(job.worker)}"
    return f"Site {site} needs {_constraints(job)} that holds {block}, and has none."


def _count_nodes(kinds: list[tuple[Node | Pool, int]]) -> str:
    return counted(sum(count for _, count in kinds), "node")


def _constraints(job: Job) -> str:
    demands = [f"GPU type {job.gpu_type}"] if job.gpu_type else []
    demands += [f"label {key}={value}" for key, value in sorted(job.labels.items())]
    node = "a node" if job.allow_spot else "an on-demand node"
    return f"{node} with {' and '.join(demands)}" if demands else node
