"""Keeps most of a long queue out of the snapshots, which is what makes a week of a real cluster quick.

Rigid jobs are of one kind if they have the same tenant, size and time left by their limit. Within a kind, no
policy starts a job while it refuses one that is both older and less served. So the jobs behind a refused one
cannot change the plan.
"""

import math
from bisect import insort
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable

from shoal.schedulers.simulator.jobs import RigidJob

DEPTH = 2  # A job is hidden behind this many: one that may start, and one to prove that no more could.


class Backlog:
    """The rigid jobs that have no workers."""

    def __init__(self) -> None:
        self._waiting: dict[Hashable, list[RigidJob]] = defaultdict(list)  # The least served come first.
        self._fronts: dict[Hashable, list[RigidJob]] = {}
        self._depths: dict[Hashable, int] = {}  # Where they are not DEPTH.

    def add(self, job: RigidJob) -> None:
        insort(self._waiting[_kind(job)], job, key=lambda job: (job.service_s, job.submission.time_s))
        self._fronts.pop(_kind(job), None)

    def front(self) -> list[RigidJob]:
        """The jobs that a policy must see."""
        for kind in self._waiting.keys() - self._fronts.keys():
            self._fronts[kind] = _front(self._waiting[kind], self._depths.get(kind, DEPTH))
        return [job for front in self._fronts.values() for job in front]

    def deepen(self, starting: Iterable[RigidJob]) -> bool:
        """Shows more if a plan starts so many that a hidden job might have too. If it does, plan again."""
        deepened = False
        for kind, count in Counter(map(_kind, starting)).items():
            depth = self._depths.get(kind, DEPTH)
            if count >= depth and len(self._fronts[kind]) < len(self._waiting[kind]):
                self._depths[kind], deepened = 4 * depth, True
                del self._fronts[kind]
        return deepened

    def remove(self, job: RigidJob) -> None:
        kind = _kind(job)
        self._waiting[kind].remove(job)
        self._fronts.pop(kind, None)
        self._depths.pop(kind, None)
        if not self._waiting[kind]:
            del self._waiting[kind]


def _kind(job: RigidJob) -> Hashable:
    limit_s = job.submitted.time_limit_s
    return job.submitted.tenant, job.submitted.min_workers, limit_s and limit_s - job.ran_s


def _front(waiting: list[RigidJob], depth: int) -> list[RigidJob]:
    """The jobs that have fewer than `depth` others before them in the list which are at least as old."""
    oldest_s, front = [math.inf] * depth, []
    for job in waiting:
        if job.submission.time_s < oldest_s[-1]:
            insort(oldest_s, job.submission.time_s)
            oldest_s.pop()
            front.append(job)
    return front
