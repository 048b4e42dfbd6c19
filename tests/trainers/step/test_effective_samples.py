"""A budget in effective samples: its mathematics, and real jobs against the same at a fixed batch."""

import csv
import math
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from torch import nn

from shoal.protocol.ledger import ledger_for
from shoal.protocol.progress import Budget
from shoal.service.coordinator.outbox import Outbox
from shoal.service.coordinator.rounds.noise import NoiseScale, efficiency
from shoal.service.coordinator.rounds.pacing import Pacing
from shoal.spec import JobSpec
from shoal.storage.checkpoints import FORMAT, PLAIN_FORMAT
from shoal.trainers import Loop, Shards
from shoal.trainers.step.batch_scaling import BatchScaling
from tests.support.forked_job import ForkedJob, keep
from tests.support.gate import Gate
from tests.support.noisy_gradients import noisy_gradients
from tests.support.traces import trace_folder

SIZE, BATCH, EPOCHS, LARGE = 1003, 8, 4, 64
STEPS = math.ceil(SIZE / BATCH)
EFFECTIVE = {"max": LARGE, "effective_samples": True}


def test_the_efficiency_is_what_a_step_gains_on_a_noisy_quadratic():
    """The loss is |w|²/2 and |w| is 1, so the noise scale is a sample's variance. Rates are searched for."""
    noise = torch.randn(4000, 256, 4, generator=torch.Generator().manual_seed(0)) * math.sqrt(40 / 4)
    weights, rates = torch.full((4,), 0.5), torch.linspace(0, 1, 201)[:, None, None]

    def best_fall(batch):
        gradients = weights + noise[:, :batch].mean(1)
        return 1 - (weights - rates * gradients).square().sum(-1).mean(-1).min().item()

    for batch in (32, 256):
        assert efficiency(batch, 8, 40) * batch / 8 == pytest.approx(
            best_fall(batch) / best_fall(8), rel=0.05
        )


@pytest.mark.parametrize("batch", [256, 1024, 4096])
def test_it_gives_the_steps_that_pollux_s_runs_of_cifar_10_took(batch):
    with (trace_folder("pollux") / f"traces/cifar10/validation-{batch}.csv").open() as file:
        epochs = [{name: float(value) for name, value in row.items()} for row in csv.DictReader(file)]
    steps = 0
    for before, epoch in pairwise(epochs):
        noise_scale = 128 * epoch["grad_var"] / epoch["grad_sqr"]
        steps += (epoch["progress"] - before["progress"]) * 128 / batch / efficiency(batch, 128, noise_scale)
    assert steps == pytest.approx(epochs[-1]["iteration"] - epochs[0]["iteration"], rel=0.03)


@pytest.mark.parametrize("wild", [(math.nan, 1), (1, math.inf), (1e308, 1e308), (1e300, -1e300), (-1e9, 1)])
def test_wild_estimates_leave_a_step_between_one_of_the_script_s_and_its_whole_batch(wild):
    noise = NoiseScale()
    for estimate in [(40, 1)] * 8 + [wild] * 3:
        noise.note(*estimate)
    assert noise.value is None or BATCH <= LARGE * efficiency(LARGE, BATCH, noise.value) < LARGE
    if not all(map(math.isfinite, wild)):
        assert noise.value == pytest.approx(40)


def test_without_a_noise_scale_the_batch_stays_the_script_s():
    budget = Budget(SIZE, BATCH, SIZE)
    pacing = Pacing(JobSpec(command="train", adaptive_batch=EFFECTIVE), budget, Outbox(lambda: 0.0))
    plan = pacing.plan(ledger_for(budget), LARGE)
    assert (plan.batch_size, plan.efficiency) == (BATCH, 1)


def train(gate, optimizer="SGD", stream=False, **options):
    """How far the weights have moved says how much was learnt, and the schedule allows no extra step."""
    model, data = nn.Linear(200, 1, bias=False).double(), noisy_gradients(SIZE)
    nn.init.zeros_(model.weight)
    optimizer = getattr(torch.optim, optimizer)(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, EPOCHS * STEPS, cycle_momentum=False)
    data = Shards(range(5), data.chunk(5).__getitem__, buffer=10) if stream else data
    loop = Loop(model, optimizer, data, batch_size=BATCH, epochs=EPOCHS, lr_scheduler=schedule, **options)
    hooks = loop.register("hooks", {"calls": 0})
    loop.after_step(lambda: hooks.update(calls=hooks["calls"] + 1))
    for _ in loop.epochs():
        for batch in loop.batches():
            gate.wait(loop)
            loop.step(model(batch).mean())
        loop.report(step=loop.global_step)
    keep(loop, (model.weight.detach(), hooks["calls"]))


def start(job, wanted=LARGE):
    job.desired = replace(job.desired, batch_size=wanted)
    job.status()
    return job


def run(folder, *arguments, blocks=(1, 1), wanted=LARGE, **spec):
    spec = {"sync": {}, "workers": {"min": sum(blocks)}} | spec
    with ForkedJob(folder, train, Gate(), *arguments, **spec) as job:
        start(job, wanted).join(*blocks[:-1])
        job.add(blocks[-1])
        job.last = job.finish()
    assert job.last.outcome == "succeeded", job.last.error
    return job


def moved(job):
    return job.result()[0].mean().item()


def assert_learnt_as_much(jobs, fixed, rel=0.1):
    """A rollback reports an epoch again."""
    steps, last = {point for job in jobs for point in job.curve("step")}, jobs[-1].last
    assert sorted(steps) == [(SIZE * epoch, STEPS * epoch) for epoch in range(1, EPOCHS + 1)]
    assert jobs[-1].result()[1] == EPOCHS * STEPS
    assert moved(jobs[-1]) == pytest.approx(moved(fixed), rel=rel)
    assert last.training.samples == last.training.total_samples == EPOCHS * SIZE
    assert last.training.raw_samples > 1.5 * EPOCHS * SIZE
    assert f"effective samples, which took {last.training.raw_samples:,}" in last.conclusion


@pytest.fixture(scope="module")
def fixed(tmp_path_factory):
    return run(tmp_path_factory.mktemp("fixed"), blocks=[1])


@pytest.mark.slow
def test_sgd_moves_as_far_as_at_the_fixed_batch_and_on_raw_samples_it_does_not(tmp_path, fixed):
    job = run(tmp_path / "effective", adaptive_batch=EFFECTIVE)
    assert_learnt_as_much([job], fixed, rel=0.03)
    assert job.checkpoints[-1].format == FORMAT
    raw = run(tmp_path / "raw", adaptive_batch={"max": LARGE})
    assert moved(raw) / moved(fixed) < 0.6
    assert raw.last.training.raw_samples is None


@pytest.mark.slow
def test_so_does_adam(tmp_path):
    options = {"blocks": [1]}
    job = run(tmp_path / "effective", "Adam", adaptive_batch=EFFECTIVE, **options)
    assert_learnt_as_much([job], run(tmp_path / "fixed", "Adam", **options), rel=0.05)


def test_adamw_s_weights_decay_as_in_the_steps_that_one_counts_as():
    weight = torch.ones(1, requires_grad=True)
    adamw = torch.optim.AdamW([weight], lr=0.01, weight_decay=0.1)
    (group,), weight.grad = adamw.param_groups, torch.zeros(1)
    group.update(BatchScaling(8, 64, noise_scale=48, efficiency=0.5).settings(adamw, group))
    adamw.step()
    assert weight.item() == pytest.approx(0.999**4, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
def test_a_batch_that_is_never_raised_changes_no_bit(tmp_path, stream):
    options = {"wanted": BATCH // 2 if stream else BATCH, "sync": {"local_steps": 3, "warmup": 0.3}}
    job = run(tmp_path / "effective", "Adam", stream, adaptive_batch=EFFECTIVE | {"min": 4}, **options)
    plain = run(
        tmp_path / "plain", "Adam", stream, adaptive_batch={"max": LARGE}, **options | {"wanted": None}
    )
    assert torch.equal(job.result()[0], plain.result()[0])
    assert job.checkpoints[-1].progress == plain.checkpoints[-1].progress
    assert job.checkpoints[-1].format == PLAIN_FORMAT
    assert ["never falls below the script's 8" in one.message for one in job.of_kind("warning")] == [True]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sync", "stream"),
    [
        ({}, False),
        ({}, True),
        ({"local_steps": 2, "overlap": True}, False),
        ({"local_steps": 2, "staleness": 2}, True),
        ({"local_steps": 2, "fragments": 2}, False),
    ],
)
def test_a_lost_block_a_rollback_and_a_pause_keep_the_count(tmp_path, fixed, sync, stream):
    gate = Gate(1200)
    spec = {
        "sync": sync,
        "workers": {"max": 3},
        "adaptive_batch": EFFECTIVE,
        "checkpoints": {"every_s": 0.01},
    }

    def train_to(position):
        gate.move_to(position)
        return first.until(lambda _: gate.reached)

    with ForkedJob(tmp_path, train, gate, "SGD", stream, **spec) as first:
        first.desired = replace(first.desired, min_workers=3)
        start(first)
        blocks = [*first.join(1, 1), first.add()]
        assert train_to(1200).training.batch_size == LARGE
        first.desired = replace(first.desired, min_workers=1)
        first.status()
        first.processes[blocks[0]][0].kill()
        train_to(1800)
        for block in blocks[1:]:
            first.processes[block][0].kill()
            first.until_block(block, "ended")
        gate.move_to(2500)
        last = first.add()
        train_to(2500)
        first.retire(last)
        gate.move_to()
        first.until_block(last, "ended")
    assert first.of_kind("restored")
    with ForkedJob(tmp_path, train, gate, "SGD", stream, attempt=2, **spec) as second:
        start(second).add(2)
        second.last = second.finish()
    assert second.last.outcome == "succeeded", second.last.error
    assert_learnt_as_much([first, second], fixed)
