"""The nodes worth asking the autoscaler for. Each decision works the demand out afresh."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping

from shoal.schedulers.allocation.capacity import EligibleNodes
from shoal.schedulers.allocation.devices import Device
from shoal.schedulers.allocation.fair_share import Allocation
from shoal.schedulers.allocation.holdings import Holdings
from shoal.schedulers.estimates.forecast import Forecast
from shoal.schedulers.plan import Cause
from shoal.schedulers.pools.new_nodes import NewNodes
from shoal.schedulers.snapshot import Job, Snapshot

MIN_EFFICIENCY = 0.4  # A new worker must add this much of what the job's average worker gives at its minimum.


def nodes_wanted(
    snapshot: Snapshot,
    eligible: EligibleNodes,
    allocation: Allocation,
    sizes: Mapping[str, int],
    devices: Mapping[str, Device],
    forecast: Callable[[Job], Forecast],
) -> dict[str, int]:
    """Nodes to add, by pool: first for the jobs that wait, then for those that would gain enough."""
    if not snapshot.pools:
        return {}
    new_nodes, claims = NewNodes(snapshot, forecast), allocation.claims
    sizes, holdings = dict(sizes), Holdings(snapshot.tenants_by_id)
    for job in snapshot.jobs:
        holdings.add(job, sizes[job.id], devices.get(job.id))
    allowed = holdings.allowed

    def idle(job: Job) -> int:
        """The places on present nodes that would go to a job that is not sharded."""
        return 0 if sizes[job.id] else claims.available(job, job.min_workers)

    def available(job: Job, enough: int) -> int:
        if job.sharded:
            return len(new_nodes.blocks(job, eligible.shapes[job.id], enough, claims)) * job.stride
        return min(enough, idle(job) + new_nodes.available(job))

    def add(job: Job, count: int, others: int = 0) -> None:
        if job.sharded:
            new_nodes.add_blocks(job, eligible.shapes[job.id], count, claims)
        else:
            claims.claim(job, present := idle(job))
            new_nodes.add(job, count - present, min(others, allowed(job) - count))
        sizes[job.id] += count
        holdings.add(job, count)

    def add_part(job: Job, others: int) -> None:
        may_take_gpu = holdings.devices_left(job) >= 1
        if device := claims.next_device(job, may_take_gpu):
            claims.claim_device(job, device)
        else:
            device = new_nodes.add_part(job, may_take_gpu, min(others, allowed(job) - 1))
        if device:
            holdings.add(job, 1, device)

    # A new node would not have a site's data.
    jobs = sorted((job for job in snapshot.jobs if not job.sites), key=lambda job: job.submitted_at_s)
    short = [j for j in jobs if not sizes[j.id] or allocation.grants[j.id].limited_by is Cause.CAPACITY]
    waiting = [job for job in short if not sizes[job.id]]
    behind: Counter[Hashable] = Counter()  # The workers further back in the queue, by their needs.
    for job in waiting:
        behind[_needs(job)] += job.min_workers
    for job in waiting:
        behind[_needs(job)] -= job.min_workers
        if job.shares_gpu:
            if allowed(job):
                add_part(job, behind[_needs(job)])
        elif min(allowed(job), available(job, job.min_workers)) >= job.min_workers:
            add(job, job.min_workers, behind[_needs(job)])
    for job in short:
        if held := sizes[job.id]:
            most = held + available(job, min(job.most_workers - held, allowed(job)))
            boot_s = min((pool.boot_s for pool in new_nodes.pools(job)), default=0.0)
            if held >= job.preferred_workers:
                add(job, _worthwhile_size(forecast(job), held, most, boot_s) - held)
            elif job.blocks:  # A job that is only now starting does not wait for its preferred size.
                add(job, min(most, job.preferred_workers) - held)
    return dict(new_nodes.counts)


def _needs(job: Job) -> Hashable:
    """Jobs that are alike in this could share any node, as far as their tenant's ceiling allows."""
    return job.tenant, job.worker, job.gpu_type, job.allow_spot, frozenset(job.labels.items())


def _worthwhile_size(forecast: Forecast, held: int, most: int, boot_s: float) -> int:
    """The size k that maximises goodput(k) − k · MIN_EFFICIENCY · (goodput per worker at the minimum)."""
    job = forecast.job
    if most <= held or forecast.nominal_time_s(held) < 2 * (boot_s + job.costs.start_s):
        return held  # The job would be over before a new node had paid for its start.
    price = MIN_EFFICIENCY * forecast.goodput(job.min_workers) / job.min_workers
    sizes = [held, *(size for size in forecast.sizes if held < size < most), most]
    return max(sizes, key=lambda size: forecast.goodput(size) - price * size)
