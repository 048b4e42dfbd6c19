import random
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import get_args

import pytest
import torch
from torch import nn

from shoal.sync_spec import Compression, Sync
from shoal.trainers import Loop
from shoal.trainers.sync.compression import compressor_for
from tests.support import toy
from tests.support.thread_transport import ThreadTransport
from tests.support.threaded_job import run_in_threads

BITS_A_VALUE = {
    "bf16": 16,
    "qsgd8": 8.1,
    "qsgd4": 4.1,
    "terngrad": 2.1,
    "onebit": 1.2,
    "topk": 0.65,
    "powersgd": 1.1,
}


def compressor(name, shapes, **options):
    made = compressor_for(name, Sync(**options), list(map(torch.Size, shapes)), torch.device("cpu"))
    made.random.manual_seed(0)
    return made


def noise(size, seed=0):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed))


def test_every_compressor_in_the_spec_is_tested_here():
    assert set(get_args(Compression)) == {"none", *BITS_A_VALUE}


@pytest.mark.parametrize("name", BITS_A_VALUE)
def test_every_block_gets_the_sum_of_what_all_sent(name):
    def exchange(transport, shapes, values):
        total, sent = (made := compressor(name, shapes)).sum(values, transport)
        return total, sent if made.feedback else compressor(name, shapes).sum(values, ThreadTransport())[0]

    with ThreadPoolExecutor(3) as threads:
        for seed in range(8):
            rng = random.Random(seed)
            shapes = [
                [rng.randint(1, 40) for _ in range(rng.randint(0, 3))] for _ in range(rng.randint(1, 4))
            ]
            size = sum(torch.Size(shape).numel() for shape in shapes)
            inputs = [noise(size, 3 * seed + rank) for rank in range(3)]
            slots, barrier = [None] * 3, threading.Barrier(3)
            transports = [ThreadTransport(rank, slots, barrier) for rank in range(3)]
            totals, sent = zip(*threads.map(exchange, transports, [shapes] * 3, inputs), strict=True)
            assert all(torch.equal(total, totals[0]) for total in totals)
            torch.testing.assert_close(totals[0], sum(sent), rtol=0, atol=0.05 if name == "bf16" else 1e-4)
            assert torch.equal(inputs[0], noise(size, 3 * seed))


@pytest.mark.parametrize(("name", "bits"), BITS_A_VALUE.items())
def test_values_are_really_packed(name, bits):
    transport = ThreadTransport()
    compressor(name, [(256, 256), (64,)]).sum(noise(65_600), transport)
    assert 8 * transport.bytes / 65_600 <= bits


@pytest.mark.parametrize("name", BITS_A_VALUE)
@pytest.mark.parametrize("shapes", [[()], [(1,), (0,), (2, 1)], [(40, 40), (3,)]])
@pytest.mark.parametrize("scale", [0, 1e-42, 1e-20])
def test_zero_and_tiny_tensors_stay_so(name, shapes, scale):
    values = scale * noise(sum(torch.Size(shape).numel() for shape in shapes))
    made = compressor(name, shapes)
    for _ in range(2):
        total, _ = made.sum(values, ThreadTransport())
        assert total.shape == values.shape
        assert (total.abs() <= 10 * scale).all()


@pytest.mark.parametrize("name", ["qsgd8", "qsgd4", "terngrad"])
def test_random_rounding_is_right_on_average(name):
    values = torch.linspace(-1, 2, 600)  # None lies beyond TernGrad's clipping.
    made = compressor(name, [(600,)])
    errors = torch.stack([made.sum(values, ThreadTransport())[0] - values for _ in range(400)])
    assert not made.feedback
    assert errors.mean(dim=0).abs().max() < 6 * errors.std(dim=0).max() / 400**0.5
    assert errors.mean().abs() < 4 * errors.std() / errors.numel() ** 0.5


@pytest.mark.parametrize("name", ["onebit", "topk", "powersgd"])
def test_what_is_left_out_is_less_than_what_went_in(name):
    """This is what keeps the residual bounded."""
    for seed in range(10):
        values, made = noise(1605, seed), compressor(name, [(40, 40), (5,)])
        assert made.feedback
        assert (values - made.sum(values, ThreadTransport())[1]).norm() < values.norm()


def test_each_code_is_exact_on_what_it_is_made_for():
    sparse = torch.zeros(300).index_put_((torch.tensor([7, 299]),), torch.tensor([-3.0, 2.0]))
    assert torch.equal(compressor("topk", [(300,)]).sum(sparse, ThreadTransport())[0], sparse)
    two_valued = noise(700).sign() * 2 + 1
    assert torch.equal(compressor("onebit", [(700,)]).sum(two_valued, ThreadTransport())[0], two_valued)
    low_rank = (noise(100).view(50, 2) @ noise(120, 1).view(2, 60)).flatten()
    made = compressor("powersgd", [(50, 6, 10)], rank=2)
    made.sum(torch.zeros(3000), ThreadTransport())
    torch.testing.assert_close(made.sum(low_rank, ThreadTransport())[0], low_rank, rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", ["onebit", "topk", "powersgd"])
@pytest.mark.parametrize("overlap", [False, True])
def test_what_was_sent_plus_the_residuals_is_all_that_was_learnt(tmp_path, name, overlap):
    """Under a linear loss the deltas do not depend on the weights, so the run alone is an oracle."""
    residuals = []

    def train(*_):
        model = toy.seeded(lambda: nn.Linear(5, 30, bias=False).double())
        loop = Loop(
            model, torch.optim.SGD(model.parameters(), lr=0.1), toy.dataset(40), batch_size=4, epochs=2
        )
        for _ in loop.epochs():
            for inputs, _ in loop.batches():
                loop.step((model(inputs) * inputs[:, :3].repeat(1, 10)).mean())
        residuals.append(loop._session._trainer.exchanger._residual)
        return model.weight.detach().flatten()

    sync = {"local_steps": 3, "compression": name, "rank": 1, "overlap": overlap, "balance": False}
    first, second = run_in_threads(tmp_path, train, [1, 1], sync=sync).values
    held_back = sum(residual.values for residual in residuals)
    assert torch.equal(first, second)
    assert held_back.norm() > 1e-3
    torch.testing.assert_close(first + held_back, train(), rtol=0, atol=1e-12)


@pytest.mark.parametrize("name", ["bf16", "qsgd4", "terngrad"])
@pytest.mark.slow
def test_workers_agree_and_buffers_go_uncompressed(tmp_path, name):
    def run(folder, compression):
        folder.mkdir()
        script = toy.script(24, 12, 1, model=lambda: toy.network(batch_norm=True))
        return run_in_threads(folder, script, [2, 1], sync={"local_steps": 2, "compression": compression})

    packed, plain = run(tmp_path / "packed", name), run(tmp_path / "plain", "none")
    toy.assert_same(packed.values, packed.values[0])
    for key, value in plain.values[0].items():
        assert torch.equal(value, packed.values[0][key]) == ("running" in key or "tracked" in key), key
    assert 0 < packed.last.training.sent_bytes < plain.last.training.sent_bytes
