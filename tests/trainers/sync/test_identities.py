"""The identities of hierarchical local SGD, against references written in plain PyTorch."""

import copy

import pytest
import torch
from torch import nn

from shoal.trainers import Loop
from tests.support import toy
from tests.support.threaded_job import run_in_threads

pytestmark = pytest.mark.slow

EXACT = {"local_steps": 1, "block_rounds": 1}


def flat_local_sgd(workers, period, size, batch_size, epochs, model=toy.network, outer=None):
    """Each replica keeps its own optimiser, and all take the mean by samples every `period` steps."""
    anchor, data = model(), toy.dataset(size)
    replicas = [copy.deepcopy(anchor) for _ in range(workers)]
    optimizers = [toy.OPTIMIZERS["sgd"](replica.parameters()) for replica in replicas]
    outer = torch.optim.SGD(anchor.parameters(), **outer or {"lr": 1})
    batches = list(toy.global_batches(size, batch_size, epochs))
    per_epoch = len(batches) // epochs
    seen = [0] * workers
    for step, batch in enumerate(batches):
        for rank, indices in enumerate(batch.tensor_split(workers)):
            if len(indices):
                optimizers[rank].zero_grad()
                toy.loss(replicas[rank], data[indices]).backward()
                optimizers[rank].step()
                seen[rank] += len(indices)
        if (step % per_epoch + 1) % period == 0 or (step + 1) % per_epoch == 0:
            states = [replica.state_dict() for replica in replicas]
            for name, tensor in anchor.state_dict(keep_vars=True).items():
                mean = sum(n * state[name].double() for n, state in zip(seen, states, strict=True)) / sum(
                    seen
                )
                if tensor.requires_grad:
                    tensor.grad = tensor.detach() - mean
                else:
                    tensor.copy_(mean if tensor.is_floating_point() else states[0][name])
            outer.step()
            for replica in replicas:
                replica.load_state_dict(anchor.state_dict())
            seen = [0] * workers
    return anchor.state_dict()


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@pytest.mark.parametrize("blocks", [[1], [3], [2, 1]])
def test_periods_of_one_are_synchronous_training(tmp_path, blocks, optimizer):
    # The last batch has one sample, which leaves the other workers with none.
    problem = (49, 16, 2, optimizer)
    job = run_in_threads(tmp_path, toy.script(*problem, micro_batch=4), blocks, sync=EXACT)
    toy.assert_same(job.values, toy.plain_pytorch(*problem))


def test_one_block_with_one_local_step_is_synchronous_whatever_its_rounds(tmp_path):
    problem = (49, 8, 2, "adamw")
    job = run_in_threads(tmp_path, toy.script(*problem), [2], sync={"local_steps": 1, "block_rounds": 3})
    toy.assert_same(job.values, toy.plain_pytorch(*problem))


def test_warm_up_is_synchronous(tmp_path):
    problem = (48, 8, 1, "adamw")
    job = run_in_threads(tmp_path, toy.script(*problem), [1, 1], sync={"local_steps": 4, "warmup": 1})
    toy.assert_same(job.values, toy.plain_pytorch(*problem))


@pytest.mark.parametrize(
    ("blocks", "local_steps", "block_rounds", "period"),
    [([2, 1], 3, 1, 3), ([3], 2, 3, 2), ([1, 1, 1], 2, 2, 4)],
    ids=["one block round", "a single block", "blocks of one"],
)
def test_flat_local_sgd_is_a_special_case(tmp_path, blocks, local_steps, block_rounds, period):
    def model():
        return toy.network(batch_norm=True)

    sync = {"local_steps": local_steps, "block_rounds": block_rounds}
    job = run_in_threads(tmp_path, toy.script(110, 11, 2, model=model), blocks, sync=sync)
    toy.assert_same(job.values, flat_local_sgd(3, period, 110, 11, 2, model))


def test_a_worker_left_with_nothing_has_no_weight(tmp_path):
    job = run_in_threads(tmp_path, toy.script(37, 9, 2), [1, 2], sync={"local_steps": 2})
    toy.assert_same(job.values, flat_local_sgd(3, 2, 37, 9, 2))


@pytest.mark.parametrize(
    ("outer", "settings"),
    [
        ("diloco", {"lr": 0.7, "momentum": 0.9, "nesterov": True}),
        ("bmuf", {"lr": 1, "momentum": 0.5, "nesterov": True}),
    ],
)
def test_outer_optimisers_match_torch_and_leave_buffers_to_the_plain_mean(tmp_path, outer, settings):
    def model():
        return toy.network(batch_norm=True)

    job = run_in_threads(
        tmp_path, toy.script(96, 8, 2, model=model), [1, 1], sync={"local_steps": 3, "outer": outer}
    )
    toy.assert_same(job.values, flat_local_sgd(2, 3, 96, 8, 2, model, settings))


@pytest.mark.parametrize("blocks", [[1, 1], [2, 2]])
def test_overlap_throws_no_progress_away(tmp_path, blocks):
    """Under a linear loss no gradient depends on the weights, so staleness cannot change the result."""

    def train(*_):

        model = toy.seeded(lambda: nn.Linear(5, 1).double())
        loop = Loop(
            model, torch.optim.SGD(model.parameters(), lr=0.1), toy.dataset(160), batch_size=8, epochs=2
        )
        for _ in loop.epochs():
            for inputs, _ in loop.batches():
                loop.step(model(inputs).mean())
        return model.state_dict()

    job = run_in_threads(tmp_path, train, blocks, sync={"local_steps": 2, "block_rounds": 2, "overlap": True})
    toy.assert_same(job.values, train())


@pytest.mark.parametrize("sync", ["auto", {"qsr_alpha": 0.04, "overlap": True}])
def test_workers_agree_while_the_periods_change(tmp_path, sync):
    def train(*_):
        model = toy.network()
        optimizer = toy.OPTIMIZERS["sgd"](model.parameters())
        waves = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 12, eta_min=0.02)
        loop = Loop(model, optimizer, toy.dataset(96), batch_size=6, epochs=2, lr_scheduler=waves)
        for _ in loop.epochs():
            for batch in loop.batches():
                loop.step(toy.loss(model, batch))
        return model.state_dict()

    job = run_in_threads(tmp_path, train, [2, 1], sync=sync)
    toy.assert_same(job.values, job.values[0])
    assert job.last.training.local_steps * job.last.training.block_rounds > 1
    assert job.last.training.time_s.keys() >= {"compute", "input", "block_averaging", "evaluation", "resize"}


class Awkward(nn.Module):
    """Frozen, tied and unused parameters, a channels-last one, and buffers that must not be disturbed."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(5, 4).requires_grad_(False)
        self.conv = nn.Conv2d(2, 2, (2, 1), padding=(1, 0)).to(memory_format=torch.channels_last)
        self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 6)
        self.second.weight = self.first.weight
        self.unused = nn.Linear(3, 3)
        self.register_buffer("mask", torch.tensor([0.0, -torch.inf, 0.1]))
        self.register_buffer("flags", torch.tensor([True, False]))
        self.register_buffer("large", torch.tensor(2**62 + 1))

    def forward(self, inputs):
        hidden = self.conv(self.frozen(inputs).view(-1, 2, 2, 1)).flatten(1)
        return self.second(self.first(hidden).tanh())[:, :2]


def test_awkward_models_train_as_they_do_alone(tmp_path):
    def model():
        return toy.seeded(lambda: Awkward().double())

    job = run_in_threads(tmp_path, toy.script(40, 8, 2, "adamw", model), [2, 1], sync=EXACT)
    toy.assert_same(job.values, toy.plain_pytorch(40, 8, 2, "adamw", model))


@pytest.mark.parametrize("sync", [EXACT, {"local_steps": 2, "block_rounds": 2}])
def test_mixed_dtypes_end_the_same_on_every_worker(tmp_path, sync):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.low, self.high = nn.Linear(5, 4).bfloat16(), nn.Linear(4, 2)

        def forward(self, inputs):
            return self.high(self.low(inputs.bfloat16()).float()).double()

    job = run_in_threads(tmp_path, toy.script(64, 8, 1, model=lambda: toy.seeded(Mixed)), [2, 1], sync=sync)
    toy.assert_same(job.values, job.values[0])
    assert job.values[0]["low.weight"].dtype == torch.bfloat16
    assert not torch.equal(job.values[0]["low.weight"], toy.seeded(Mixed).low.weight)
