"""Gradients that leave during the backward pass. The buckets are shrunk to fit a toy model."""

import threading

import pytest
from torch import nn
from torch.utils.checkpoint import checkpoint

from shoal.trainers import Loop
from shoal.trainers.sync import layout
from shoal.trainers.sync.transport_thread import TransportThread
from tests.support import toy
from tests.support.threaded_job import run_in_threads

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(layout, "_FIRST_BUCKET_BYTES", 64)
    monkeypatch.setattr(layout, "_BUCKET_BYTES", 128)


class Branching(nn.Module):
    """Which layers a batch uses depends on its samples, so workers' buckets fill at different times."""

    def __init__(self):
        super().__init__()
        self.body, self.rare = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 2)), nn.Linear(2, 8)

    def forward(self, inputs):
        outputs, odd = self.body(inputs), inputs[:, :1] > 1
        return outputs + odd * self.rare(outputs)[:, :2] if odd.any() else outputs


class Twice(nn.Module):
    """Reentrant checkpointing gives the shared layer two gradients in one backward pass."""

    def __init__(self):
        super().__init__()
        self.first, self.shared = nn.Linear(5, 4), nn.Linear(4, 4)

    def forward(self, inputs):
        hidden = self.first(inputs)
        for _ in range(2):
            hidden = checkpoint(self.shared, hidden.tanh(), use_reentrant=True)
        return hidden[:, :2]


@pytest.mark.parametrize("kind", [Branching, Twice])
@pytest.mark.parametrize(("blocks", "block_rounds"), [([2, 1], 1), ([2], 3)])
def test_the_result_is_that_of_one_process(tmp_path, kind, blocks, block_rounds):
    problem = (37, 12, 2, "adamw", lambda: toy.seeded(lambda: kind().double()))
    script = toy.script(*problem, micro_batch=3)
    job = run_in_threads(tmp_path, script, blocks, sync={"block_rounds": block_rounds})
    toy.assert_same(job.values, toy.plain_pytorch(*problem))


def test_the_last_layer_leaves_before_the_first_has_its_gradient(tmp_path, monkeypatch):
    local, real_sum = threading.local(), TransportThread.sum_bucket

    def noting_sum(*arguments):
        local.events.append("sent")
        real_sum(*arguments)

    def train(*_):
        model = toy.network()
        model[0].weight.register_hook(lambda _: local.events.append("first layer"))
        loop = Loop(model, toy.OPTIMIZERS["sgd"](model.parameters()), toy.dataset(8), batch_size=4, epochs=1)
        for _ in loop.epochs():
            for batch in loop.batches():
                local.events = []
                loop.step(toy.loss(model, batch))
        return local.events

    monkeypatch.setattr(TransportThread, "sum_bucket", noting_sum)
    for events in run_in_threads(tmp_path, train, [1, 1], sync={}).values:
        assert events == ["sent", "first layer", "sent"]
