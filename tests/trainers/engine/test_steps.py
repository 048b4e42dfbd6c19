"""`global_step`, `after_step` and the schedules mean the same at any size and micro-batch."""

import pytest
import torch
from timm.scheduler import CosineLRScheduler, PlateauLRScheduler
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from shoal.trainers import Loop
from tests.support import toy
from tests.support.threaded_job import ThreadedJob, run_in_threads

# Each epoch has four steps. The last is one sample, so only one worker has a part of it.
SIZE, BATCH, EPOCHS = 25, 8, 3


def average_of(model):
    return AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8))


def averaging(*_, micro_batch=2):
    model, steps = toy.network(), []
    optimizer = toy.OPTIMIZERS["sgd"](model.parameters())
    loop = Loop(model, optimizer, toy.dataset(SIZE), batch_size=BATCH, epochs=EPOCHS, micro_batch=micro_batch)
    average = loop.register("average", average_of(model))

    @loop.after_step
    def update():
        steps.append(loop.global_step)
        average.update_parameters(model)

    for epoch in loop.epochs():
        assert loop.global_step == 4 * epoch
        for batch in loop.batches():
            loop.step(toy.loss(model, batch))
    assert steps == list(range(1, 13))
    return average.state_dict()


def test_an_average_gets_one_update_a_step_on_every_worker(tmp_path):
    model, data = toy.network(), toy.dataset(SIZE)
    optimizer, average = toy.OPTIMIZERS["sgd"](model.parameters()), average_of(model)
    for indices in toy.global_batches(SIZE, BATCH, EPOCHS):
        optimizer.zero_grad()
        toy.loss(model, data[indices]).backward()
        optimizer.step()
        average.update_parameters(model)

    job = run_in_threads(tmp_path, averaging, [2, 1], sync={})
    toy.assert_same(job.values, average.state_dict())
    toy.assert_same([averaging(micro_batch=3)], average.state_dict())
    assert not job.of_kind("differed")


@pytest.mark.parametrize("sync", [{"local_steps": 3}, {"block_rounds": 2, "overlap": True}])
def test_under_local_sgd_too_workers_end_each_epoch_with_one_average(tmp_path, sync):
    job = run_in_threads(tmp_path, averaging, [2, 1], sync=sync)
    toy.assert_same(job.values, job.values[0])
    assert job.values[0]["n_averaged"] == 12
    assert not job.of_kind("differed")


@pytest.mark.parametrize("sync", [{}, {"local_steps": 8}])
def test_a_stop_from_a_hook_counts_no_step_after_it(tmp_path, sync):
    def train(*_):
        model = toy.network()
        loop = Loop(
            model, toy.OPTIMIZERS["sgd"](model.parameters()), toy.dataset(400), batch_size=4, epochs=1
        )
        loop.after_step(lambda: loop.global_step == 11 and loop.stop())
        for _ in loop.epochs():
            for batch in loop.batches():
                loop.step(toy.loss(model, batch))
        return loop.global_step

    job = run_in_threads(tmp_path, train, [2], sync=sync)
    assert job.values == [11, 11]
    # Under local SGD the first worker to stop cuts the other's round short, which began after step 8.
    assert (32 + 6 if sync else 44) <= job.last.training.samples <= 44


def rates_under(make_schedule, **options):
    """The two groups' rates at each optimiser step."""
    model, rates = toy.network(), []
    optimizer = two_groups(model)
    optimizer.register_step_pre_hook(lambda *_: rates.append([one["lr"] for one in optimizer.param_groups]))
    options = {"batch_size": BATCH, "epochs": EPOCHS, "micro_batch": 3} | options
    loop = Loop(model, optimizer, toy.dataset(SIZE), lr_scheduler=make_schedule(optimizer), **options)
    for _ in loop.epochs():
        for batch in loop.batches():
            loop.step(toy.loss(model, batch))
    return rates


def two_groups(model):
    return torch.optim.SGD(
        [{"params": model[0].parameters(), "lr": 0.01}, {"params": model[3].parameters()}], 0.1
    )


def test_a_function_gives_each_steps_rate_and_groups_keep_their_ratio(tmp_path):
    table = [0.1 / (step + 1) for step in range(12)]
    job = run_in_threads(tmp_path, lambda *_: rates_under(lambda _: table.__getitem__), [1, 1], sync={})
    for rates in job.values:
        torch.testing.assert_close(rates, [[rate / 10, rate] for rate in table])


@pytest.mark.parametrize("in_epochs", [False, True])
def test_timms_schedulers_give_the_rates_of_timms_own_loop(in_epochs):
    def make(optimizer):
        return CosineLRScheduler(optimizer, 12, warmup_t=2, warmup_lr_init=1e-3, t_in_epochs=in_epochs)

    schedule, expected = make(optimizer := two_groups(toy.network())), []
    for epoch in range(EPOCHS):
        for _ in range(4):
            expected.append([group["lr"] for group in optimizer.param_groups])
            schedule.step_update(len(expected))
        schedule.step(epoch + 1)
    assert rates_under(make) == expected


def test_torchs_schedulers_step_once_for_each_batch_of_a_batch_sampler():
    batches = [[0], list(range(1, 20)), [20, 21]]
    rates = rates_under(lambda one: torch.optim.lr_scheduler.ExponentialLR(one, 0.5), batch_sampler=batches)
    assert [rate for _, rate in rates] == pytest.approx([0.1 * 0.5**step for step in range(9)])


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda _: lambda step: None, r"lr_scheduler\(0\) must return a learning rate"),
        (lambda _: 0.1, "a scheduler or a function of the step"),
        (PlateauLRScheduler, "Register a plateau scheduler"),
    ],
)
@pytest.mark.filterwarnings("ignore:PlateauLRScheduler is deprecated")
def test_what_is_no_schedule_is_refused(make, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        rates_under(make)


def test_patience_and_best_work_within_one_pass(tmp_path):
    def train(*_):
        model = toy.network()
        optimizer = toy.OPTIMIZERS["sgd"](model.parameters())
        loop = Loop(model, optimizer, toy.dataset(5000), batch_size=4, steps=300, steps_per_epoch=5)
        for _ in loop.epochs():
            for batch in loop.batches():
                loop.step(toy.loss(model, batch))
            loop.report(error=abs(loop.global_step - 10))
        return loop.global_step

    goal = {"metric": "error", "mode": "min"}
    with ThreadedJob(tmp_path, train, stop=goal | {"patience": 2}, checkpoints={"best": goal}) as job:
        job.add(2)
        assert job.results() == [20, 20]
    assert (job.last.training.dataset_size, job.last.training.epochs) == (20, 60)  # Rungs count in these.
    assert "has not improved for 2 epochs" in job.last.conclusion
    assert [one.progress.samples for one in job.checkpoints if one.metrics["error"] == 0] == [40]
