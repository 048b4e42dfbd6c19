"""A job of real supervisors and scripts around one coordinator, with the test as its control plane."""

import itertools
import shlex
import textwrap
from pathlib import Path

import torch

from shoal.service.runtime.interface import Assignment, BlockOrder, WorkerShape
from shoal.storage.stores import Storage, output_prefix
from tests.support.polling import JOB_ID, SECRET, Poller
from tests.support.process_runtime import ProcessBlock, shared_fork_server

SCRIPTS = Path(__file__).with_name("scripts")

PRELUDE = """\
import os, signal, sys, time, torch
from shoal.trainers import Loop
from shoal.protocol.worker_settings import read_worker_settings
me = read_worker_settings()
model = torch.nn.Linear(1, 1)
loop = Loop(model, torch.optim.SGD(model.parameters(), lr=0.01), torch.randn(60, 1), batch_size=6, epochs=3)
"""


def write_script(folder, body):
    """A script that has a `loop`, a `model`, and its own settings as `me`."""
    path = folder / "train.py"
    path.write_text(PRELUDE + textwrap.dedent(body))
    return path


class ProcessJob(Poller):
    def __init__(self, folder, script, attempt=1, storage=None, params=None, **spec):
        self._hurry = folder / "hurry"
        params = {"hurry": str(self._hurry)} | (params or {})
        command = f"python {shlex.quote(str(SCRIPTS / script))}"
        super().__init__(storage or folder / "storage", attempt, command=command, params=params, **spec)
        self.blocks = {}
        self._numbers = itertools.count(4 * (attempt - 1))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for block in self.blocks.values():
            block.kill()
        self.server.close()

    def add(self, size=1, gpus=None):
        name = f"block-{next(self._numbers)}"
        block = self.blocks[name] = ProcessBlock(
            BlockOrder(name, [name] * size, WorkerShape(1, 0, 0)), shared_fork_server(), gpus
        )
        settings = self.settings
        block.assign(
            Assignment(
                name,
                JOB_ID,
                settings.attempt,
                self.spec,
                self.server.address,
                SECRET,
                settings.storage,
                job_name=JOB_ID,
            )
        )
        return name

    def join(self, *sizes):
        """Adds blocks one after another, and returns their statuses once they are members."""
        return [self.until_block(self.add(size), "training") for size in sizes]

    def train_on(self):
        """Waits for one more commit."""
        return self.until_samples(self.status().training.samples + 1)

    def finish(self):
        self._hurry.touch()
        return self.until(lambda status: status.outcome and not status.records.more)

    def output(self, name):
        with Storage(self.settings.storage).read(f"{output_prefix(JOB_ID)}/{name}") as file:
            return torch.load(file)

    def printed(self, start):
        return [line.text for line in self.logs if line.text.startswith(start)]


def assert_each_sample_once(job):
    """For a job of `tally.py`: finishes it, and reads from its weights what was committed."""
    status = job.finish()
    assert status.outcome == "succeeded", status.error
    result = job.output("result.pt")
    epochs, samples, _ = result["tally"].shape
    assert ((result["tally"].abs() > 1e-9).sum(dim=2) == 1).all()
    assert status.training.samples == epochs * samples
    assert result["epochs"] == list(range(epochs))
    assert result["schedule"] == epochs * samples // status.training.batch_size
    assert len(set(job.printed(f"epoch {epochs - 1} ends"))) == 1
    return result
