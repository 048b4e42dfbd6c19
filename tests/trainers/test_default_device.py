"""A script may make its GPU torch's default device. Here `meta` stands in, on which nothing can be read."""

import pytest
import torch

from shoal.trainers import Loop
from tests.support import toy
from tests.support.forked_job import ForkedJob, keep
from tests.support.gate import Gate

pytestmark = pytest.mark.slow


def train(gate):
    model, data = toy.network(batch_norm=True), toy.dataset(48)
    optimizer = toy.OPTIMIZERS["sgd"](model.parameters())
    torch.set_default_device("meta")
    loop = Loop(model, optimizer, data, batch_size=12, epochs=2)
    for _ in loop.epochs():
        for batch in loop.batches():
            gate.wait(loop)
            loop.step(toy.loss(model, batch))
    keep(loop, model.state_dict())


def test_joining_averaging_and_saving_make_nothing_on_the_scripts_default_device(tmp_path):
    gate, sync = Gate(12), {"local_steps": 2, "warmup": 0.4, "compression": "powersgd", "rank": 1}
    with ForkedJob(tmp_path, train, gate, sync=sync) as job:
        job.join(1)
        job.until(lambda _: gate.reached)
        job.until_block(job.add(2), "ready")
        gate.move_to()
        assert (status := job.finish()).outcome == "succeeded", status.error

    assert [len(job.of_kind(kind)) for kind in ("joined", "lost", "storage", "differed")] == [1, 0, 0, 0]
    assert all(one.isfinite().all() for one in job.result().values())
