"""Notices a worker of a `Loop` that is stuck while it holds Python's lock, and so cannot say so itself."""

from shoal.service.coordinator.block import BlockHandle


class FrozenWorkers:
    """Such a worker's watchdog falls silent. It only warns, since a long call into native code does that."""

    def __init__(self, hang_after_s: float) -> None:
        # Where the watchdog can run, its own report comes first, and has the stack.
        self._limit_s = 2 * hang_after_s
        self._silent_s: dict[tuple[BlockHandle, int], float] = {}
        """By block and rank. A worker that has been flagged is left out until it is heard again."""

    def note_alive(self, block: BlockHandle, rank: int) -> None:
        self._silent_s[block, rank] = 0

    def after(self, elapsed_s: float) -> list[str]:
        """The message of an event for each worker that has now been silent for too long."""
        silent_s = {worker: s + elapsed_s for worker, s in self._silent_s.items() if not worker[0].out}
        self._silent_s = {worker: s for worker, s in silent_s.items() if s < self._limit_s}
        return [
            f"Block {block.name}: worker {rank} has run no Python for {self._limit_s:g} s, so it seems to be "
            "stuck in native code. `shoal stacks JOB` shows where."
            for (block, rank), s in silent_s.items()
            if s >= self._limit_s
        ]
