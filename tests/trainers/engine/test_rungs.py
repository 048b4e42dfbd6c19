"""A trial at a rung of its search."""

from dataclasses import replace

from shoal.service.coordinator.control import Rung
from shoal.service.coordinator.metrics import rungs
from shoal.trainers import Loop
from tests.support import toy
from tests.support.threaded_job import ThreadedJob


def train(*_):
    model = toy.network()
    loop = Loop(model, toy.OPTIMIZERS["sgd"](model.parameters()), toy.dataset(8), batch_size=4, epochs=6)
    for epoch in loop.epochs():
        for batch in loop.batches():
            loop.step(toy.loss(model, batch))
        loop.report(score=epoch)


def test_it_waits_for_each_verdict_and_stops_at_the_rung(tmp_path, monkeypatch):
    monkeypatch.setattr(rungs, "_PATIENCE_S", 3600)
    with ThreadedJob(tmp_path, train) as job:
        job.desired = replace(job.desired, rung=Rung("score", 1, in_epochs=True))
        job.status()
        job.add()
        job.until(lambda _: job.curve("score"))
        assert job.status().training.samples == 8
        job.desired = replace(job.desired, rung=Rung("score", 20, in_epochs=False))
        job.until(lambda _: len(job.curve("score")) == 3)
        job.desired = replace(job.desired, stop="it was not among the best")
        job.results()
    assert job.last.training.samples == 24


def test_it_trains_on_when_no_verdict_comes(tmp_path, monkeypatch):
    monkeypatch.setattr(rungs, "_PATIENCE_S", 0.01)
    with ThreadedJob(tmp_path, train) as job:
        job.desired = replace(job.desired, rung=Rung("score", 1, in_epochs=True))
        job.status()
        job.add()
        job.results()
    assert job.last.training.samples == 48
