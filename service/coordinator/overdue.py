"""Finds a block that has stopped moving, in a round that another block has finished."""

from collections import Counter

from shoal.service.coordinator.rounds.discipline import OpenStint
from shoal.service.coordinator.rounds.transaction import Rounds

_MORE_PATIENCE = 4


class OverdueBlocks:
    """A block moves while any of its workers says so, which one that computes or compiles does."""

    def __init__(self, hang_after_s: float) -> None:
        self._hang_after_s = hang_after_s
        self._round = 0
        self._still_s: dict[str, float] = {}
        """How long each late block has kept the others waiting without moving."""
        self._given_up: Counter[bool] = Counter()
        """How many blocks have been overdue, by whether they led."""

    def note_moving(self, block: str) -> None:
        self._still_s.pop(block, None)

    def after(self, elapsed_s: float, rounds: Rounds) -> dict[str, float]:
        """The blocks that are to be given up now, and how long each has been still."""
        round = next((round for round in rounds.open if not round.trained), None)
        if round is None or round.number != self._round:
            self._round, self._still_s = round.number if round else 0, {}
            return {}
        late = {lease.block for lease in round.leases + round.late if not lease.answered}
        # A block without samples shows nothing about how long the round should take.
        if not any(lease.spans and lease.block not in late for lease in round.leases):
            late.clear()
        if isinstance(round, OpenStint):
            late = round.late_blocks(rounds.membership)
        self._still_s = {block: self._still_s.get(block, 0) + elapsed_s for block in late}
        leader = rounds.members[0].name
        overdue = {block: s for block, s in self._still_s.items() if s > self._patience_s(block == leader)}
        self._given_up.update({block == leader for block in overdue})
        return overdue

    def _patience_s(self, leads: bool) -> float:
        """A script may rightly spend long on one line, as a leader does that waits for a program.

        The next block would then be given up too, so the patience grows until it is enough.
        """
        return float(self._hang_after_s * _MORE_PATIENCE ** (self._given_up[leads] + leads))
