"""Federated averaging on real worker processes, against McMahan et al.'s algorithm written out plainly."""

import hashlib
import os
import signal
from copy import deepcopy
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import TensorDataset

from shoal.protocol.progress import Budget
from shoal.protocol.worker_settings import read_worker_settings
from shoal.trainers import Gather, Loop
from shoal.trainers.data.shuffle import Shuffle
from shoal.trainers.data.sites import check_site_budget
from shoal.trainers.step.at_site import FreshOptimizers
from tests.support.forked_job import ForkedJob, keep
from tests.support.gate import Gate

pytestmark = pytest.mark.slow

SIZES = {"north": 23, "south": 5, "west": 14}
BATCH, ROUNDS, SEED = 4, 6, 3


@dataclass(frozen=True)
class Case:
    fraction: float = 1
    local_epochs: int = 1
    steps_per_epoch: int | None = None
    optimizer: str = "SGD"
    per_block: int = 1
    loader_workers: int = 0

    @property
    def spec(self):
        federated = {"sites": list(SIZES), "fraction": self.fraction, "local_epochs": self.local_epochs}
        return {"federated": federated, "workers": {"per_block": self.per_block}}


def data_at(site, size=None):
    generator = torch.Generator().manual_seed(SIZES[site])
    inputs = torch.randn(size or SIZES[site], 3, generator=generator, dtype=torch.float64)
    return TensorDataset(inputs, (inputs.sum(1, keepdim=True) + SIZES[site]).sin())


def first_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1)).double()


def optimizer_for(model, case, rate=0.05):
    momentum = {"momentum": 0.9} if case.optimizer == "SGD" else {}
    return getattr(torch.optim, case.optimizer)(model.parameters(), rate, **momentum)


def fedavg(case, lost=()):
    """The weights and the samples. A site in `lost`, which is given with its round, drops out of that."""
    model, samples = first_model(), dict.fromkeys(SIZES, 0)
    for round in range(ROUNDS):
        lots = sorted(SIZES, key=lambda site: hashlib.sha256(f"{SEED} {round} {site}".encode()).digest())
        trained = []
        for site in [one for one in lots[: max(1, int(case.fraction * 3 + 0.5))] if (one, round) not in lost]:
            own, data, size = deepcopy(model), data_at(site), SIZES[site]
            optimizer = optimizer_for(own, case, 0.05 * 0.8**round)
            order = torch.cat([torch.tensor(Shuffle(size, SEED, one)[range(size)]) for one in range(30)])
            order = order[samples[site] :]
            if case.steps_per_epoch:
                batches = order.split(BATCH)[: case.steps_per_epoch]
            else:
                batches = [
                    one for each in order.split(size)[: case.local_epochs] for one in each.split(BATCH)
                ]
            for batch in batches:
                inputs, targets = data[batch]
                optimizer.zero_grad()
                mse_loss(own(inputs), targets).backward()
                optimizer.step()
            samples[site] += (weight := sum(map(len, batches)))
            trained.append((weight, own.state_dict()))
        total = sum(weight for weight, _ in trained)
        model.load_state_dict(
            {name: sum(weight * one[name] for weight, one in trained) / total for name in model.state_dict()}
        )
    return model.state_dict(), samples


def script(case, dies_in=None, gate=None, size=None):
    site = read_worker_settings().site
    model, data = first_model(), data_at(site, size)
    optimizer = optimizer_for(model, case)
    loop = Loop(
        model,
        optimizer,
        data,
        batch_size=BATCH,
        epochs=ROUNDS,
        steps_per_epoch=case.steps_per_epoch,
        lr_scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8),
        loader_workers=case.loader_workers,
        seed=SEED,
    )
    for epoch in loop.epochs():
        for step, (inputs, targets) in enumerate(loop.batches()):
            assert loop.global_step == epoch
            if (epoch, step) == (dies_in, 1):
                os.kill(os.getpid(), signal.SIGKILL)
            if gate:
                gate.wait_at(epoch)
            loop.step(mse_loss(model(inputs), targets))
        assert loop.global_step == epoch + 1
        scores = loop.evaluate(data, lambda batch: {"inputs": Gather(batch[0])})
        assert torch.equal(scores["inputs"], data.tensors[0])
        loop.report(size=len(data))
    keep(loop, model.state_dict())


def start_sites(job, case, **arguments):
    """The first site leads."""
    blocks = []
    for site in SIZES:
        blocks.append(job.add(case.per_block, case, *arguments.get(site, ()), site=site))
        if len(blocks) == 1:
            job.until_block(blocks[0], "training")
    return blocks


def assert_matches(job, case, lost=()):
    status = job.finish()
    assert status.outcome == "succeeded", status.error
    weights, samples = fedavg(case, lost)
    torch.testing.assert_close(job.result(), weights, rtol=0, atol=1e-12)
    assert status.training.samples == sum(samples.values())
    last = job.checkpoints[-1]
    assert {name: site.trained for name, site in last.progress.sites.items()} == samples
    assert last.format == 2
    assert not job.of_kind("differed")
    return status


@pytest.mark.parametrize(
    "case",
    [
        Case(local_epochs=2, optimizer="Adam", loader_workers=1),
        Case(fraction=0.34, optimizer="Adagrad"),
        Case(fraction=0.67, steps_per_epoch=3, per_block=2),
    ],
    ids=["every site", "one site a round", "two sites of two workers"],
)
def test_the_weights_are_those_of_plain_federated_averaging(tmp_path, case):
    with ForkedJob(tmp_path, script, **case.spec) as job:
        start_sites(job, case)
        status = assert_matches(job, case)
    assert status.training.total_samples == status.training.samples
    assert not job.of_kind("warning")
    by_samples = sum(size * size for size in SIZES.values()) / sum(SIZES.values())
    assert [value for _, value in job.curve("size")] == pytest.approx([by_samples] * ROUNDS)


@pytest.mark.parametrize("site", ["north", "west"], ids=["the leader", "another"])
def test_a_killed_site_misses_one_round_and_its_replacement_carries_on_from_its_place(tmp_path, site):
    case = Case(steps_per_epoch=3)
    with ForkedJob(tmp_path, script, **case.spec) as job:
        start_sites(job, case, **{site: [2]})
        job.until(
            lambda status: status.training.holding == f"waiting for site {site}" and job.of_kind("lost")
        )
        job.add(1, case, site=site)
        status = assert_matches(job, case, lost=[(site, 2)])
    assert [event.message for event in job.of_kind("warning")] == [
        f"Site {site} was lost in epoch 2, which was averaged without it."
    ]
    assert "204 of 216 samples" in status.conclusion


def test_outer_momentum_does_not_move_the_weights_in_a_round_that_has_lost_its_only_site(tmp_path):
    case, results = Case(fraction=0.34, steps_per_epoch=3), []
    drawn = min(SIZES, key=lambda site: hashlib.sha256(f"{SEED} 2 {site}".encode()).digest())
    for dying in ({}, {drawn: [2]}):
        with ForkedJob(tmp_path / str(len(dying)), script, sync={"outer": "diloco"}, **case.spec) as job:
            start_sites(job, case, **dying)
            if dying:
                job.until_event("lost")
                job.add(1, case, site=drawn)
            job.finish()
        results.append(job.result())
    torch.testing.assert_close(*results, rtol=0, atol=1e-12)


def break_and_report():
    model = first_model()
    loop = Loop(model, optimizer_for(model, Case()), data_at("north"), batch_size=BATCH, epochs=1)
    for _ in loop.epochs():
        for inputs, targets in loop.batches():
            loop.step(mse_loss(model(inputs), targets))
            break
        loop.report(accuracy=1)


def test_a_report_on_a_sites_own_weights_after_a_break_is_warned_of(tmp_path):
    with ForkedJob(tmp_path, break_and_report, federated={"sites": ["north", "south"]}) as job:
        job.add(site="north")
        job.add(site="south")
        assert job.finish().training.samples == 2 * BATCH
    assert ["site's own weights" in event.message for event in job.of_kind("warning")] == [True]


def paused(folder, case):
    gate = Gate(2)
    with ForkedJob(folder, script, **case.spec) as job:
        blocks = start_sites(job, case, **dict.fromkeys(SIZES, (None, gate)))
        job.until(lambda _: gate.reached)
        job.retire(*blocks)
        gate.move_to()
        job.until(lambda status: all(block.state == "ended" for block in status.blocks))
    assert job.checkpoints[-1].progress.epoch == 3
    return job.checkpoints[-1].name


def test_a_pause_changes_nothing_and_its_checkpoint_holds_nothing_of_the_samples(tmp_path):
    case = Case(fraction=0.67, steps_per_epoch=3)
    name = paused(tmp_path, case)
    state = torch.load(tmp_path / f"storage/jobs/job/checkpoints/{name}/state.pt")
    assert "seeds" in state
    assert "data" not in state
    with ForkedJob(tmp_path, script, attempt=2, newest_checkpoint=name, **case.spec) as job:
        for site in reversed(SIZES):
            job.add(1, case, site=site)
        assert_matches(job, case)


def test_a_site_that_comes_back_with_another_data_set_fails_the_job(tmp_path):
    name = paused(tmp_path, Case())
    with ForkedJob(tmp_path, script, attempt=2, newest_checkpoint=name, **Case().spec) as job:
        start_sites(job, Case(), west=[None, None, 15])
        assert job.finish().error == "The data set of site west has 15 samples, but had 14 before"


def test_a_check_runs_at_every_site(tmp_path):
    with ForkedJob(tmp_path, script, check=True, **Case().spec) as job:
        start_sites(job, Case())
        status = job.finish()
    assert status.outcome == "succeeded", status.error
    assert status.training.samples == 5 * (8 + 5 + 8)


def compiled_script():
    """The first inputs of a compiled model are otherwise kept, for newcomers to warm up on."""
    model = first_model()
    compiled = torch.compile(model, backend="eager")
    optimizer = optimizer_for(model, Case())
    in_batches = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=20)
    loop = Loop(compiled, optimizer, data_at("south"), batch_size=BATCH, epochs=1, lr_scheduler=in_batches)
    for _ in loop.epochs():
        for inputs, targets in loop.batches():
            loop.step(mse_loss(compiled(inputs), targets))
    keep(loop, loop._session._worker.warm_up.example)


def test_no_batch_is_kept_to_warm_others_up_and_a_schedule_in_batches_is_warned_of(tmp_path):
    with ForkedJob(tmp_path, compiled_script, federated={"sites": ["south"]}) as job:
        job.add(site="south")
        assert job.finish().outcome == "succeeded"
        assert job.result() is None
    (warning,) = job.of_kind("warning")
    assert "lr_scheduler moves once a round. This OneCycleLR" in warning.message


def refused_script(arguments):
    model = first_model()
    arguments = {"dataset": data_at("south"), "batch_size": BATCH, "epochs": 1} | arguments
    Loop(model, optimizer_for(model, Case()), **arguments)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"epochs": None, "steps": 5}, "an epoch is a round: give the Loop epochs, not steps"),
        ({"batch_sampler": [[0, 1]], "batch_size": None}, "cannot train on a stream or with a batch_sampler"),
        ({"steps_per_epoch": 2}, "either the Loop's steps_per_epoch or the spec's federated.local_epochs"),
        ({}, "A round would take 120,000 steps at site south"),
    ],
)
def test_a_loop_that_cannot_be_federated_is_refused_at_its_start(tmp_path, arguments, error):
    federated = {"sites": ["south"], "local_epochs": 60_000}
    with ForkedJob(tmp_path, refused_script, arguments, federated=federated) as job:
        job.add(site="south")
        assert error in job.finish().error


def test_an_optimiser_that_has_stepped_is_refused():
    model = first_model()
    optimizer = optimizer_for(model, Case())
    model(data_at("south").tensors[0]).sum().backward()
    optimizer.step()
    with pytest.raises(ValueError, match="this SGD already has state"):
        FreshOptimizers([optimizer])


def test_a_session_of_an_adapter_is_refused():
    with pytest.raises(TypeError, match="A federated job trains through a Loop"):
        check_site_budget(Budget(10, 2, 1, "epochs"))
