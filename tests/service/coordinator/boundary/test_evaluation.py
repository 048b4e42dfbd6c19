import pytest

from shoal.protocol import messages as m
from shoal.protocol.channel import MAX_LINE_BYTES
from shoal.service.coordinator.block import BlockHandle, WorkerHandle
from shoal.service.coordinator.boundary.evaluation import SharedEvaluations


def begin(names, parts):
    sent = {name: [] for name in names}
    evaluations = SharedEvaluations(
        [BlockHandle(name, 1, {0: WorkerHandle(0, own.append, None)}) for name, own in sent.items()]
    )
    for name in sent:
        evaluations.ask((name, 0), m.Evaluate("score", parts))
    return evaluations, sent


def test_a_lost_workers_samples_go_to_the_others():
    evaluations, sent = begin("abc", 10)
    evaluations.note_scores(("b", 0), m.Scored(m.ResultPiece(sent["b"][-1].span, 0, "", last=False)))
    evaluations.leave(("b", 0))
    while not isinstance(sent["a"][-1], m.Evaluated):
        for name, order in [(name, sent[name][-1]) for name in "ac"]:
            evaluations.note_scores((name, 0), m.Scored(m.ResultPiece(order.span, 0, "", last=True)))
    for name in "ac":
        spans = sorted(piece.span for order in sent[name] for piece in order.pieces if piece.last)
        assert [part for span in spans for part in range(*span)] == list(range(10))


@pytest.mark.parametrize("workers", [2, 16, 128])
def test_a_turn_fits_in_a_line_and_in_the_coordinators_memory(workers):
    _, sent = begin(map(str, range(workers)), 1000)
    line = sum(order.piece_bytes * 4 / 3 for (order,) in sent.values())
    assert line < MAX_LINE_BYTES / 2
    assert line * workers < 50e6
