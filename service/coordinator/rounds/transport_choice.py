"""Which transport the blocks use. A job that gives NCCL up keeps to Gloo for the rest of its attempt."""

from shoal.protocol.messages import Membership, TransportFailed
from shoal.sync_spec import TransportName

_TRIES = 3
_FORGOTTEN_AFTER_ROUNDS = 100


class TransportChoice:
    """Its methods return what to tell the job's owner. A change takes effect with the next membership."""

    def __init__(self, wanted: TransportName) -> None:
        self.name = wanted
        self._blocks: set[str] = set()
        self._failures = self._last_round = 0

    def give_up_nccl(self, why: str) -> str:
        self.name = "gloo"
        return f"The blocks use Gloo from now on, and not NCCL: {why}"

    def note_failure(
        self, failure: TransportFailed, membership: Membership, round: int, *, all_trained: bool
    ) -> str | None:
        """It may be only the first sign of a lost block, or a timeout on one that is still training."""
        if failure.lasting:
            return self.give_up_nccl(failure.error)
        if set(membership.blocks) != self._blocks or round > self._last_round + _FORGOTTEN_AFTER_ROUNDS:
            self._blocks, self._failures = set(membership.blocks), 0
        self._failures, self._last_round = self._failures + all_trained, round
        if self._failures < _TRIES:
            return None
        return self.give_up_nccl(f"it has failed {_TRIES} times, the last with: {failure.error}")
