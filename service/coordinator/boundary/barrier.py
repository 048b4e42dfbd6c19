"""A wait for every worker to settle, which also shows where their states differ."""

from shoal.protocol.messages import Comparison
from shoal.service.coordinator.block import BlockHandle, WorkerId


class SettleBarrier:
    def __init__(self, members: list[BlockHandle], compared: Comparison) -> None:
        self.compared = compared
        self.following: set[str] = set()
        """The parts that rightly differ, because they follow each worker's own weights."""
        self._sharded = any(block.sharded for block in members)
        self._digests: dict[WorkerId, dict[str, str] | None] = {
            (block.name, rank): None for block in members for rank in range(block.size)
        }

    @property
    def passed(self) -> bool:
        return None not in self._digests.values()

    def arrive(self, who: WorkerId, digests: dict[str, str], following: list[str]) -> None:
        self._digests[who] = digests
        self.following.update(following)

    def remove(self, block: BlockHandle) -> None:
        self._digests = {who: digests for who, digests in self._digests.items() if who[0] != block.name}

    def differing(self) -> set[str]:
        """The leader's parts that some other worker does not have as it does.

        In sharded blocks, each worker of the leader's block leads those of its own rank.
        """
        leaders: dict[int, dict[str, str]] = {}
        parts: set[str] = set()
        for (_, rank), digests in self._digests.items():
            leading = leaders.setdefault(rank if self._sharded else 0, digests or {})
            parts.update(part for part in leading if digests and digests.get(part) != leading[part])
        return parts
