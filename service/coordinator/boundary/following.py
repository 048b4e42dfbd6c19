"""Has newcomers follow the rounds while the state streams to them, a slice in each round.

A follower takes part in each exchange with no samples, and takes each commit. It is not a member: it cannot
lead, save or report, and no round needs it. Whenever anything goes wrong, all followers are dropped.
"""

from collections import Counter

from shoal.protocol import messages as m
from shoal.service.coordinator.block import BlockHandle, WorkerId
from shoal.service.coordinator.boundary.sources import MOST_SOURCES, Sources
from shoal.service.coordinator.outbox import Clock
from shoal.service.coordinator.rounds.transaction import Rounds

SMALL_BYTES = 32 << 20
"""Trained weights up to this size are copied at once, and it is the size of a first slice of larger ones."""
_WIDEST = 1 / 4
"""The share of the state that one member gives in a round, and so may have to hold a copy of."""
_NARROWEST = 1 / 128
_TRIES = 2


class Following:
    def __init__(self, rounds: Rounds, sources: Sources, clock: Clock) -> None:
        self._rounds, self._sources, self._clock = rounds, sources, clock
        self.waited_s = 0.0
        """How long the members have waited for the present followers."""
        self._failures: Counter[BlockHandle] = Counter()
        self._reached = self._width = self._least = 0.0
        """The share of the state that has been sent, that of the next slice, and that of the first."""
        self._copy, self._sent_at = 0, 0.0
        self._layouts: dict[WorkerId, tuple[str, float]] = {}
        """What each worker has said of the open round, and when."""

    @property
    def complete(self) -> bool:
        return self._reached >= 1

    def is_current(self, copy: int) -> bool:
        return copy == self._copy and bool(self._rounds.followers)

    def can_follow(self, block: BlockHandle) -> bool:
        return self._failures[block] < _TRIES and self._sources.trained_bytes(block) > SMALL_BYTES

    def give_up(self, blocks: list[BlockHandle]) -> None:
        """Has these blocks copy what they lack at once, at the next round boundary."""
        self._failures.update(blocks * _TRIES)

    def send_slice(self, newcomers: list[BlockHandle], *, exact: bool) -> None:
        """Call it just before a round is dealt. Newcomers wait until the present followers have joined."""
        rounds = self._rounds
        if newcomers and not rounds.followers:
            rounds.followers = list(newcomers)
            rounds.renumber()
            self._reached = self.waited_s = 0
            self._least = self._width = max(
                SMALL_BYTES / self._sources.trained_bytes(newcomers[0]), _NARROWEST
            )
        if not rounds.followers:
            return
        givers = rounds.members[:MOST_SOURCES]
        self._width = min(self._width, _WIDEST * len(givers))
        span, self._reached = (self._reached, self._reached + self._width), self._reached + self._width
        self._copy, self._sent_at, self._layouts = (
            self._sources.next_copy(rounds.followers),
            self._clock(),
            {},
        )
        for place, block in enumerate(rounds.members):  # All of them must round their anchors alike.
            block.send(m.GiveSlice(self._copy, span, place, len(givers), exact))
        for block in rounds.followers:
            for rank, worker in block.workers.items():
                worker.send(m.TakeSlice(self._copy, self._sources.addresses(givers, rank), exact))

    def note_laid_out(self, who: WorkerId, said: m.LaidOut) -> bool:
        """Lets the followers into the open round's exchange, once it is known that they fit it.

        Returns False if they do not: the members' script has frozen or thawed parameters since the slice.
        """
        rounds = self._rounds
        if not (rounds.followers and rounds.open and said.round == rounds.open[0].number):
            return True
        leader = rounds.members[0]
        workers = [(block.name, rank) for block in [leader, *rounds.followers] for rank in range(block.size)]
        if who in workers:
            self._layouts[who] = said.layout, self._clock()
        if len(self._layouts) < len(workers):
            return True
        layouts, self._layouts = self._layouts, {}
        for name, rank in workers[leader.size :]:
            if layouts[name, rank][0] != layouts[leader.name, rank if leader.sharded else 0][0]:
                self.give_up(rounds.followers)
                return False
        for block in rounds.followers:
            block.send(m.Exchange(rounds.linked, said.round))
        if not rounds.open[0].stage:
            seconds = [layouts[worker][1] - self._sent_at for worker in workers]
            self._pace(max(seconds[: leader.size]), max(seconds[leader.size :]))
        return True

    def _pace(self, training_s: float, slice_s: float) -> None:
        """Sizes the next slice so that it arrives just before the members have trained."""
        self.waited_s += max(0.0, slice_s - training_s)
        self._width = max(self._least, self._width * min(4.0, 0.8 * training_s / (slice_s or 1)))

    def drop(self) -> None:
        """The followers are newcomers again. The caller starts a new membership."""
        for block in self._rounds.followers:
            block.send(m.CancelCopy(self._copy))
        self._failures.update(self._rounds.followers)
        self._rounds.followers = []
