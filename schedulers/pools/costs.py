"""What a pool's node costs for the progress that a job makes on it, after Proteus (Harlap et al., 2017).

    cost = price of a node / the workers that it would hold · time paid for / time of progress

The last factor is the overhead of preemptions. With λ a node's preemptions an hour, n the nodes whose loss
stops one block, and D the time to boot another node and start the block again, it is

    1 + nλ·D                          for a job that keeps its progress,
    (exp(nλ·(T + D)) − 1) / (nλ·T)    for one that starts from nothing, and needs T without a loss.

For example, at λ = 0.2 and D = 80 s, an elastic job pays 0.4% more than the price. A fixed-size job of
6 hours on 2 nodes pays 4.2 times the price, so on-demand nodes at 3 times the price are cheaper for it.
"""

import math
from collections.abc import Sequence
from statistics import fmean

from shoal.schedulers.estimates.forecast import Forecast
from shoal.schedulers.pools.supply import HOUR_S
from shoal.schedulers.snapshot import Job, Pool

PRIOR_RUN_S = HOUR_S  # A fixed-size job of which nothing is known is taken to run at least this long.

# Rough prices in units of a GPU, which put pools in order where the admin has given none.
_CPU, _MEMORY_GB, _SPOT_FACTOR = 0.02, 0.002, 0.35
_LARGEST_EXPONENT = 100  # Such a job would never finish there, and `exp` overflows not much further on.


class PoolCosts:
    """Ranks pools for a job. A pool without a price gets a rough one, on the scale of those that have one."""

    def __init__(self, pools: Sequence[Pool]) -> None:
        scale = fmean([pool.price / _rough_price(pool) for pool in pools if pool.price] or [1.0])
        self._prices = {
            pool.name: scale * _rough_price(pool) if pool.price is None else pool.price for pool in pools
        }
        self._any_guessed = any(pool.price is None for pool in pools)

    def rank(self, pool: Pool, forecast: Forecast, workers: int) -> tuple[float, ...]:
        """The lowest goes first. `workers` is how many are waiting that could share the node."""
        job = forecast.job
        # A guess must not be the reason for buying GPUs that nothing will use.
        wastes_gpus = self._any_guessed and pool.capacity.gpus > 0 and not job.worker.gpus
        price = self._prices[pool.name] / min(workers, pool.capacity.fits(job.worker))
        return wastes_gpus, price * overhead(pool, forecast), pool.preemption_rate, *pool.capacity


def overhead(pool: Pool, forecast: Forecast) -> float:
    """The time that the job would pay for on this pool's nodes, for each unit of time that it progresses."""
    job = forecast.job
    block = job.stride if job.elastic else job.min_workers
    losses_per_s = math.ceil(block / pool.capacity.fits(job.worker)) * pool.preemption_rate / HOUR_S
    if not losses_per_s:
        return 1.0
    delay_s = pool.boot_s + (job.costs.start_s if job.elastic else job.costs.restart_s)
    if job.elastic or job.resumable:
        return 1 + losses_per_s * delay_s
    run_s = _run_s(job, forecast)
    return math.expm1(min(losses_per_s * (run_s + delay_s), _LARGEST_EXPONENT)) / (losses_per_s * run_s)


def _run_s(job: Job, forecast: Forecast) -> float:
    """How long a fixed-size job needs. Each run that it loses makes it look longer."""
    known_s = forecast.time_left_s(job.min_workers) or job.earlier_run_s or job.time_limit_s
    return known_s or max(PRIOR_RUN_S, job.service_s / job.min_workers)


def _rough_price(pool: Pool) -> float:
    gpus, cpus, memory_gb = pool.capacity
    return (gpus + _CPU * cpus + _MEMORY_GB * memory_gb) * (_SPOT_FACTOR if pool.spot else 1)
