"""Notices that a job holds GPUs which it does not use."""

from shoal.service.coordinator.block import BlockHandle
from shoal.service.coordinator.supervision import Used
from shoal.text import format_duration

IDLE_BELOW = 0.05
_MOST_NAMED = 4
_GATHERING = 0.9
"""Workers report at different moments. One that is this far towards the limit is named with the first."""


class IdleGpus:
    """An episode begins when some GPU has been idle for `after_s`, and ends when none has."""

    def __init__(self, after_s: float) -> None:
        self._after_s = after_s
        self._idle_s: dict[tuple[BlockHandle, int], list[float]] = {}
        """For each worker, how long each of its GPUs has been idle."""
        self._overdue: set[tuple[BlockHandle, int]] = set()
        """The workers of the present episode, so that a report need not look at all the others."""

    def note(self, block: BlockHandle, rank: int, used: Used) -> str | None:
        """Returns the message of an event, if an episode begins."""
        if not used.gpus:
            return None
        before = self._idle_s.get((block, rank)) or [0.0] * len(used.gpus)
        self._idle_s[block, rank] = [
            idle_s + used.seconds if gpu.busy is not None and gpu.busy < IDLE_BELOW else 0
            for idle_s, gpu in zip(before, used.gpus, strict=False)
        ]
        if max(self._idle_s[block, rank]) < self._after_s:
            self._overdue.discard((block, rank))
            return None
        begins = all(other.ended for other, _ in self._overdue)
        if begins:
            self._overdue.clear()
            self._idle_s = {worker: times for worker, times in self._idle_s.items() if not worker[0].ended}
        self._overdue.add((block, rank))
        return self._describe() if begins else None

    def _describe(self) -> str:
        idle = [
            f"{block.name}/{rank}"
            for (block, rank), times in self._idle_s.items()
            for idle_s in times
            if idle_s >= _GATHERING * self._after_s
        ]
        held, workers = sum(map(len, self._idle_s.values())), list(dict.fromkeys(idle))
        which = "Its GPU" if held == 1 else f"{len(idle)} of its {held} GPUs"
        more = f" and {len(workers) - _MOST_NAMED} more" * (len(workers) > _MOST_NAMED)
        return (
            f"{which} {'has' if len(idle) == 1 else 'have'} been less than {IDLE_BELOW:.0%} busy for "
            f"{format_duration(self._after_s)}, on {', '.join(workers[:_MOST_NAMED])}{more}. "
            "`shoal stacks JOB` shows what the job is doing."
        )
