"""Shares the samples of an evaluation among the workers that ask for it, between two epochs."""

from collections import Counter, deque
from dataclasses import dataclass, field

from shoal.protocol import messages as m
from shoal.protocol.ledger import share
from shoal.protocol.progress import Span
from shoal.service.coordinator.block import BlockHandle, WorkerId


@dataclass
class _Evaluation:
    size: int
    owed: dict[WorkerId, deque[list[Span]]]
    """For each worker that takes part, the samples that it has been sent and has not scored."""
    sums: Counter[str] = field(default_factory=Counter)


class SharedEvaluations:
    """An evaluation begins once each worker has asked for one or closed the epoch, so none can hang."""

    def __init__(self, members: list[BlockHandle]) -> None:
        self._present = {(block.name, rank): one for block in members for rank, one in block.workers.items()}
        self._asking: dict[WorkerId, m.Evaluate] = {}
        self._running: _Evaluation | None = None

    def ask(self, who: WorkerId, request: m.Evaluate) -> None:
        self._asking[who] = request
        self._advance()

    def note_scores(self, who: WorkerId, scored: m.Scored) -> None:
        assert self._running is not None
        self._running.owed[who].popleft()
        self._running.sums.update(scored.sums)
        self._advance()

    def leave(self, *workers: WorkerId) -> None:
        """Removes workers that have closed the epoch or are lost. The others score what they still owed."""
        orphans: list[Span] = []
        for who in workers:
            self._present.pop(who, None)
            self._asking.pop(who, None)
            if self._running:
                orphans += [span for spans in self._running.owed.pop(who, ()) for span in spans]
        if self._running and self._running.owed:
            self._deal(self._running, orphans)
        self._advance()

    def _advance(self) -> None:
        if (ended := self._running) and not any(ended.owed.values()):
            self._running = None
            means = m.Evaluated({name: total / ended.size for name, total in ended.sums.items()})
            for who in ended.owed:
                self._present[who].send(means)
        if self._running is None and self._asking and self._asking.keys() == self._present.keys():
            # One that only some ask for goes first: those may then ask for what the rest are waiting for.
            request, _ = Counter(self._asking.values()).most_common()[-1]
            participants = sorted(who for who, asked in self._asking.items() if asked == request)
            self._asking = {who: asked for who, asked in self._asking.items() if asked != request}
            self._running = _Evaluation(request.size, {who: deque() for who in participants})
            self._deal(self._running, [(0, request.size)])

    def _deal(self, evaluation: _Evaluation, spans: list[Span]) -> None:
        parts = share(spans, len(evaluation.owed))
        for (who, owed), part in zip(evaluation.owed.items(), parts, strict=True):
            if part:
                owed.append(part)
                self._present[who].send(m.Score(part))
