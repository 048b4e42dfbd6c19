"""Every worker carries its share of what its block sends, whatever the other blocks' sizes."""

import threading
from collections import Counter
from fractions import Fraction
from itertools import pairwise

import pytest
import torch
from torch import nn

from shoal.protocol.lanes import lanes_of
from shoal.protocol.messages import Exchanged, Membership, StintEnded
from shoal.trainers.coordinator_client import RemoteCoordinator
from shoal.trainers.sync import layout
from shoal.trainers.sync.gloo import GlooTransport
from shoal.trainers.sync.layout import VectorLayout
from tests.support import toy
from tests.support.threaded_job import run_in_threads

SHAPES = [(0, 3), (7, 3), (), (0,), (5,), (2, 3, 4), (3, 0), (1, 9)]


def test_each_workers_lanes_make_up_its_share():
    sizes = {"a": 2, "b": 3, "c": 8, "d": 1}
    lanes = lanes_of(Membership(1, sizes))
    assert all(one.stop == following.start for one, following in pairwise(lanes))
    for size in sizes.values():
        for rank in range(size):
            own = [lane for lane in lanes if lane.carrier(size) == rank]
            assert (own[0].start, own[-1].stop) == (Fraction(rank, size), Fraction(rank + 1, size))


@pytest.mark.parametrize("shapes", [SHAPES, [(0, 4)], []])
@pytest.mark.parametrize("shares", [1, 3, 100])
def test_pieces_cover_the_vector_once_in_whole_rows(monkeypatch, shapes, shares):
    monkeypatch.setattr(layout, "_BUCKET_BYTES", 40)
    dtypes = [torch.float32, torch.bfloat16, torch.bfloat16]
    parameters = [torch.zeros(shape, dtype=dtypes[index % 3]) for index, shape in enumerate(shapes)]
    laid = VectorLayout(nn.BatchNorm1d(2), parameters, torch.device("cpu"))
    sent_as = torch.zeros_like(laid.empty())
    for share in range(shares):
        for piece in laid.pieces(laid.cut(laid.whole, Fraction(share, shares), Fraction(share + 1, shares))):
            assert sum(shape.numel() for shape in piece.shapes) == len(sent_as[laid.past_head(piece.span)])
            for precision, runs in laid.by_precision(piece.span).items():
                for run in runs:
                    sent_as[run] += precision.itemsize
    own = [one.element_size() for one in parameters for _ in range(one.numel())]
    assert sent_as.tolist() == [4] * laid.head.stop + own


def wide():
    return toy.seeded(lambda: nn.Sequential(nn.Linear(5, 300), nn.Tanh(), nn.Linear(300, 2)).double())


@pytest.mark.slow
def test_workers_of_unequal_blocks_send_their_shares_and_train_as_one_process(tmp_path, monkeypatch):
    sent, real_send = Counter(), RemoteCoordinator.send

    def send(coordinator, message):
        if isinstance(message, Exchanged):
            sent[coordinator] += message.sent_bytes
        elif isinstance(message, StintEnded):
            sent[coordinator] += message.sent_bytes + message.exchanged.sent_bytes
        real_send(coordinator, message)

    monkeypatch.setattr(RemoteCoordinator, "send", send)
    monkeypatch.setattr(layout, "_FIRST_BUCKET_BYTES", 2000)
    job = run_in_threads(tmp_path, toy.script(30, 10, 1, model=wide), [3, 2], sync={})
    toy.assert_same(job.values, toy.plain_pytorch(30, 10, 1, model=wide))
    whole = 3 * sum(parameter.nbytes for parameter in wide().parameters())
    assert sorted(own / whole for own in sent.values()) == pytest.approx([1 / 3] * 3 + [1 / 2] * 2, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("sync", [{}, {"local_steps": 2}, {"local_steps": 2, "overlap": True}], ids=str)
def test_an_exchange_that_breaks_half_way_is_repeated_with_the_same_result(tmp_path, monkeypatch, sync):
    """The pieces that came before the break have already replaced the block's own."""
    monkeypatch.setattr(layout, "_BUCKET_BYTES", 2000)

    def run(name):
        (tmp_path / name).mkdir()
        return run_in_threads(tmp_path / name, toy.script(40, 8, 1, model=wide), [2, 1], sync=sync).values

    expected, calls, real_sum, broken = run("whole"), Counter(), GlooTransport.all_reduce, threading.Event()

    def all_reduce(transport, tensor):
        real_sum(transport, tensor)
        calls[transport] += 1
        if calls[transport] == 8 and not broken.is_set():
            broken.set()
            raise ConnectionResetError

    monkeypatch.setattr(GlooTransport, "all_reduce", all_reduce)
    toy.assert_same(run("broken"), expected[0])
    assert broken.is_set()
