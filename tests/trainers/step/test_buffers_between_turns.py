"""A forward pass that uses buffers can still be differentiated after another optimiser's turn."""

import math

import pytest
import torch
from torch import nn

from shoal.trainers import Loop
from tests.support import toy
from tests.support.threaded_job import run_in_threads

SIZE, BATCH = 24, 8


class Gan(nn.Module):
    def __init__(self):
        super().__init__()
        self.maker = nn.Sequential(nn.Linear(5, 2), nn.BatchNorm1d(2))
        self.critic = nn.Linear(2, 1)
        self.register_buffer("scale", torch.tensor([2.0, 3.0]))
        self.register_buffer("order", torch.tensor([1, 0]))
        self.double()
        self.optimizers = [torch.optim.SGD(one.parameters(), 0.1) for one in (self.maker, self.critic)]

    def train_on(self, batch, step, *, overflows):
        self.maker.eval()  # BatchNorm's gradient then depends on its buffers, and not on the split.
        fake = (self.maker(batch[0]) * self.scale)[:, self.order]
        step(self.critic(fake.detach()).mean() * (math.inf if overflows else 1), optimizer=self.optimizers[1])
        step(self.critic(fake).square().mean(), optimizer=self.optimizers[0])


def in_plain_pytorch(overflows_at):
    def step(loss, optimizer):
        if loss.isfinite():
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    gan = toy.seeded(Gan)
    for number, indices in enumerate(toy.global_batches(SIZE, BATCH, 1)):
        gan.train_on(toy.dataset(SIZE)[indices], step, overflows=number == overflows_at)
    return gan.state_dict()


@pytest.mark.parametrize("overflows_at", [None, 1])
@pytest.mark.parametrize(("blocks", "sync"), [([1], {}), ([1, 1], {}), ([2], {"block_rounds": 3})])
def test_averaging_and_skipping_leave_the_next_turns_graph_usable(tmp_path, blocks, sync, overflows_at):
    def train(*_):
        gan = toy.seeded(Gan)
        loop = Loop(gan, gan.optimizers, toy.dataset(SIZE), batch_size=BATCH, epochs=1)
        for _ in loop.epochs():
            for batch in loop.batches():
                gan.train_on(batch, loop.step, overflows=loop.global_step == overflows_at)
        return gan.state_dict()

    toy.assert_same(run_in_threads(tmp_path, train, blocks, sync=sync).values, in_plain_pytorch(overflows_at))
