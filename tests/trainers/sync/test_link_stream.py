"""The order of calls on CUDA streams and on a block's NCCL group, which here only take notes."""

import threading
from collections import defaultdict
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from shoal.trainers.sync import block_group, exchange, link_stream
from shoal.trainers.sync.gloo import GlooTransport
from tests.support import toy
from tests.support.threaded_job import run_in_threads


@pytest.mark.slow
def test_the_link_reads_on_its_own_stream_only_what_its_producer_has_finished(tmp_path, monkeypatch):
    own, notes, real_sum = threading.local(), defaultdict(list), GlooTransport.all_reduce

    class Stream:
        device = 0

        def __init__(self, _device=None, priority=0):
            self.name = "link" if priority else "script's"

        def record_event(self, _event=None):
            return SimpleNamespace(of=self.name, synchronize=lambda: notes[self].append("drained"))

        def wait_event(self, event):
            notes[self].append(f"follows the {event.of}")

    @contextmanager
    def use(stream):
        own.stream = stream
        yield

    def all_reduce(transport, tensor):
        notes[own.stream].append("sum")
        real_sum(transport, tensor)

    cuda = SimpleNamespace(Stream=Stream, Event=dict, stream=use, current_stream=Stream, set_device=id)
    monkeypatch.setattr(link_stream, "cuda", cuda)
    monkeypatch.setattr(exchange, "LinkStream", lambda _: link_stream.LinkStream(torch.device("cuda", 0)))
    monkeypatch.setattr(GlooTransport, "all_reduce", all_reduce)
    run_in_threads(tmp_path, toy.script(16, 8, 1), [1, 1], sync={})
    step = ["follows the script's", "drained", "sum", "drained"]
    assert [(stream.name, calls) for stream, calls in notes.items()] == [("link", 2 * step)] * 2


def test_a_blocks_nccl_group_has_finished_a_collective_when_it_is_connected(tmp_path, monkeypatch):
    calls = []
    group = SimpleNamespace(allreduce=lambda _: SimpleNamespace(wait=lambda: calls.append("summed")))
    cuda = SimpleNamespace(synchronize=lambda _: calls.append("finished"))
    monkeypatch.setattr(block_group.dist, "ProcessGroupNCCL", lambda *_: group, raising=False)
    monkeypatch.setattr(block_group, "torch", SimpleNamespace(zeros=lambda *_, device: None, cuda=cuda))
    monkeypatch.setattr(block_group, "gloo_group", lambda *_: None)
    settings = SimpleNamespace(block="b", rank=0, size=2, sharded=False, block_dir=tmp_path)
    block_group.BlockGroup(torch.device("cuda", 0), settings).connect("127.0.0.1")
    assert calls == ["summed", "finished"]
