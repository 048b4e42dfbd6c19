"""Optimisers that take turns do so as in plain PyTorch, however the batch is split."""

import pytest
import torch
from torch import nn
from torch.nn.functional import softplus

from shoal.trainers import Loop
from tests.support import toy
from tests.support.threaded_job import run_in_threads

# Each epoch's last batch is one sample, so only one worker has a part of it.
SIZE, BATCH, EPOCHS = 25, 8, 2


class Gan:
    def __init__(self, *, every=1, toggles=False, maker_first=False):
        self.networks = toy.seeded(
            lambda: nn.ModuleDict({"maker": nn.Linear(5, 2), "critic": nn.Linear(2, 1)}).double()
        )
        self.optimizers = [torch.optim.Adam(one.parameters(), 0.05) for one in self.networks.values()]
        self._every, self._toggles, self._maker_first = every, toggles, maker_first

    def train_on(self, batch, number, step):
        (noise, real), (maker, critic) = batch, self.networks.values()
        fake = maker(noise.mul_(2))
        if self._maker_first:  # The critic then learns from fakes that the maker has since moved on from.
            step(softplus(-critic(fake)).mean(), optimizer=self.optimizers[0])
        critic.requires_grad_(True)
        step((softplus(-critic(real)) + softplus(critic(fake.detach()))).mean(), optimizer=self.optimizers[1])
        if number % self._every == 0 and not self._maker_first:
            critic.requires_grad_(not self._toggles)
            step(softplus(-critic(fake)).mean(), optimizer=self.optimizers[0])


def in_plain_pytorch(**habits):
    def step(loss, optimizer):
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.3)
        optimizer.step()

    gan, data = Gan(**habits), toy.dataset(SIZE)
    for number, indices in enumerate(toy.global_batches(SIZE, BATCH, EPOCHS)):
        gan.train_on(data[indices], number, step)
    return gan.networks.state_dict()


def script(micro_batch=None, **habits):
    def train(*_):
        gan, steps = Gan(**habits), []
        options = {"batch_size": BATCH, "epochs": EPOCHS, "micro_batch": micro_batch, "max_grad_norm": 0.3}
        loop = Loop(gan.networks, gan.optimizers, toy.dataset(SIZE), **options)
        loop.after_step(lambda: steps.append(loop.global_step))
        for _ in loop.epochs():
            for batch in loop.batches():
                gan.train_on(batch, loop.global_step, loop.step)
        assert steps == list(range(1, 9))
        return gan.networks.state_dict()

    return train


HABITS = [{}, {"every": 3}, {"toggles": True}, {"maker_first": True}]


@pytest.mark.parametrize("habits", HABITS)
@pytest.mark.parametrize("micro_batch", [None, 3])
def test_alone_the_second_loss_sees_the_first_optimisers_step(habits, micro_batch):
    toy.assert_same([script(micro_batch, **habits)()], in_plain_pytorch(**habits))


@pytest.mark.parametrize("habits", HABITS)
@pytest.mark.parametrize("micro_batch", [None, 2])
def test_so_it_does_in_exact_training(tmp_path, habits, micro_batch):
    job = run_in_threads(tmp_path, script(micro_batch, **habits), [2, 1], sync={})
    toy.assert_same(job.values, in_plain_pytorch(**habits))
    assert job.last.training.samples == SIZE * EPOCHS
    assert not job.of_kind("differed")


@pytest.mark.parametrize("habits", HABITS)
def test_and_in_a_block_that_averages_its_gradients(tmp_path, habits):
    job = run_in_threads(tmp_path, script(3, **habits), [2], sync={"block_rounds": 3})
    toy.assert_same(job.values, in_plain_pytorch(**habits))


@pytest.mark.parametrize("sync", [{"local_steps": 2}, {"block_rounds": 2, "overlap": True}])
def test_local_sgd_averages_a_network_that_is_frozen_between_steps(tmp_path, sync):
    job = run_in_threads(tmp_path, script(toggles=True), [2, 1], sync=sync)
    toy.assert_same(job.values, job.values[0])
    assert not job.of_kind("differed")


def test_one_loss_steps_every_optimiser_with_its_own_schedule(tmp_path):
    def parts():
        model = toy.network()
        optimizers = [
            torch.optim.SGD(model[0].parameters(), 0.1),
            torch.optim.Adam(model[3].parameters(), 0.1),
        ]
        return model, optimizers, [torch.optim.lr_scheduler.StepLR(one, 2) for one in optimizers]

    def train(*_):
        model, optimizers, schedules = parts()
        loop = Loop(model, optimizers, toy.dataset(24), batch_size=8, epochs=2, lr_scheduler=schedules)
        for _ in loop.epochs():
            for batch in loop.batches():
                loop.step(toy.loss(model, batch))
        return model.state_dict()

    model, optimizers, schedules = parts()
    for indices in toy.global_batches(24, 8, 2):
        model.zero_grad()
        toy.loss(model, toy.dataset(24)[indices]).backward()
        for one in optimizers + schedules:
            one.step()
    toy.assert_same(run_in_threads(tmp_path, train, [1, 1], sync={}).values, model.state_dict())


def test_an_optimiser_steps_once_for_each_batch_and_must_be_the_loops():
    gan = Gan()
    loop = Loop(gan.networks, gan.optimizers, toy.dataset(SIZE), batch_size=BATCH, epochs=1)
    next(epochs := loop.epochs())
    noise, _ = next(batches := loop.batches())
    with pytest.raises(ValueError, match="only the optimisers that the Loop was given"):
        loop.step(gan.networks.maker(noise).mean(), optimizer=Gan().optimizers[0])
    loop.step(gan.networks.maker(noise).mean(), optimizer=gan.optimizers[0])
    with pytest.raises(RuntimeError, match=r"once for each batch .* at most for each optimiser"):
        loop.step(gan.networks.maker(noise).mean(), optimizer=gan.optimizers[0])
    batches.close(), epochs.close()


def test_workers_that_step_in_different_orders_fail(tmp_path):
    def train(_job, _block, rank):
        gan = Gan()
        loop = Loop(gan.networks, gan.optimizers, toy.dataset(SIZE), batch_size=BATCH, epochs=1)
        for _ in loop.epochs():
            for noise, _ in loop.batches():
                for optimizer in gan.optimizers[:: 1 if rank else -1]:
                    loop.step(gan.networks.critic(gan.networks.maker(noise)).mean(), optimizer=optimizer)

    with pytest.raises(RuntimeError, match="in the same order"):
        run_in_threads(tmp_path, train, [2], sync={})


def test_an_optimiser_that_only_some_parts_of_a_batch_step_is_refused():
    gan = Gan(every=2)
    loop = Loop(gan.networks, gan.optimizers, toy.dataset(SIZE), batch_size=BATCH, epochs=1, micro_batch=3)

    def train():
        for _ in loop.epochs():
            for number, batch in enumerate(loop.batches()):
                gan.train_on(batch, number, loop.step)

    with pytest.raises(RuntimeError, match=r"by loop\.global_step, and not by a count of batches"):
        train()


def test_a_network_with_a_registered_optimiser_is_told_how_to_be_averaged(tmp_path):
    def train(*_):
        gan = Gan()
        loop = Loop(gan.networks.maker, gan.optimizers[0], toy.dataset(8), batch_size=BATCH, epochs=1)
        loop.register("critic's optimiser", gan.optimizers[1])
        for _ in loop.epochs():
            for noise, _ in loop.batches():
                loop.step(gan.networks.maker(noise).mean())

    (warning,) = run_in_threads(tmp_path, train, [1, 1], sync={}).of_kind("warning")
    assert "ModuleDict" in warning.message
