"""`correct_adam`, against torch's own Adam on the global batch."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from shoal.spec import JobSpec
from shoal.sync_spec import default_sync
from shoal.trainers import Loop
from tests.support import toy
from tests.support.threaded_job import run_in_threads

CORRECTED = {"local_steps": 2, "block_rounds": 2, "correct_adam": True}
UNCORRECTED = CORRECTED | {"correct_adam": False}
STEPS, BATCH = 80, 8

ADAMS = {
    "adamw": lambda weights: torch.optim.AdamW(weights, lr=0.01, betas=(0.9, 0.95)),
    "unusual": lambda weights: torch.optim.Adam(
        weights, lr=0.01, betas=(0.8, 0.95), weight_decay=0.01, maximize=True, fused=True
    ),
}


class Slope(nn.Module):
    """Each sample is its own gradient, so the oracle has the workers' gradients whatever their weights."""

    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(torch.zeros(1000, dtype=torch.float64))

    def forward(self, samples):
        return (samples @ self.weights).mean()


def gradients(signal, noise):
    """A step's samples share the signal. It changes at each step, as it does when weights oscillate."""
    generator = torch.Generator().manual_seed(0)
    shared, own = (torch.randn(STEPS, n, 1000, dtype=torch.float64, generator=generator) for n in (1, BATCH))
    return signal * shared + noise * own


def on_the_global_batch(batches, adam, max_grad_norm=None):
    model = Slope()
    optimizer = ADAMS[adam](model.parameters())
    for batch in batches:
        optimizer.zero_grad()
        model(batch).backward()
        if max_grad_norm:
            nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm)
        optimizer.step()
    return {"weights": model.weights.detach(), **optimizer.state[model.weights]}


def on_workers(folder, batches, adam, blocks, sync, **options):
    def script(*_):
        model, data = Slope(), TensorDataset(batches.flatten(0, 1))
        optimizer = ADAMS[adam](model.parameters())
        loop = Loop(model, optimizer, data, batch_size=BATCH, epochs=1, shuffle=False, **options)
        for _ in loop.epochs():
            for (samples,) in loop.batches():
                loop.step(model(samples))
        return {"weights": model.weights.detach(), **optimizer.state[model.weights]}

    folder.mkdir(exist_ok=True)
    return run_in_threads(folder, script, blocks, sync=sync).values


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize(
    ("adam", "signal", "blocks", "sync"),
    [
        ("adamw", 0, (1, 1, 1, 1), {}),
        ("adamw", 0.7, (2, 2), {}),
        ("adamw", 0, (2, 2), {"local_steps": 1, "block_rounds": 4}),
        ("adamw", 0, (1, 1), {"overlap": True, "compression": "bf16"}),
        ("unusual", 0, (1, 3), {}),
    ],
)
def test_the_second_moment_and_the_steps_are_as_large_as_on_the_global_batch(
    tmp_path, adam, signal, blocks, sync
):
    batches = gradients(signal, noise=1)
    expected = on_the_global_batch(batches, adam)
    for found in on_workers(tmp_path, batches, adam, blocks, CORRECTED | sync):
        assert error(found["exp_avg_sq"].mean(), expected["exp_avg_sq"].mean()) < 0.12
        assert error(found["weights"].norm(), expected["weights"].norm()) < 0.15


def test_without_it_four_workers_take_steps_of_half_the_length(tmp_path):
    batches = gradients(signal=0, noise=1)
    expected = on_the_global_batch(batches, "adamw")
    found, *_ = on_workers(tmp_path, batches, "adamw", (1, 1, 1, 1), UNCORRECTED)
    assert error(found["weights"].norm(), expected["weights"].norm() / 2) < 0.05


@pytest.mark.parametrize(("adam", "blocks"), [("adamw", (1, 1, 1, 1)), ("unusual", (2, 2)), ("adamw", (4,))])
def test_each_first_moment_is_pulled_towards_that_of_the_global_batch(tmp_path, adam, blocks):
    batches = gradients(signal=0, noise=1)
    expected = on_the_global_batch(batches, adam)["exp_avg"]
    corrected, uncorrected = (
        [found["exp_avg"] for found in on_workers(tmp_path / name, batches, adam, blocks, sync)]
        for name, sync in [("corrected", CORRECTED), ("uncorrected", UNCORRECTED)]
    )
    assert max(error(one, expected) for one in corrected) < 0.6 * error(uncorrected[0], expected)
    assert error(sum(corrected) / 4, expected) < 0.15


def test_fragments_pull_the_first_moments_too(tmp_path):
    batches, sync = gradients(signal=0, noise=1), {"fragments": 3, "max_period": STEPS}
    expected = on_the_global_batch(batches, "adamw")["exp_avg"]
    corrected, uncorrected = (
        on_workers(tmp_path / name, batches, "adamw", (1, 1, 1, 1), own | sync)[0]["exp_avg"]
        for name, own in [("corrected", CORRECTED), ("uncorrected", UNCORRECTED)]
    )
    assert error(corrected, expected) < 0.9 * error(uncorrected, expected)


def test_clipping_sees_the_norm_of_the_global_batch(tmp_path):
    """That norm is about 11, and a worker's is about 22."""
    batches = gradients(signal=0, noise=1)
    expected = on_the_global_batch(batches, "adamw", max_grad_norm=14)
    found, *_ = on_workers(tmp_path, batches, "adamw", (1, 1, 1, 1), CORRECTED, max_grad_norm=14)
    assert error(found["exp_avg_sq"].mean(), expected["exp_avg_sq"].mean()) < 0.12


@pytest.mark.parametrize(("noise", "blocks"), [(0, (2, 2)), (1, (1,))])
def test_workers_whose_gradients_agree_train_exactly(tmp_path, noise, blocks):
    batches = gradients(signal=1, noise=noise)
    expected = on_the_global_batch(batches, "adamw")
    for found in on_workers(tmp_path, batches, "adamw", blocks, CORRECTED):
        torch.testing.assert_close(found, expected)


def test_a_rate_of_almost_nothing_does_not_turn_rounding_into_momentum(tmp_path):
    batches = gradients(signal=0, noise=1)
    rates = {"lr_scheduler": lambda step: 0.01 if step < 40 else 0 if step < 60 else 1e-17}
    for found in on_workers(tmp_path, batches, "adamw", (1, 1, 1), CORRECTED, **rates):
        assert found["exp_avg"].abs().max() < 4


@pytest.mark.parametrize(
    ("optimizer", "written", "same_as"),
    [
        ("adamw", {}, {"block_rounds": 2, "correct_adam": True}),
        ("sgd", {}, {"correct_adam": False}),
        ("adamw", {"sync": {"local_steps": 2, "block_rounds": 4, "warmup": 0.06}}, {"correct_adam": False}),
    ],
)
def test_only_the_default_sync_changes_for_adam(tmp_path, optimizer, written, same_as):
    results = []
    for name, spec in [("one", written), ("other", {"sync": default_sync().model_dump() | same_as})]:
        (tmp_path / name).mkdir()
        results += run_in_threads(tmp_path / name, toy.script(96, 8, 1, optimizer), (1, 1), **spec).values
    toy.assert_same(results, results[0])


def test_the_default_sync_has_no_field_that_clients_of_the_first_release_would_refuse():
    assert "correct_adam" not in JobSpec(command="train").model_dump()["sync"]


def test_sgd_trains_as_it_does_without_the_settings_for_adam(tmp_path):
    results = []
    for name, sync in [("with", CORRECTED), ("without", UNCORRECTED)]:
        (tmp_path / name).mkdir()
        results += run_in_threads(tmp_path / name, toy.script(96, 8, 1), (1, 2), sync=sync).values
    for result in results:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)


def test_a_script_with_two_optimisers_that_thaws_a_layer_and_resets_adam_learns(tmp_path):
    def script(*_):
        model, data = toy.network(batch_norm=True), toy.dataset(96)
        model.unused = nn.Parameter(torch.zeros(3, dtype=torch.bfloat16))
        model[0].requires_grad_(False)
        hidden = [*model[0].parameters(), *model[1].parameters(), model.unused]
        adam = torch.optim.Adam(hidden, lr=torch.tensor(0.02), amsgrad=True)
        loop = Loop(model, [adam, torch.optim.SGD(model[3].parameters(), 0.1)], data, batch_size=12, epochs=6)
        before = toy.loss(model, data[:]).item()
        for epoch in loop.epochs():
            model[0].requires_grad_(epoch > 0)
            for batch in loop.batches():
                loop.step(toy.loss(model, batch))
                if loop.global_step == 21:
                    adam.state.clear()
        return toy.loss(model, data[:]).item() / before

    first, *others = run_in_threads(tmp_path, script, (1, 2), sync=CORRECTED).values
    assert first < 0.6
    assert others == [first, first]
