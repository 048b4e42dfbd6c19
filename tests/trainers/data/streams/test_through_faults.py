"""Real workers with loader processes, whose weights record which samples were committed."""

import psutil
import pytest
import torch

from shoal.trainers import Loop, Shards
from tests.support.forked_job import ForkedJob, keep
from tests.support.gate import Gate
from tests.support.processes import is_gone, wait_until

pytestmark = pytest.mark.slow

LENGTHS = [90, 0, 150, 41, 7, 120, 64, 128]


def read(shard):
    first = sum(LENGTHS[:shard])
    for number in range(first, first + LENGTHS[shard]):
        yield number, 1 + torch.rand(())


def train(gate):
    torch.manual_seed(0)
    model = torch.nn.ParameterList([torch.zeros(sum(LENGTHS))])
    shards = Shards(range(len(LENGTHS)), read, buffer=16, interleave=3)
    loop = Loop(
        model, torch.optim.SGD(model.parameters(), 12), shards, batch_size=12, epochs=1, loader_workers=2
    )
    for _ in loop.epochs():
        for numbers, draws in loop.batches():
            gate.wait(loop)
            loop.step(-(model[0][numbers] * draws).mean())
    keep(loop, model[0].detach())


def test_each_sample_is_committed_once_with_the_same_random_numbers_through_joins_and_a_kill(tmp_path):
    gate, spec = Gate(0), {"sync": {"local_steps": 1}, "workers": {"min": 1, "max": 3}}
    with ForkedJob(tmp_path / "disturbed", train, gate, **spec) as job:
        leader = job.add()
        for position in (120, 300):
            job.until(lambda _: gate.reached)
            job.until_block(job.add(), "ready")
            gate.move_to(position)
        job.until(lambda _: gate.reached)
        loaders = psutil.Process(job.processes[leader][0].pid).children()
        job.processes[leader][0].kill()
        job.until_block(leader, "ended")
        gate.move_to()
        assert job.finish().outcome == "succeeded"
    assert len(job.of_kind("joined")) == 2
    wait_until(lambda: loaders and all(is_gone(loader.pid) for loader in loaders))

    with ForkedJob(tmp_path / "undisturbed", train, gate, **spec) as undisturbed:
        undisturbed.add()
        undisturbed.finish()
    assert ((job.result() >= 1) & (job.result() <= 2)).all()
    torch.testing.assert_close(job.result(), undisturbed.result())
