import os

import pytest
import torch

from shoal.trainers import Loop
from shoal.trainers.data.prefetch import Prefetcher
from tests.support import toy

pytestmark = pytest.mark.slow


def test_wrong_guesses_are_dropped_and_the_processes_stay():
    prefetcher = Prefetcher(lambda key: (key, os.getpid()), 2, pin=False)
    wanted = [0, 1, 2, 50, 51, 53, 3, 99, 0]
    keys, pids = zip(*(prefetcher.get(key, iter(range(key, 100))) for key in wanted), strict=True)
    assert list(keys) == wanted
    assert len(set(pids)) == 2
    assert os.getpid() not in pids


def test_a_steady_job_loads_each_batch_once_and_trains_as_without_loaders(tmp_path):
    def collate(samples):
        with (tmp_path / "loads").open("a") as loads:
            loads.write("." * len(samples))
        return torch.utils.data.default_collate(samples)

    state = toy.script(50, 12, 2, micro_batch=4, loader_workers=2, collate_fn=collate)()
    toy.assert_same([state], toy.plain_pytorch(50, 12, 2))
    assert len((tmp_path / "loads").read_text()) == 100


def test_a_loader_s_error_reaches_the_script():
    model = toy.network()
    optimizer = toy.OPTIMIZERS["sgd"](model.parameters())
    loop = Loop(model, optimizer, [1], batch_size=1, epochs=1, loader_workers=1, collate_fn=lambda _: 1 / 0)
    next(loop.epochs())
    with pytest.raises(ZeroDivisionError):
        next(loop.batches())
