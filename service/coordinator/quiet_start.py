"""Notices a script that stands still before it has reported or built its `Loop`, which many never do."""

from shoal.service.coordinator.block import BlockHandle
from shoal.service.coordinator.supervision import Used
from shoal.spec import JobSpec

_DEFAULT_HANG_S = JobSpec.model_fields["hang_after_s"].default
_BUSY = 0.02
"""The share of a CPU or of a GPU from which a worker is at work. Threads that only poll stay below it."""


class QuietStart:
    """It only warns, since a script that stands still may be waiting for something that will come."""

    def __init__(self, spec: JobSpec) -> None:
        # A rigid job's own limit is meant for its prints, and its ranks may spin in a deadlock. Any other
        # limit may be meant for the steps of a Loop, and says nothing about the work before them.
        self._must_print = not spec.elastic and spec.hang_after_s != _DEFAULT_HANG_S
        self._hang_after_s = spec.hang_after_s
        self._still_s = self._longest_still_s = 0.0
        self._has_printed = self._flagged = False

    def note_printed(self) -> None:
        self._has_printed = True
        self._note_activity()

    def note_use(self, used: Used) -> None:
        gpus = [gpu.busy or 0 for gpu in used.gpus if not gpu.with_others]
        if not self._must_print and max([used.cpus, *gpus]) >= _BUSY:
            self._note_activity()

    def after(self, elapsed_s: float, blocks: list[BlockHandle], *, reporting: bool) -> str | None:
        """Returns the message of an event, once for each time that the script stands still for too long."""
        blocks = [block for block in blocks if not block.out]
        has_loop = any(len(block.workers) == block.size for block in blocks)
        if reporting or has_loop or not (blocks and all(map(_runs_its_commands, blocks))):
            self._still_s, self._has_printed, self._flagged = 0, False, False
            return None
        self._still_s += elapsed_s
        # Even a script that must print is given time for its imports.
        least_s = 0 if self._must_print and self._has_printed else _DEFAULT_HANG_S
        limit_s = max(self._hang_after_s, least_s, 2 * self._longest_still_s)
        if self._flagged or self._still_s < limit_s:
            return None
        self._flagged = True
        stillness = "printed nothing" if self._must_print else "neither printed nor computed"
        return f"The script has {stillness} for {limit_s:.0f} s. It is left running."

    def _note_activity(self) -> None:
        self._longest_still_s = max(self._longest_still_s, self._still_s)
        self._still_s, self._flagged = 0, False


def _runs_its_commands(block: BlockHandle) -> bool:
    """Until then some rank is fetching its inputs or installing, and the others may be waiting for it."""
    return sum(one.started_at is not None for one in block.supervisors.values()) == block.size
