"""The link's use of CUDA streams, as the order of its calls on streams that only take notes."""

import threading
from collections import defaultdict
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from shoal.trainers.sync import exchange, link_stream
from shoal.trainers.sync.gloo import GlooTransport
from tests.support import toy
from tests.support.threaded_job import run_in_threads


@pytest.mark.slow
def test_the_link_reads_on_its_own_stream_only_what_its_producer_has_finished(tmp_path, monkeypatch):
    own, notes, real_sum = threading.local(), defaultdict(list), GlooTransport.all_reduce

    class Stream:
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
