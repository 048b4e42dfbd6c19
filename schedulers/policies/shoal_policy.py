"""The `shoal` policy: workers go where progress is worth most, net of what moving costs.

A second on k workers costs 1 for the job's own wait, and p·k for the wait that it imposes on others. With
T(k) the job's time left on k workers, and L(k) the training time that a move to k workers loses:

    cost of finishing     C = the least (1 + p·k)·T(k) over all k
    charged time left     T'(k) = T(k) + MOVE_CHARGE·L(k)·max(1, T(k) / PAYBACK_S)
    utility               U(k) = (C / T'(k))^UTILITY_EXPONENT

C / T' is the rate at which the job pays off its cost. The policy greedily maximises the sum of weight·U over
a tenant's jobs. The price p is higher for short jobs, so they come first, which lowers the mean completion
time. The 1 keeps a claim for the longest, which bounds the tail. docs/reference/scheduler.md has an example.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from functools import cached_property

from shoal.schedulers.allocation.fair_share import SizeRequest, Tier
from shoal.schedulers.allocation.placement import largest_block
from shoal.schedulers.estimates.forecast import Forecast
from shoal.schedulers.policies.base import Policy
from shoal.schedulers.policies.queue_order import QueueOrder
from shoal.schedulers.policies.reservations import Reservations
from shoal.schedulers.snapshot import Job, Snapshot

# These were tuned on workloads 1 to 4 of the Pollux benchmark.
PRICE = 4.5  # What the whole cluster costs a job that is about to end, for each job on the cluster.
PRICE_DECAY = 0.7  # A long job can wait for quiet hours, so its price is lower.
SHORT_S = 600.0
UTILITY_EXPONENT = 0.8  # At 1, a job that scales well would take all the workers or none.
MOVE_CHARGE = 2.0  # A move is charged twice, since most are undone later.
PAYBACK_S = 600.0  # How long a size can be expected to last. A move must pay for itself within it.
MIN_ELASTICITY = 0.1  # Growing by 1% must shorten the job by this many percent.

# Idle workers are lent unless they make a step take more than SLOWER times as long, plus JITTER_S.
SLOWER = 1.1
JITTER_S = 0.05


class ShoalPolicy(Policy):
    """Every job gets its minimum, then each requests the size that adds most utility per worker."""

    ranks_by_progress = True

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__(snapshot)
        self._order = QueueOrder(snapshot.now_s, self.time_left_s)
        self._reservations = Reservations(self.snapshot, self.eligible, self._order)
        self._utilities: dict[str, Utilities] = {}

    def request(self, job: Job, granted: int, at_most: int) -> SizeRequest | None:
        if not granted:
            return self._reservations.request_minimum(job)
        if job.id not in self._utilities:
            self._utilities[job.id] = Utilities(self.forecast(job), self.price(job))
        utilities = self._utilities[job.id]
        size, gain = utilities.best_growth(granted, at_most)
        if size:
            per_share = job.weight * gain / job.worker.dominant_share(self.capacity)
            return SizeRequest(Tier.GROW, (-job.priority, -per_share), size)
        # Idle workers cost nothing to lend, unless they keep a node from being given back.
        lends = not (self.snapshot.pools or job.costs.always_restarts)
        if lends and (size := utilities.largest_harmless_size(granted, at_most)):
            return SizeRequest(Tier.SPARE, (-job.priority, size > job.workers, granted), size)
        return None

    def queue_rank(self, job: Job) -> tuple[float, ...]:
        return self._order.rank(job)

    def price(self, job: Job) -> float:
        """p = PRICE · jobs · one worker's share of the cluster / (1 + least T(k) / short)^PRICE_DECAY."""
        price = PRICE * len(self.snapshot.jobs) * job.worker.dominant_share(self.capacity)
        length = min(self.forecast(job).nominal_times_s) / self._short_s[job.tenant]
        return price / math.pow(1 + length, PRICE_DECAY)

    @cached_property
    def _short_s(self) -> dict[str, float]:
        """What counts as short for each tenant: among jobs of minutes, one of seconds must stand out."""
        longest_s: dict[str, float] = defaultdict(float)
        for job in self.snapshot.jobs:
            if job.most_workers > job.min_workers:
                longest_s[job.tenant] = max(longest_s[job.tenant], min(self.forecast(job).nominal_times_s))
        return {tenant: min(SHORT_S, time_s / 20) for tenant, time_s in longest_s.items()}


class Utilities:
    """The utility of each size to one job, the cost of moving there included."""

    def __init__(self, forecast: Forecast, price: float) -> None:
        self._forecast, self._job, self._held = forecast, forecast.job, forecast.job.workers
        self._block_sums = 1  # Bit n is set if some of the job's blocks add up to n workers.
        for block in self._job.blocks:
            self._block_sums |= self._block_sums << block.workers
        # On GPUs, a job grows by replacing a block that is not full with a larger one.
        largest = largest_block(self._job, forecast.per_node) if self._job.merges_blocks else 0
        self._outgrown = max((b.workers for b in self._job.blocks if b.workers < largest), default=0)
        times_s = list(zip(forecast.sizes, forecast.nominal_times_s, strict=True))
        self.cost_s = min([(1 + price * size) * time_s for size, time_s in times_s])
        self._by_size = {size: self._compute(size, time_s) for size, time_s in times_s}

    def at(self, size: int) -> tuple[float, float]:
        """The charged time left T' and the utility U at this size."""
        return self._by_size.get(size) or self._compute(size, self._forecast.nominal_time_s(size))

    def best_growth(self, granted: int, at_most: int) -> tuple[int, float]:
        """The size with the most added utility per added worker, and that gain; size 0 if none pays."""
        if self._job.costs.always_restarts and not self._forecast.work:
            # A wrong guess beyond a node costs a restart.
            at_most = min(at_most, self._job.usable(self._forecast.per_node))
        time_s, utility = self.at(granted)
        best = 0, 0.0
        for size in self._sizes(granted, at_most):
            new_time_s, new_utility = self.at(size)
            gain = (new_utility - utility) / (size - granted)
            if gain > best[1] and time_s > new_time_s * (size / granted) ** MIN_ELASTICITY:
                best = size, gain
        return best

    def largest_harmless_size(self, granted: int, at_most: int) -> int:
        """The largest size that needs no restart and is not clearly slower than those granted; else 0."""
        forecast = self._forecast
        if forecast.nominal_time_s(granted) < MOVE_CHARGE * self._job.costs.start_s:
            at_most = min(at_most, self._held)  # The job would be over before a new block helped.
        best_goodput = max(forecast.goodput(size) for size in (granted, *self._sizes(0, granted)))
        for size in reversed(self._sizes(granted, at_most)):
            if self._held and not self._workers_kept(size):
                continue
            if not forecast.timings:
                return size
            step_s = forecast.best_step(size)[1]
            # Giving up held workers takes twice the evidence, so that noise cannot make them come and go.
            jitter_s = JITTER_S * (2 if size <= self._held else 1)
            if step_s <= SLOWER * step_s * forecast.goodput(size) / best_goodput + jitter_s:
                return size
        return 0

    def _sizes(self, above: int, at_most: int) -> tuple[int, ...]:
        sizes = self._forecast.sizes
        between = sizes[bisect_right(sizes, above) : bisect_right(sizes, at_most)]
        return (*between, at_most) if above < at_most < sizes[-1] and at_most not in between else between

    def _compute(self, size: int, time_s: float) -> tuple[float, float]:
        time_s += MOVE_CHARGE * self._lost_s(size) * max(1.0, time_s / PAYBACK_S)
        return time_s, math.pow(self.cost_s / time_s, UTILITY_EXPONENT)

    def _lost_s(self, size: int) -> float:
        """L: the training time that moving to this size loses."""
        costs = self._job.costs
        if size == self._held:
            return 0.0
        if not self._held:
            return costs.start_s
        if costs.always_restarts or not (kept := self._workers_kept(size)):
            return costs.restart_s
        waiting_s = costs.start_s * (1 - kept / size)  # The kept blocks train while the new ones start.
        return waiting_s + (costs.retire_s if kept < self._held else 0.0)

    def _workers_kept(self, size: int) -> int:
        """The most workers in whole blocks that the job could keep at this size."""
        if size > self._held:
            return self._held - self._outgrown
        return (self._block_sums & ((2 << size) - 1)).bit_length() - 1
