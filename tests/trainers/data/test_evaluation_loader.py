import os
import random
import signal
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from shoal.trainers import Gather, Shards
from tests.support.scenes import linear_loop

pytestmark = pytest.mark.slow

WORKER = os.getpid()


def draw():
    return torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()], dtype=torch.float64)


class Noise:
    """Notes in a file which process loads each sample."""

    def __init__(self, log, fatal=None):
        self.log, self.fatal = log, fatal

    def __len__(self):
        return 21

    def __getitem__(self, index):
        if index == self.fatal and os.getpid() != WORKER:
            os.kill(os.getpid(), signal.SIGKILL)
        with self.log.open("a") as log:
            print(os.getpid(), file=log)
        return draw()

    def read(self, shard):
        return (self[index] for index in range(7 * shard, 7 * shard + 7))


def loop_with(loaders, **options):
    return linear_loop(loader_workers=loaders, **options)[1]


def numbers(loop, dataset):
    scores = loop.evaluate(
        dataset, lambda b: {"all": Gather([*b.flatten().tolist(), *draw().tolist()])}, batch_size=2
    )
    return scores["all"]


either_kind = pytest.mark.parametrize(
    "kind", [lambda noise: noise, lambda noise: Shards(range(3), noise.read)]
)


@either_kind
def test_other_processes_load_with_the_same_random_numbers_and_nothing_forks(tmp_path, monkeypatch, kind):
    expected, loop = numbers(loop_with(0), kind(Noise(tmp_path / "alone"))), loop_with(2)
    assert len(set(expected)) == len(expected)
    monkeypatch.delattr(os, "fork")
    with pytest.raises(ZeroDivisionError):  # The batches that were loaded ahead must not turn up later.
        loop.evaluate(kind(Noise(tmp_path / "interrupted")), lambda _: 1 / 0, batch_size=3)
    with warnings.catch_warnings(action="error"):
        assert numbers(loop, kind(Noise(tmp_path / "log"))) == expected
    loads = (tmp_path / "log").read_text().split()
    assert (len(set(loads)), loads.count(str(WORKER)), len(loads)) == (3, 2, 23)


@either_kind
def test_the_worker_goes_on_from_where_a_loader_died(tmp_path, kind):
    expected, loop = numbers(loop_with(0), kind(Noise(tmp_path / "log"))), loop_with(2)
    for _ in range(2):
        with pytest.warns(UserWarning, match="not loaded ahead"):
            assert numbers(loop, kind(Noise(tmp_path / "log", fatal=19))) == expected


@pytest.mark.parametrize(
    ("dataset", "reason"),
    [
        (lambda: Shards([0], lambda _: range(4)), "cannot be sent"),
        (lambda: torch.empty(300 << 20, dtype=torch.uint8)[:4].copy_(torch.arange(4)), "more than 256 MB"),
        (lambda: range(4), "different first batch"),
    ],
)
def test_the_worker_loads_what_the_processes_cannot_load_as_it_would(dataset, reason):
    settings = {"scale": 1}
    loop = loop_with(1, collate_fn=lambda samples: default_collate(samples) * settings["scale"])
    settings["scale"] = 2
    with pytest.warns(UserWarning, match=reason):
        assert loop.evaluate(dataset(), lambda batch: {"mean": batch.double().mean()}, batch_size=2) == {
            "mean": 3
        }


def test_an_error_in_loading_reaches_the_script():
    loop = loop_with(1, collate_fn=lambda samples: 1 / samples[0])
    with pytest.raises(ZeroDivisionError):
        loop.evaluate([2, 1, 0], lambda batch: {"x": batch}, batch_size=1)
