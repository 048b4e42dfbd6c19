"""Steps, losses and weights that are not finite."""

import math
from functools import partial

import pytest
import torch
from torch import nn

from shoal.service.reconciler.diagnosis import diagnose
from shoal.trainers import Loop
from shoal.trainers.sharding.replica import WHOLE
from shoal.trainers.step.nonfinite import NonFiniteGuard
from shoal.trainers.step.optimizers import Optimizers
from shoal.trainers.step.plain_update import clip_and_step
from shoal.trainers.step.schedules import Schedules
from shoal.trainers.step.stepper import Stepper
from tests.support import toy
from tests.support.forked_job import run_forked
from tests.support.scenes import epochs_of, linear_loop
from tests.support.threaded_job import run_in_threads

pytestmark = pytest.mark.slow

POISON = 17


def poisoned(size=40):
    data = toy.dataset(size)
    data.tensors[0][POISON] = math.inf
    return data


def train(*_, batch_norm=False):
    model = toy.network(batch_norm)
    optimizer = toy.OPTIMIZERS["adamw"](model.parameters())
    loop = Loop(model, optimizer, poisoned(), batch_size=8, epochs=2, max_grad_norm=100)
    for _ in loop.epochs():
        for batch in loop.batches():
            loop.step(toy.loss(model, batch))
    return model.state_dict()


@pytest.mark.parametrize("blocks", [[1], [1, 1], [2, 1]])
def test_the_step_is_skipped_on_every_worker_as_by_hand(tmp_path, blocks):
    model, data = toy.network(), poisoned()
    optimizer = toy.OPTIMIZERS["adamw"](model.parameters())
    for indices in toy.global_batches(40, 8, 2):
        if POISON not in indices:
            optimizer.zero_grad()
            toy.loss(model, data[indices]).backward()
            optimizer.step()

    job = run_in_threads(tmp_path, train, blocks, sync={})
    toy.assert_same(job.values, model.state_dict())
    assert len(job.of_kind("skipped")) == 2
    assert "Steps with 16 samples were skipped" in job.last.conclusion
    assert all(math.isfinite(value) for _, value in job.curve("loss"))


@pytest.mark.parametrize("sync", [{}, {"block_rounds": 2}, {"local_steps": 2, "overlap": True}])
def test_batch_norms_statistics_are_spared_too(tmp_path, sync):
    job = run_in_threads(tmp_path, lambda *_: train(batch_norm=True), [2, 1], sync=sync)
    assert len(job.of_kind("skipped")) == 2
    assert all(tensor.isfinite().all() for state in job.values for tensor in state.values())


def test_a_device_that_is_not_waited_for_masks_the_gradient_and_tells_later(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    model, sent = toy.network(batch_norm=True), []
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    skips = NonFiniteGuard(model, sent.append)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    optimizers = Optimizers(model, [optimizer])
    stepper = Stepper(optimizers, Schedules([], optimizers), 40, partial(clip_and_step, WHOLE, 1.0), skips)
    skips.begin_step(80)
    stepper.expect(40)
    toy.loss(model, poisoned()[:]).backward()
    stepper.tally.samples = 40
    stepper.step_alone(may_wait=False)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not sent
    stepper.read_back([], with_norm=False)
    assert [(skipped.position, skipped.samples) for skipped in sent] == [(80, 40)]


def test_a_pass_that_is_all_padding_neither_skips_its_step_nor_spoils_the_curve(tmp_path):
    def padded(*_):
        model, labels = nn.Embedding(4, 4), torch.tensor([0, 1, -100, 3])
        loop = Loop(
            model, torch.optim.SGD(model.parameters(), 1), range(4), batch_size=4, epochs=3, micro_batch=1
        )
        for _ in loop.epochs():
            for tokens in loop.batches():
                loop.step(nn.functional.cross_entropy(model(tokens), labels[tokens]))

    job = run_in_threads(tmp_path, padded, [1], sync={})
    first, second, third = (value for _, value in job.curve("loss"))
    assert first > second > third
    assert not job.of_kind("skipped")


def diverges(how, epochs):
    model, loop = linear_loop(epochs=epochs)
    for epoch in loop.epochs():
        for batch in loop.batches():
            loop.step(model(batch).mean() * (math.nan if epoch >= 1 and how == "gradients" else 1))
        if epoch == 1 and how == "weights":
            model.bias.data.fill_(math.nan)


@pytest.mark.parametrize(
    ("how", "epochs", "cause"),
    [
        ("gradients", 9, "10 steps in a row"),
        ("gradients", 3, "64 of 96 samples"),
        ("weights", 2, "bias is no longer finite"),
    ],
)
def test_a_job_that_diverges_fails_without_retries_and_saves_nothing_unsound(tmp_path, how, epochs, cause):
    job = run_forked(tmp_path, diverges, how, epochs)
    reason, retries = diagnose(job.last.error, retries=3)
    assert (job.last.outcome, retries, job.checkpoints) == ("failed", 0, [])
    assert reason.startswith(f"Training diverged: {cause}")


def test_without_a_server_it_raises():
    with pytest.raises(FloatingPointError, match="10 steps in a row"):
        diverges("gradients", 9)


@pytest.mark.parametrize("divided", [False, True])
def test_a_scaled_loss_is_refused(divided):
    model, loop = linear_loop()
    next(loop.epochs())
    batches = loop.batches()
    scaler = torch.amp.GradScaler("cpu")
    loss = scaler.scale(model(next(batches)).mean())
    with pytest.raises(ValueError, match="GradScaler"):
        loop.step(loss / 2 if divided else loss)


def test_a_mask_of_infinities_is_saved(tmp_path):
    def masked(*_):
        model = nn.Linear(4, 1)
        model.register_buffer("mask", torch.tensor([0, -math.inf]))
        model.register_buffer("late_mask", torch.zeros(1))
        for _ in epochs_of(*linear_loop(torch.ones(8, 4), model)):
            model.late_mask.fill_(-math.inf)

    assert run_in_threads(tmp_path, masked, [1, 1]).checkpoints
