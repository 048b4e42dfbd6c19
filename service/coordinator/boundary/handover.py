"""Tells a new leader when it may take over the job's output files."""

from shoal.protocol.messages import TakeOverFiles
from shoal.service.coordinator.block import BlockHandle
from shoal.service.coordinator.outbox import Clock

_PATIENCE_S = 60.0
"""How long the last leader may take to exit and have its files stored."""


class LeaderHandover:
    """Training does not wait for this. Only the new leader's own use of the files does."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._leader: BlockHandle | None = None
        self._waiting_since: float | None = None

    def pass_to(self, block: BlockHandle) -> None:
        """Call it repeatedly: it acts once the last leader has ended, or has taken too long."""
        if block is self._leader:
            return
        if self._waiting_since is None:
            self._waiting_since = self._clock()
        if self._leader is None or self._leader.ended or self._clock() - self._waiting_since >= _PATIENCE_S:
            self._leader, self._waiting_since = block, None
            block.send(TakeOverFiles())
