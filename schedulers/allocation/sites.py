"""Where a federated job's blocks may go: one at each of its sites, on a node that has the site's label."""

from collections.abc import Iterable, Mapping

from shoal.schedulers.snapshot import Job, Layout, Node
from shoal.spec import SITE_LABEL


def room_at_vacant_sites(
    job: Job, room: Mapping[str, int], nodes: Mapping[str, Node], held: Iterable[Layout]
) -> Mapping[str, int]:
    """Of the room by node, one block's at each site that has none. Any other job may use all of it."""
    if not job.sites:
        return room
    taken = {nodes[node].labels[SITE_LABEL] for layout in held for node in layout}
    by_site = {nodes[node].labels[SITE_LABEL]: node for node, slots in room.items() if slots >= job.stride}
    return {node: job.stride for site, node in by_site.items() if site not in taken}


def sites_without_room(job: Job, nodes: Iterable[Node]) -> list[str]:
    """The job's sites at which none of these nodes could hold a block."""
    suitable = (node for node in nodes if job.accepts(node) and node.capacity.fits(job.worker) >= job.stride)
    found = {node.labels.get(SITE_LABEL) for node in suitable}
    return [site for site in job.sites if site not in found]
