"""Shares the parts of an evaluation among the workers that ask for it, between two epochs.

The coordinator does not read the results, which may be of any size. It passes them on in turns: each worker
sends one piece, and all get those pieces with the next order. So it never holds more than one turn's.
"""

from collections import Counter

from shoal.protocol import messages as m
from shoal.protocol.progress import Span
from shoal.protocol.spans import share
from shoal.service.coordinator.block import BlockHandle, WorkerHandle, WorkerId

_LARGEST_ORDER_BYTES = 4 << 20
"""Of the pieces in one order, which must fit in a line."""
_LARGEST_TURN_BYTES = 32 << 20
"""Of the pieces in the orders to all workers, which wait in the coordinator's memory to be sent."""


class _Evaluation:
    def __init__(self, parts: int, workers: dict[WorkerId, WorkerHandle]) -> None:
        self._workers = workers
        # A worker that has nobody to share with is dealt nothing, and so keeps its results to itself.
        self._undealt: list[Span] = [(0, parts)] if parts and len(workers) > 1 else []
        self._owed: dict[WorkerId, Span] = {}
        """The parts that a worker has been dealt, until the last piece of their result has come."""
        self._awaited: set[WorkerId] = set()
        self._pieces: list[m.ResultPiece] = []
        order_bytes = min(_LARGEST_ORDER_BYTES, _LARGEST_TURN_BYTES // len(workers))
        self._piece_bytes = max(order_bytes // len(workers), 1024)

    def note_answer(self, who: WorkerId, piece: m.ResultPiece | None) -> None:
        self._awaited.remove(who)
        if piece:
            self._pieces.append(piece)
            if piece.last:
                del self._owed[who]

    def remove(self, who: WorkerId) -> None:
        self._workers.pop(who, None)
        self._awaited.discard(who)
        if who in self._owed:
            self._undealt.append(self._owed.pop(who))

    def advance(self) -> bool:
        """Begins the next turn, if all have answered. Returns whether the evaluation is over."""
        if self._awaited:
            return False
        pieces, self._pieces = self._pieces, []
        if not (self._workers and (self._owed or self._undealt)):
            for worker in self._workers.values():
                worker.send(m.Evaluated(pieces))
            return True
        dealt = self._deal()
        self._owed |= dealt
        self._awaited = set(self._workers)
        for who, worker in self._workers.items():
            worker.send(m.Score(dealt.get(who), self._piece_bytes, pieces))
        return False

    def _deal(self) -> dict[WorkerId, Span]:
        idle = [who for who in self._workers if who not in self._owed]
        if not (idle and self._undealt):
            return {}
        shares = share([self._undealt.pop()], len(idle))
        return {who: spans[0] for who, spans in zip(idle, shares, strict=True) if spans}


class SharedEvaluations:
    """An evaluation begins once each worker has asked for one or closed the epoch, so none can hang."""

    def __init__(self, members: list[BlockHandle]) -> None:
        firsts = [(block, ranks[0]) for block in members for ranks in block.replicas]
        self._present = {(block.name, rank): block.workers[rank] for block, rank in firsts}
        """A replica's first worker speaks for all of it."""
        self._asking: dict[WorkerId, m.Evaluate] = {}
        self._running: _Evaluation | None = None

    def ask(self, who: WorkerId, request: m.Evaluate) -> None:
        self._asking[who] = request
        self._advance()

    def note_scores(self, who: WorkerId, scored: m.Scored) -> None:
        assert self._running is not None
        self._running.note_answer(who, scored.piece)
        self._advance()

    def leave(self, *workers: WorkerId) -> None:
        """Removes workers that have closed the epoch or are lost. The others score what they still owed."""
        for who in workers:
            self._present.pop(who, None)
            self._asking.pop(who, None)
            if self._running:
                self._running.remove(who)
        self._advance()

    def _advance(self) -> None:
        if self._running and self._running.advance():
            self._running = None
        if self._running is None and self._asking and self._asking.keys() == self._present.keys():
            # One that only some ask for goes first: those may then ask for what the rest are waiting for.
            request, _ = Counter(self._asking.values()).most_common()[-1]
            participants = sorted(who for who, asked in self._asking.items() if asked == request)
            self._asking = {who: asked for who, asked in self._asking.items() if asked != request}
            self._running = _Evaluation(request.parts, {who: self._present[who] for who in participants})
            self._advance()
