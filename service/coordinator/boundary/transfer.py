"""Brings the job's state to blocks: from storage, or from the leader."""

from dataclasses import dataclass, field

from shoal.protocol import messages as m
from shoal.service.coordinator.block import BlockHandle
from shoal.service.coordinator.events import EventRecorder
from shoal.service.coordinator.rounds.transaction import Rounds
from shoal.text import counted


@dataclass
class StateTransfer:
    """State that is on its way to blocks. It has arrived when no block is awaited."""

    since: float
    """When the job stopped training for it."""
    awaited: set[str] = field(default_factory=set)
    newcomers: list[BlockHandle] = field(default_factory=list)
    parts: list[str] = field(default_factory=list)
    """The parts of the state that members take from the leader, because theirs differ."""

    @classmethod
    def from_storage(cls, blocks: list[BlockHandle], order: m.Restore, since: float) -> "StateTransfer":
        for block in blocks:
            block.send(order)
        return cls(since, {block.name for block in blocks})

    @classmethod
    def to_newcomers(cls, rounds: Rounds, newcomers: list[BlockHandle], since: float) -> "StateTransfer":
        blocks = rounds.members + newcomers
        rounds.renumber(newcomers)
        for block in blocks:
            block.send(m.CopyState(rounds.membership, [newcomer.name for newcomer in newcomers], None))
        return cls(since, {block.name for block in blocks}, newcomers)

    @classmethod
    def to_members(cls, rounds: Rounds, parts: list[str], since: float) -> "StateTransfer":
        names = [block.name for block in rounds.members]
        rounds.broadcast(m.CopyState(rounds.membership, names[1:], parts))
        return cls(since, set(names), parts=parts)

    def complete(self, rounds: Rounds, events: EventRecorder, now: float) -> None:
        """Has the receivers use what came from the leader, which makes members of the newcomers."""
        if self.parts:
            rounds.broadcast(m.LoadState(self.parts))
        for block in self.newcomers:
            block.send(m.LoadState())
            rounds.members.append(block)
            workers = counted(sum(member.size for member in rounds.members), "worker")
            events.add("joined", f"Block {block.name} joined: now {workers}", now - self.since)
