"""Copies the leader's state to newcomers, which makes members of them, and to members that differ from it."""

from shoal.protocol import messages as m
from shoal.service.coordinator.block import BlockHandle, WorkerId
from shoal.service.coordinator.events import EventRecorder
from shoal.service.coordinator.outbox import Clock
from shoal.service.coordinator.rounds.transaction import Rounds
from shoal.service.coordinator.state import TrainingState
from shoal.text import counted

_MOST_SOURCES = 8


class StateCopying:
    """Copies are numbered, and what is said about any but the latest is ignored."""

    def __init__(self, rounds: Rounds, events: EventRecorder, clock: Clock) -> None:
        self._rounds, self._events, self._clock = rounds, events, clock
        self._addresses: dict[WorkerId, str] = {}
        self._copy = 0
        self._since = 0.0
        """When the job stopped training for the copy."""
        self._takers: list[BlockHandle] = []
        self._awaited: set[WorkerId] = set()
        self._parts: list[str] | None = None
        self._overwritten: list[BlockHandle] = []
        """The newcomers that have begun to take state, and so no longer have their scripts' initial one."""

    @property
    def done(self) -> bool:
        return not self._awaited

    @property
    def stranded(self) -> list[BlockHandle]:
        """With no members left, a job may start afresh, which a block that is partly overwritten cannot."""
        return [] if self._rounds.members else self._overwritten

    def admit(self, newcomers: list[BlockHandle], since: float) -> None:
        self._overwritten += [block for block in newcomers if block not in self._overwritten]
        self._begin(self._rounds.members, newcomers, None, since)

    def copy_differing_parts(self, parts: set[str]) -> None:
        leader, *others = self._rounds.members
        self._begin([leader], others, sorted(parts), self._clock())

    def _begin(
        self, givers: list[BlockHandle], takers: list[BlockHandle], parts: list[str] | None, since: float
    ) -> None:
        self._copy += 1
        self._takers, self._parts, self._since = list(takers), parts, since
        self._awaited = {(block.name, rank) for block in takers for rank in range(block.size)}
        membership = self._rounds.membership
        for block in givers:
            block.send(m.GiveState(membership, self._copy, parts))
        for place, block in enumerate(takers):
            for rank, worker in block.workers.items():
                worker.send(m.TakeState(membership, self._copy, self._sources(givers, place, rank), parts))

    def _sources(self, givers: list[BlockHandle], place: int, rank: int) -> list[str]:
        """The leader, and then other givers, which differ from one taker to the next if there are many."""
        leader, *others = givers
        first = place * (_MOST_SOURCES - 1) % (len(others) or 1)
        chosen = [leader, *others[first:], *others[:first]][:_MOST_SOURCES]
        return [self._addresses[block.name, rank if block.sharded else 0] for block in chosen]

    def note_listening(self, who: WorkerId, address: str) -> None:
        self._addresses[who] = address

    def note_taken(self, who: WorkerId, copy: int) -> None:
        if copy == self._copy:
            self._awaited.discard(who)

    def is_current(self, copy: int) -> bool:
        return copy == self._copy and bool(self._awaited)

    def forget(self, block: BlockHandle) -> None:
        self._takers = [taker for taker in self._takers if taker is not block]
        self._awaited = {who for who in self._awaited if who[0] != block.name}
        self._overwritten = [newcomer for newcomer in self._overwritten if newcomer is not block]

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
        for block in takers:
            self._overwritten.remove(block)
            rounds.members.append(block)
            state.unsettle()
            workers = counted(sum(member.size for member in rounds.members), "worker")
            self._events.add("joined", f"Block {block.name} joined: now {workers}", waited_s)
        if takers:
            rounds.renumber()
