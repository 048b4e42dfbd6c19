"""The gradient noise scale against its closed form, and what a change of batch does."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from shoal.trainers import Loop
from shoal.trainers.step.batch_scaling import BatchScaling
from tests.support.threaded_job import ThreadedJob


def constant_gradients(data, epochs, batches):
    """Each sample's gradient is the sample itself, whatever the weights."""

    def train(*_):
        model = nn.Linear(data.shape[1], 1, bias=False).double()
        nn.init.zeros_(model.weight)
        loop = Loop(model, torch.optim.SGD(model.parameters(), lr=1), data, batch_size=16, epochs=epochs)
        for _ in loop.epochs():
            for batch in loop.batches():
                batches.append(len(batch))
                loop.step(model(batch).mean())
        return model.weight.detach()

    return train


@pytest.mark.slow
def test_the_noise_scale_is_the_variance_over_the_squared_mean(tmp_path):
    data = 1 + 3 * torch.randn(4000, 50, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    with ThreadedJob(tmp_path, constant_gradients(data, 1, []), adaptive_batch={"max": 64}) as job:
        job.add()
        job.results()
        expected = data.var(dim=0).sum() / data.mean(dim=0).square().sum()
        assert job.status().training.noise_scale == pytest.approx(expected.item(), rel=0.2)


def test_the_schedulers_batch_is_used_and_the_rate_follows(tmp_path):
    batches = []
    script = constant_gradients(torch.ones(192, 1, dtype=torch.float64), 1, batches)
    with ThreadedJob(tmp_path, script, adaptive_batch={"max": 64}, sync={}) as job:
        job.desired = replace(job.desired, batch_size=64)
        job.status()
        job.add()
        (weight,) = job.results()
    assert batches == [64] * 3
    assert weight.item() == -3 * 2  # With the noise still unknown, four times the batch doubles the rate.


def test_the_gain_for_sgd_is_linear_in_noise_and_flat_without():
    sgd = torch.optim.SGD([torch.zeros(1)])
    assert BatchScaling(32, 256, noise_scale=1e12).rate_gain(sgd) == pytest.approx(8)
    assert BatchScaling(32, 256, noise_scale=0).rate_gain(sgd) == 1
    assert BatchScaling(32, 128, noise_scale=1e12).rate_gain(torch.optim.Adam([torch.zeros(1)])) == 2
