"""The order in which the `shoal` policy gives a user's jobs their minimum: by priority, then cheapest first.

A job's cost is the GPU-seconds that it should still need. Unless more is known, a resumable job is taken to
need about as much again as it has had, which is least attained service (Gu et al., 2019).
"""

import math
from collections.abc import Callable

from shoal.schedulers.estimates.duration import allowed_s, known_left_s
from shoal.schedulers.snapshot import Job

UNKNOWN_S = 7 * 86400.0  # The time left of a job of which nothing is known. It is long, so that saying pays.
FIRST_LEVEL_S = 4 * 3600.0
LEVEL_RATIO = 4  # A running job is stopped only for one of a lower level, so two never keep swapping.
MIN_RUN_S = 600.0
MIN_RUN_RESTARTS = 20  # A resumable job runs for this many restarts' time at least, so they waste 5% at most.
WAIT_PER_RUN = 24  # A resumable job may wait this many times as long as it has run, before it counts as late.


class QueueOrder:
    """`by_progress_s` gives a job's time left at a size, or None if it has reported too little."""

    def __init__(self, now_s: float, by_progress_s: Callable[[Job, int], float | None]) -> None:
        self._now_s, self._by_progress_s = now_s, by_progress_s
        self._costs: dict[str, float] = {}

    def left_s(self, job: Job) -> float | None:
        """The job's time left at its present size, or at its minimum if it waits."""
        return known_left_s(job, self._by_progress_s(job, job.workers or job.min_workers))

    def cost(self, job: Job) -> float:
        if (cost := self._costs.get(job.id)) is None:
            gpus, left_s = job.min_workers * (job.worker.gpus or 1), self.left_s(job)
            cost = gpus * (UNKNOWN_S if left_s is None else left_s)
            if job.resumable and left_s in (None, allowed_s(job)):  # A limit alone says too little.
                # Within a level the oldest goes first, or a sweep of like jobs would all end late together.
                attained = _level_start(_level(gpus * job.ran_s))
                cost = attained if left_s is None else min(cost, attained)
            self._costs[job.id] = cost
        return cost

    def rank(self, job: Job) -> tuple[float, ...]:
        if job.blocks and not self.has_had_its_turn(job):
            # If one must stop, it is the newest. A rigid job's age is the work that it would lose.
            return -job.priority, -1, False, job.submitted_at_s if job.elastic else job.blocks[0].started_at_s
        cost = self.cost(job)
        return -job.priority, _level(cost), not job.blocks, cost, job.submitted_at_s

    def has_had_its_turn(self, job: Job) -> bool:
        """Whether a running job is resumable, and has run for long enough to be worth stopping."""
        # One that is still owed time would take its room back at once.
        if not job.resumable or queued_at_s(job) <= self._now_s:
            return False
        least_s = max(MIN_RUN_S, MIN_RUN_RESTARTS * job.costs.restart_s)
        return self._now_s - job.blocks[0].started_at_s >= least_s


def _level(cost: float) -> int:
    return 0 if cost < FIRST_LEVEL_S else 1 + int(math.log2(cost / FIRST_LEVEL_S) / math.log2(LEVEL_RATIO))


def _level_start(level: int) -> float:
    return FIRST_LEVEL_S * math.pow(LEVEL_RATIO, level - 1) if level else 0.0


def queued_at_s(job: Job) -> float:
    """The time from which a job's wait counts."""
    return job.submitted_at_s + (1 + WAIT_PER_RUN) * job.ran_s if job.resumable else job.submitted_at_s
