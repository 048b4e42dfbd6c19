"""A job that trains an adapter on a frozen base, and saves after each epoch."""

import tempfile
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from shoal.storage.checkpoints import WEIGHTS, CheckpointStore
from shoal.storage.stores import Storage
from shoal.trainers import Loop
from tests.support.threaded_job import ThreadedJob

WIDTH = 512
LAYER_BYTES = 4 * WIDTH * WIDTH
BEST = {"best": {"metric": "score", "mode": "max"}}


class Adapted(nn.Module):
    """Its base has two distinct layers, and a third that is tied to the first."""

    def __init__(self, seed=0):
        super().__init__()
        self.first, self.second, self.tied = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.tied.weight = self.first.weight
        self.requires_grad_(False)
        self.adapter = nn.Linear(WIDTH, 1)
        self.register_buffer("odd", torch.ones(3, dtype=torch.uint8))
        generator = torch.Generator().manual_seed(seed)
        for parameter in self.parameters():
            parameter.data = torch.randn(parameter.shape, generator=generator) / WIDTH**0.5

    def forward(self, inputs):
        return self.adapter(self.tied(self.second(self.first(inputs))))


def copy_of(state):
    return {name: tensor.detach().clone() for name, tensor in state.items()}


def assert_same(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


class FineTune:
    """Subclasses add to the script. `seen` is what should be downloaded, for each score."""

    epochs = 3

    def __init__(self):
        self.seen = {}

    def make_model(self):
        return Adapted()

    def before_loop(self):
        pass

    def before_epoch(self, epoch):
        pass

    def after_step(self, epoch):
        pass

    def after_epoch(self, epoch):
        self.report(epoch)

    def downloadable(self):
        return self.model.state_dict()

    def report(self, score):
        self.seen[score] = copy_of(self.downloadable())
        self.loop.report(score=score)

    def script(self, *_):
        self.model = self.make_model()
        data = torch.randn(16, WIDTH, generator=torch.Generator().manual_seed(1))
        optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)
        self.loop = Loop(self.model, optimizer, data, batch_size=8, epochs=self.epochs)
        self.before_loop()
        for epoch in self.loop.epochs():
            self.before_epoch(epoch)
            for batch in self.loop.batches():
                self.loop.step(self.model(batch).square().mean())
                self.after_step(epoch)
            self.after_epoch(epoch)

    def run(self, folder, storage=None, **options):
        own, storage = Path(tempfile.mkdtemp(dir=folder)), str(storage or folder / "storage")
        with ThreadedJob(own, self.script, storage=storage, sync={}, checkpoints=BEST, **options) as self.job:
            self.job.add()
            self.job.results()
        assert self.job.last.outcome == "succeeded", self.job.last.error
        self.store = CheckpointStore(Storage(storage), self.job.settings.job_id)
        return self

    def checkpoint(self, score):
        return next(one for one in self.job.checkpoints if one.metrics.get("score") == score)

    def download(self, score):
        return safetensors.torch.load(self.store.get(self.checkpoint(score), WEIGHTS))

    def forget_after(self, score):
        """Deletes the later checkpoints, as if the job had been lost before them."""
        for name in self.store.names():
            if name > self.checkpoint(score).name:
                self.store.delete(name)
