"""A wait for every worker to settle, which also shows where their states differ."""

from shoal.protocol.messages import Comparison
from shoal.service.coordinator.block import BlockHandle, WorkerId


class SettleBarrier:
    def __init__(self, members: list[BlockHandle], compared: Comparison) -> None:
        self.compared = compared
        self.following: set[str] = set()
        """The parts that rightly differ, because they follow each worker's own weights."""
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
        """The leader's parts that some other worker does not have as it does."""
        leaders, *others = (digests or {} for digests in self._digests.values())
        return {
            part for part in leaders if any(other.get(part) != leaders[part] for other in others if other)
        }
