"""Where each worker's state can be fetched, and which blocks have been sent any."""

from shoal.protocol import messages as m
from shoal.service.coordinator.block import BlockHandle, WorkerId

MOST_SOURCES = 8


class Sources:
    def __init__(self) -> None:
        self._listening: dict[WorkerId, m.Listening] = {}
        self._copies = 0
        self.overwritten: set[BlockHandle] = set()
        """The blocks that have been told to take state, and so may no longer have their initial one."""

    def note_listening(self, who: WorkerId, message: m.Listening) -> None:
        self._listening[who] = message

    def addresses(self, givers: list[BlockHandle], rank: int) -> list[str]:
        """For a taker of this rank. In a sharded job each rank has a state of its own."""
        return [self._listening[block.name, rank if block.sharded else 0].address for block in givers]

    def trained_bytes(self, block: BlockHandle) -> int:
        """The most that one of its workers holds."""
        ranks = range(block.size if block.sharded else 1)
        return max(self._listening[block.name, rank].trained_bytes for rank in ranks)

    def next_copy(self, takers: list[BlockHandle]) -> int:
        self._copies += 1
        self.overwritten.update(takers)
        return self._copies
