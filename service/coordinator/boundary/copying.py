"""Copies the leader's state to newcomers, which makes members of them, and to members that differ from it."""

from shoal.protocol import messages as m
from shoal.service.coordinator.block import BlockHandle
from shoal.service.coordinator.events import EventRecorder
from shoal.service.coordinator.outbox import Clock
from shoal.service.coordinator.rounds.transaction import Rounds
from shoal.service.coordinator.state import TrainingState
from shoal.text import counted


class StateCopying:
    def __init__(self, rounds: Rounds, events: EventRecorder, clock: Clock) -> None:
        self._rounds, self._events, self._clock = rounds, events, clock
        self._since = 0.0
        """When the job stopped training for the copy."""
        self._awaited: set[str] = set()
        self.newcomers: list[BlockHandle] = []

    @property
    def done(self) -> bool:
        return not self._awaited

    def admit(self, newcomers: list[BlockHandle], since: float) -> None:
        rounds = self._rounds
        rounds.renumber(newcomers)
        self._since, self._awaited, self.newcomers = since, set(rounds.membership.blocks), newcomers
        for block in rounds.members + newcomers:
            block.send(m.CopyState(rounds.membership, [newcomer.name for newcomer in newcomers]))

    def copy_differing_parts(self, parts: set[str]) -> None:
        names = [block.name for block in self._rounds.members]
        self._since, self._awaited, self.newcomers = self._clock(), set(names), []
        self._rounds.broadcast(m.CopyState(self._rounds.membership, names[1:], sorted(parts)))

    def note_copied(self, block: BlockHandle) -> None:
        self._awaited.discard(block.name)

    def finish(self, state: TrainingState, compared: m.Comparison) -> None:
        """Has the receivers use what came from the leader."""
        rounds, waited_s = self._rounds, self._clock() - self._since
        if state.differing:
            rounds.broadcast(m.LoadState(sorted(state.differing)))
            state.settle(compared, set())
        for block in self.newcomers:
            block.send(m.LoadState())
            rounds.members.append(block)
            state.unsettle()
            workers = counted(sum(member.size for member in rounds.members), "worker")
            self._events.add("joined", f"Block {block.name} joined: now {workers}", waited_s)
