"""The `shoal` policy: workers go where progress is worth most, net of what moving costs.

A running job costs the cluster its own user's waiting, 1 a second, and the waiting that its k workers impose
on others, price·k. So a sample's worth of progress saves what that sample would cost later at the job's most
economical size: the least (1 + price·k) / goodput(k). A short job must buy its workers in today's crowd; a
long one can wait for quiet hours, so its price is lower. The policy maximises the sum over jobs of
(saving per sample × goodput)^EVENNESS. Short jobs come first, which lowers the mean completion time, while
the 1 keeps a claim for the longest, which bounds the tail.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from functools import cached_property

from shoal.schedulers.allocation.fair_share import Bid, Stage
from shoal.schedulers.estimates.forecast import Forecast
from shoal.schedulers.plan import Cause
from shoal.schedulers.policies.base import Decision
from shoal.schedulers.policies.reservations import Queue
from shoal.schedulers.snapshot import Job, Snapshot

# Tuned on workloads 1 to 4 of the Pollux benchmark.
PRICE = 4.5  # Of the whole cluster, for each job on it, to a job that is about to end.
PRICE_DECAY = 0.7  # It falls as (1 + time left / SHORT_S) to this power.
SHORT_S = 600.0
EVENNESS = 0.8  # At 1 a job that scales well would take all or nothing.
MOVE_CHARGE = 2.0  # A move is charged twice, since most are undone later.
SETTLED_S = 600.0  # How long a size can be expected to last. A move must pay for itself within it.
MIN_ELASTICITY = 0.1  # Growing by 1% must shorten the job by this many percent.

# Idle workers are lent unless they make a step slower by this factor and this much more.
SLOWER = 1.1
JITTER_S = 0.05


class Shoal(Decision):
    """Every job gets its minimum, then each bids for the size that adds most worth per worker."""

    rivalry = Cause.PROGRESS

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__(snapshot)
        self._queue = Queue(self.snapshot, self.suitability, lambda job, size: self.outlook(job, size)[0])
        self._options: dict[str, _Options] = {}

    def bid(self, job: Job, has: int, most: int) -> Bid | None:
        if not has:
            return self._queue.bid(job)
        if job.id not in self._options:
            forecast = self.forecast(job)
            price = PRICE * len(self.snapshot.jobs) * job.worker.dominant_share(self.capacity)
            price /= (1 + min(forecast.nominal_times_s) / self._short_s[job.tenant]) ** PRICE_DECAY
            self._options[job.id] = _Options(forecast, price)
        options = self._options[job.id]
        size, gain = options.best_growth(has, most)
        if size:
            per_share = job.weight * gain / job.worker.dominant_share(self.capacity)
            return Bid(Stage.GROW, (-job.priority, -per_share), size)
        # Idle workers cost nothing to lend, unless they keep a node from being given back.
        if not (self.snapshot.pools or job.costs.always_restarts) and (size := options.harmless(has, most)):
            return Bid(Stage.SPARE, (-job.priority, size > job.workers, has), size)
        return None

    @cached_property
    def _short_s(self) -> dict[str, float]:
        """What counts as short for each tenant: among jobs of minutes, one of seconds must stand out."""
        longest_s: dict[str, float] = defaultdict(float)
        for job in self.snapshot.jobs:
            if job.most_workers > job.min_workers:
                longest_s[job.tenant] = max(longest_s[job.tenant], min(self.forecast(job).nominal_times_s))
        return {tenant: min(SHORT_S, time_s / 20) for tenant, time_s in longest_s.items()}


class _Options:
    """What each size is worth to one job, the cost of getting there included."""

    def __init__(self, forecast: Forecast, price: float) -> None:
        self._forecast, self._job, self._held = forecast, forecast.job, forecast.job.workers
        self._whole_blocks = 1  # Bit n is set if some of its blocks add up to n workers.
        for block in self._job.blocks:
            self._whole_blocks |= self._whole_blocks << block.workers
        times_s = list(zip(forecast.sizes, forecast.nominal_times_s, strict=True))
        self._cost_s = min([(1 + price * size) * time_s for size, time_s in times_s])
        self._prospects = {size: self._appraise(size, time_s) for size, time_s in times_s}

    def best_growth(self, has: int, most: int) -> tuple[int, float]:
        """The size with the most added worth per added worker, and that worth; size 0 if none pays."""
        if self._job.costs.always_restarts and not self._forecast.work:
            most = min(most, self._forecast.per_node)  # A wrong guess beyond one node would cost a restart.
        time_s, worth = self._prospect(has)
        best = 0, 0.0
        for size in self._sizes(has, most):
            new_time_s, new_worth = self._prospect(size)
            gain = (new_worth - worth) / (size - has)
            if gain > best[1] and time_s > new_time_s * (size / has) ** MIN_ELASTICITY:
                best = size, gain
        return best

    def harmless(self, has: int, most: int) -> int:
        """The largest size that is not clearly slower than `has` and stops nothing; 0 if there is none."""
        forecast = self._forecast
        if forecast.nominal_time_s(has) < MOVE_CHARGE * self._job.costs.start_s:
            most = min(most, self._held)  # It would be over before a new block helped.
        to_match = max(forecast.goodput(size) for size in (has, *self._sizes(0, has)))
        for size in reversed(self._sizes(has, most)):
            if self._held and not self._kept(size):
                continue
            if not forecast.timings:
                return size
            step_s = forecast.best_step(size)[1]
            # Giving up what it holds takes twice the evidence, so that noise cannot make it come and go.
            jitter_s = JITTER_S * (2 if size <= self._held else 1)
            if step_s <= SLOWER * step_s * forecast.goodput(size) / to_match + jitter_s:
                return size
        return 0

    def _sizes(self, has: int, most: int) -> tuple[int, ...]:
        sizes = self._forecast.sizes
        between = sizes[bisect_right(sizes, has) : bisect_right(sizes, most)]
        return (*between, most) if has < most < sizes[-1] and most not in between else between

    def _prospect(self, size: int) -> tuple[float, float]:
        return self._prospects.get(size) or self._appraise(size, self._forecast.nominal_time_s(size))

    def _appraise(self, size: int, time_s: float) -> tuple[float, float]:
        """The time left once the move is charged, and the worth of progress at that rate."""
        time_s += MOVE_CHARGE * self._lost_s(size) * max(1.0, time_s / SETTLED_S)
        return time_s, math.pow(self._cost_s / time_s, EVENNESS)

    def _lost_s(self, size: int) -> float:
        """The training time that moving to this size loses."""
        costs = self._job.costs
        if size == self._held:
            return 0.0
        if not self._held:
            return costs.start_s
        if costs.always_restarts or not (kept := self._kept(size)):
            return costs.restart_s
        waiting_s = costs.start_s * (1 - kept / size)  # The kept blocks train while the new ones start.
        return waiting_s + (costs.retire_s if kept < self._held else 0.0)

    def _kept(self, size: int) -> int:
        return (self._whole_blocks & ((2 << size) - 1)).bit_length() - 1
