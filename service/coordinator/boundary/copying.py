"""Copies the leader's state to newcomers, which makes members of them, and to members that differ from it.

The job stands still meanwhile. Only what differs travels, which for a newcomer that has followed is little.
"""

from shoal.protocol import messages as m
from shoal.service.coordinator.block import BlockHandle, WorkerId
from shoal.service.coordinator.boundary.following import Following
from shoal.service.coordinator.boundary.sources import MOST_SOURCES, Sources
from shoal.service.coordinator.events import EventRecorder
from shoal.service.coordinator.outbox import Clock
from shoal.service.coordinator.rounds.transaction import Rounds
from shoal.service.coordinator.state import TrainingState
from shoal.text import counted


class StateCopying:
    """Copies are numbered, and what is said about any but the latest is ignored."""

    def __init__(self, rounds: Rounds, events: EventRecorder, clock: Clock) -> None:
        self._rounds, self._events, self._clock = rounds, events, clock
        self._sources = Sources()
        self.following = Following(rounds, self._sources, clock)
        self._copy = 0
        self._since = 0.0
        """When the job stopped training for the copy."""
        self._takers: list[BlockHandle] = []
        self._awaited: set[WorkerId] = set()
        self._parts: list[str] | None = None

    @property
    def done(self) -> bool:
        return not self._awaited

    @property
    def stranded(self) -> list[BlockHandle]:
        """With no members left, a job may start afresh, which a block that is partly overwritten cannot."""
        return [] if self._rounds.members else sorted(self._sources.overwritten, key=lambda block: block.name)

    def admit(self, newcomers: list[BlockHandle], since: float, *, exact: bool) -> None:
        # Their scripts may now enter the epoch, so a copy that fails must be repeated at this very boundary.
        self.following.give_up(newcomers)
        waited_s = self.following.waited_s if self._rounds.followers else 0
        self._begin(self._rounds.members, newcomers, since - waited_s, None, exact=exact)

    def copy_differing_parts(self, parts: set[str]) -> None:
        leader, *others = self._rounds.members
        self._begin([leader], others, self._clock(), sorted(parts), exact=True)

    def _begin(
        self,
        givers: list[BlockHandle],
        takers: list[BlockHandle],
        since: float,
        parts: list[str] | None,
        *,
        exact: bool,
    ) -> None:
        self._copy = self._sources.next_copy(takers)
        self._takers, self._parts, self._since = list(takers), parts, since
        self._awaited = {(block.name, rank) for block in takers for rank in range(block.size)}
        membership = self._rounds.membership
        for block in givers:
            block.send(m.GiveState(membership, self._copy, parts))
        leader, *others = givers
        for place, block in enumerate(takers):
            # If there are many givers, each taker has others besides the leader.
            first = place * (MOST_SOURCES - 1) % (len(others) or 1)
            chosen = [leader, *others[first:], *others[:first]][:MOST_SOURCES]
            for rank, worker in block.workers.items():
                sources = self._sources.addresses(chosen, rank)
                worker.send(m.TakeState(membership, self._copy, sources, parts, exact))

    def note_listening(self, block: BlockHandle, rank: int, message: m.Listening) -> None:
        self._sources.note_listening((block.name, rank), message)
        block.workers[rank].send(
            m.Prepare(self._sources.addresses(self._rounds.members[:MOST_SOURCES], rank))
        )

    def note_taken(self, who: WorkerId, copy: int) -> None:
        if copy == self._copy:
            self._awaited.discard(who)

    def is_current(self, copy: int) -> bool:
        return (copy == self._copy and bool(self._awaited)) or self.following.is_current(copy)

    def waits_for(self, block: BlockHandle) -> bool:
        """Whether it is a newcomer that holds up the members, or has begun to join and will again."""
        return block not in self._rounds.members and block in self._sources.overwritten

    def forget(self, block: BlockHandle) -> None:
        if block in self._takers:
            self._takers.remove(block)
            block.send(m.CancelCopy(self._copy))
        self._awaited = {who for who in self._awaited if who[0] != block.name}
        self._sources.overwritten.discard(block)

    def cancel(self) -> None:
        """Pieces that have arrived in a newcomer's own tensors need not come again."""
        for block in self._takers:
            block.send(m.CancelCopy(self._copy))
        self._takers, self._awaited = [], set()

    def finish(self, state: TrainingState, compared: m.Comparison) -> None:
        rounds, waited_s = self._rounds, self._clock() - self._since
        takers, self._takers = self._takers, []
        if self._parts is not None:
            rounds.broadcast(m.LoadParts(self._parts))
            state.settle(compared, set())
            return
        workers = rounds.membership.workers
        for block in takers:
            workers += block.size
            message = f"Block {block.name} joined: now {counted(workers, 'worker')}"
            self._events.add("joined", message, waited_s)
        if takers:
            rounds.admit(takers)
            state.unsettle()
