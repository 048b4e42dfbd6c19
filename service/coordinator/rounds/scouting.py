"""Has workers read a stream ahead, until the ledger knows that a round's samples exist."""

from shoal.protocol import messages as m
from shoal.protocol.ledger import Ledger
from shoal.protocol.progress import Span
from shoal.service.coordinator.block import BlockHandle, WorkerId


class Scouting:
    def __init__(self) -> None:
        self._asked: dict[WorkerId, list[Span]] = {}

    def ready(
        self,
        ledger: Ledger,
        steps: int,
        batch_size: int,
        members: list[BlockHandle],
        membership: m.Membership,
    ) -> bool:
        """Whether these steps can be dealt. If not, the members have been sent to scout."""
        replicas = [(block, ranks) for block in members for ranks in block.replicas]
        if not (parts := ledger.prepare(steps, batch_size, len(replicas))):
            return not ledger.failure
        still_open = ledger.open_segments
        for (block, ranks), spans in zip(replicas, parts, strict=True):
            order = m.Scout(membership, ledger.epoch, ledger.position, spans, still_open)
            for rank in ranks:
                self._asked[block.name, rank] = spans
                block.workers[rank].send(order)
        return False

    def note_answer(self, ledger: Ledger, who: WorkerId, answer: m.Scouted) -> None:
        ledger.note_scouted(self._asked.pop(who), answer.reached)

    @property
    def waiting(self) -> bool:
        return bool(self._asked)

    def forget(self, block: BlockHandle) -> None:
        self._asked = {who: spans for who, spans in self._asked.items() if who[0] != block.name}
