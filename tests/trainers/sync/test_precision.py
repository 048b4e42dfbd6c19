"""Weights of 16 bits go between blocks in 16 bits."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from shoal.trainers import Loop
from shoal.trainers.sync.precision import sum_in_16_bits
from tests.support import toy
from tests.support.thread_transport import ThreadTransport
from tests.support.threaded_job import run_in_threads


def sum_of(terms, dtype):
    slots, barrier = [None] * len(terms), threading.Barrier(len(terms))
    transports = [ThreadTransport(rank, slots, barrier) for rank in range(len(terms))]
    with ThreadPoolExecutor(len(terms)) as threads:
        first, *others = threads.map(sum_in_16_bits, terms, [dtype] * len(terms), transports)
    assert all(torch.equal(first, other) for other in others)
    return first


def test_small_terms_are_not_lost_one_by_one():
    """In bf16, 256 + 1 is 256."""
    terms = [torch.full((7,), value) for value in [256.0, 1.0, 1.0, 1.0, 1.0]]
    assert sum_of(terms, torch.bfloat16).tolist() == [260] * 7


@pytest.mark.parametrize("blocks", [2, 3])
@pytest.mark.parametrize("scale", [0, 1e-20, 1, 1e12])
def test_fp16_neither_overflows_nor_underflows(blocks, scale):
    terms = [scale * torch.linspace(1, 100 + block, 10) for block in range(blocks)]
    torch.testing.assert_close(sum_of(terms, torch.float16), sum(terms), rtol=2**-10, atol=0)


class Mixed(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.first, self.norm = nn.Linear(5, 60, dtype=dtype), nn.BatchNorm1d(60)
        self.second = nn.Linear(60, 60, dtype=dtype)

    def forward(self, inputs):
        hidden = self.norm(self.first(inputs.to(self.first.weight.dtype)).float())
        return self.second(hidden.to(self.second.weight.dtype))[:, :2].double()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "sync"), [(torch.bfloat16, {}), (torch.float16, {"local_steps": 2})], ids=str
)
def test_they_take_half_the_bytes_and_counts_stay_exact(tmp_path, dtype, sync):
    def run(own):
        def train(*_):
            model = toy.seeded(lambda: Mixed(torch.float32))
            model.first.to(own), model.second.to(own)
            model.norm.num_batches_tracked += 2**40 + 1
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            loop = Loop(model, optimizer, toy.dataset(2 * 1203), batch_size=1203, epochs=1)
            for _ in loop.epochs():
                for batch in loop.batches():
                    loop.step(toy.loss(model, batch), weight=1001.0 * len(batch[0]))
            return model.state_dict()

        (folder := tmp_path / str(own)).mkdir()
        return run_in_threads(folder, train, [2, 1, 1], sync=sync)

    half, full = run(dtype), run(torch.float32)
    toy.assert_same(half.values, half.values[0])
    torch.testing.assert_close(half.values[0], full.values[0], check_dtype=False, rtol=0.02, atol=0.005)
    assert half.values[0]["norm.num_batches_tracked"] == 2**40 + 3
    assert 0.5 < half.last.training.sent_bytes / full.last.training.sent_bytes < 0.56
