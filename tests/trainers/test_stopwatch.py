import math
import threading
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode

from shoal.protocol.messages import StintEnded, Trained
from shoal.trainers import stopwatch
from shoal.trainers.coordinator_client import RemoteCoordinator
from shoal.trainers.engine import assembly
from tests.support.scenes import linear_loop
from tests.support.threaded_job import run_in_threads


def test_time_is_counted_from_when_it_was_made_and_not_from_the_machines_start(monkeypatch):
    readings = iter([2000, 2003, 2004])
    monkeypatch.setattr(stopwatch, "time", type("Clock", (), {"monotonic": lambda: next(readings)}))
    watch = stopwatch.Stopwatch()
    watch.rename("resize")
    watch.switch("compute")
    assert watch.take() == {"resize": 3, "compute": 1}


class Device(TorchFunctionMode):
    """A GPU that does nothing until it is waited for, and has a clock that only its work moves."""

    def __init__(self):
        super().__init__()
        self.launched_s = self.done_s = 0.0

    def __torch_function__(self, function, _types, arguments=(), keywords=None):
        if function.__name__ in ("item", "tolist", "__float__"):
            self.done_s = self.launched_s
        return function(*arguments, **keywords or {})

    def record_event(self, event):
        event.at = self.launched_s
        event.query = lambda: event.at <= self.done_s
        event.elapsed_time = lambda end: 1000 * (end.at - event.at) if end.query() else math.nan
        return event


@pytest.mark.slow
@pytest.mark.parametrize("sync", [{}, {"local_steps": 2, "block_rounds": 2}], ids=["exact", "local"])
def test_a_gpus_work_is_charged_to_the_step_that_launched_it(tmp_path, monkeypatch, sync):
    own, reports, real_send = threading.local(), [], RemoteCoordinator.send
    cuda = SimpleNamespace(current_stream=lambda _: own.device, Event=lambda enable_timing: SimpleNamespace())

    def send(coordinator, message):
        works = [message.before, message.work] if isinstance(message, StintEnded) else [message]
        reports.extend(work for work in works if isinstance(work, Trained) and work.samples)
        real_send(coordinator, message)

    def train(*_):
        with Device() as own.device:
            model, loop = linear_loop(torch.ones(32, 4), batch_size=4, epochs=1)
            for _ in loop.epochs():
                for batch in loop.batches():
                    own.device.launched_s += 0.5
                    loop.step(model(batch).mean())
        return True

    monkeypatch.setattr(stopwatch, "cuda", cuda)
    monkeypatch.setattr(assembly, "Stopwatch", lambda _: stopwatch.Stopwatch(torch.device("cuda")))
    monkeypatch.setattr(RemoteCoordinator, "send", send)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    run_in_threads(tmp_path, train, [2], sync=sync)
    assert sum(work.samples for work in reports) == 32
    for work in reports:  # A worker has two samples in each step.
        assert {name: s for name, s in work.seconds.items() if s} == {"compute": 0.5 * work.samples / 2}
