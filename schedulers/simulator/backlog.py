"""Keeps most of a long queue out of the snapshots, which is what makes a week of a real cluster quick.

Rigid jobs that have never run, and differ only in when they came, are twins. Every policy starts twins in
order, so while one of them is refused, those behind it cannot change the plan.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable

from shoal.schedulers.simulator.jobs import SimulatedJob

SHOWN = 2  # Twins that are always shown: one that may start, and one to prove that no more could.


class Backlog:
    """Each method that changes what is shown returns the jobs that come into view."""

    def __init__(self) -> None:
        self._shown: dict[Hashable, list[SimulatedJob]] = defaultdict(list)
        self._hidden: dict[Hashable, deque[SimulatedJob]] = defaultdict(deque)

    def add(self, job: SimulatedJob) -> list[SimulatedJob]:
        if not job.submission.rigid:
            return [job]
        kind = job.submitted.tenant, job.submitted.min_workers, job.submitted.time_limit_s
        self._hidden[kind].append(job)
        return self._show(kind, SHOWN)

    def more_behind(self, would_start: Callable[[SimulatedJob], bool]) -> list[SimulatedJob]:
        """Shows more twins where a plan would start all that it saw. If there are any, plan again."""
        kinds = [
            kind for kind, hidden in self._hidden.items() if hidden and would_start(self._shown[kind][-1])
        ]
        return [job for kind in kinds for job in self._show(kind, 4 * len(self._shown[kind]))]

    def move_up(self) -> list[SimulatedJob]:
        """Forgets the jobs that have started."""
        for shown in self._shown.values():
            shown[:] = (job for job in shown if not job.workers)
        return [job for kind in self._hidden for job in self._show(kind, SHOWN)]

    def _show(self, kind: Hashable, count: int) -> list[SimulatedJob]:
        shown, hidden = self._shown[kind], self._hidden[kind]
        more = [hidden.popleft() for _ in range(min(count - len(shown), len(hidden)))]
        shown += more
        return more
