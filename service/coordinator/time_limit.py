"""How long a job has run, and the end of its blocks when that reaches its `time_limit_s`.

The coordinator keeps this clock, so that it is right and is obeyed while the control plane is away.
"""

from shoal.service.coordinator.block import BlockHandle
from shoal.service.coordinator.plain_script.monitor import STOP_GRACE_S
from shoal.spec import JobSpec
from shoal.text import format_duration


def describe_limit(limit_s: float) -> str:
    return f"its time limit of {format_duration(limit_s)}"


class TimeLimit:
    """`ran_s` begins at what the job's earlier attempts have used."""

    def __init__(self, spec: JobSpec, ran_s: float) -> None:
        self._limit_s, self._starts_over = spec.time_limit_s, not spec.saves_on_sigterm
        self.ran_s = self._at_start_s = ran_s

    @property
    def reason(self) -> str | None:
        """Why the job's blocks have to leave, once they do."""
        if self._limit_s is None or self.ran_s < self._limit_s:
            return None
        return f"the job has reached {describe_limit(self._limit_s)}"

    def count(self, elapsed_s: float, live: list[BlockHandle]) -> None:
        if live:
            self.ran_s += max(0.0, elapsed_s)

    def note_ended(self, block: BlockHandle) -> None:
        """A script without a Loop gets its time back if it must start over through no fault of its own."""
        if self._starts_over and not self.reason and block.ending() in ("retired", "lost"):
            self.ran_s = self._at_start_s

    def end_code_after_loop(self, block: BlockHandle) -> None:
        """A block that has left its loop takes no more orders, but its script may go on for ever."""
        running = len(block.exits) < block.size
        if self.reason and running and block.out == "finishing" and not block.stopping:
            block.out, block.reason = "dismissed", self.reason
            block.terminate(STOP_GRACE_S, spare_outputs=True)
