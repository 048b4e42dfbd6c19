"""Where workers differ, they are made to agree or the job is refused, and the difference is named."""

import copy
import os
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from shoal.trainers import Loop
from shoal.trainers.data.fingerprint import DatasetFingerprint
from tests.support import toy
from tests.support.forked_job import keep, run_alone
from tests.support.gate import Gate
from tests.support.scenes import epochs_of, grow_at, linear_loop, pause_at, resume
from tests.support.threaded_job import run_in_threads

pytestmark = pytest.mark.slow


class Made:
    def __init__(self, make):
        self._make = make

    def __len__(self):
        return 100

    def __getitem__(self, index):
        return self._make(index)


def picture(index):
    return Image.fromarray(np.random.RandomState(index).randint(255, size=(9, 9, 3), dtype=np.uint8))


def privately_flipped(seed):
    rng = np.random.default_rng(seed)
    return lambda index: (np.arange(4.0)[:: rng.choice([1, -1])] + index, index)


@pytest.mark.parametrize(
    ("one", "other", "where"),
    [
        (lambda i: (i, i % 10), lambda i: (i, (i + 1) % 10), r"\[1\]"),
        (lambda i: {"text": f"a{i}"}, lambda i: {"text": f"b{i}"}, r"\['text'\]"),
        (lambda i: torch.arange(50) + i, lambda i: torch.arange(50).flip(0) + i, ""),
        (picture, lambda i: picture(i + 1), ""),
        (lambda i: (torch.rand(3), i), lambda i: (torch.rand(3), i + 1), r"\[1\]"),
        (privately_flipped(0), lambda i: (privately_flipped(1)(i)[0], i + 1), r"\[1\]"),
    ],
)
def test_other_data_is_refused_with_a_sample_that_shows_it(one, other, where):
    with pytest.raises(RuntimeError, match=rf"not the job's.*dataset\[\d+\]{where}\. "):
        DatasetFingerprint(Made(other)).load_state_dict(DatasetFingerprint(Made(one)).state_dict())


@pytest.mark.parametrize(
    "make",
    [
        lambda _: lambda i: torch.rand(3) + np.random.rand() + i,
        privately_flipped,
        lambda worker: lambda i: (f"/workers/{worker}/{i}.png", picture(i), None, object()),
        lambda worker: lambda i: torch.linspace(0, i, 99) * (1 + 1e-7 * worker),
    ],
)
def test_augmentation_paths_and_rounding_are_not_other_data(make):
    jobs = DatasetFingerprint(Made(make(0))).state_dict()
    for worker in range(1, 20):
        own = DatasetFingerprint(Made(make(worker)))
        own.load_state_dict(jobs)
        assert own.state_dict() == jobs


def built_differently(gate, names="ab", shift=0):
    layers = nn.Sequential()
    for name in names:
        layers.add_module(name, nn.Linear(4, 4))
    list(epochs_of(*linear_loop(torch.arange(128.0).view(32, 4).cos() + shift, layers), gate))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["ba"], "has b.weight where the job's has a.weight"), (["ab", 1], "data set is not")],
)
def test_a_newcomer_with_another_model_or_other_data_fails_the_job(tmp_path, arguments, cause):
    assert cause in grow_at(tmp_path, built_differently, 8, second=arguments).last.error


def test_a_worker_with_another_seed_takes_the_jobs(tmp_path):
    seen = Counter()

    def train(_job, block, _rank):
        model, loop = linear_loop(torch.arange(200.0).repeat(4, 1).T / 256, epochs=1, seed=int(block[-1]))
        for _ in loop.epochs():
            for batch in loop.batches():
                seen.update(batch[:, 0].tolist())
                loop.step(model(batch).mean())

    run_in_threads(tmp_path, train, [1, 1])
    assert list(seen.values()) == [1] * 200


def test_a_frozen_average_and_a_second_network_end_each_epoch_as_the_leaders(tmp_path):
    def train(*_):
        student, critic = toy.network(), toy.network()
        model = nn.ModuleDict({"student": student, "teacher": copy.deepcopy(student).requires_grad_(False)})
        loop = Loop(
            model, torch.optim.SGD(student.parameters(), 0.05), toy.dataset(64), batch_size=8, epochs=2
        )
        loop.register("critic", critic)
        sums = loop.register("sums", {"inputs": 0.0})
        own = torch.optim.SGD(critic.parameters(), 0.05)
        for _ in loop.epochs():
            for batch in loop.batches():
                own.zero_grad()
                toy.loss(critic, batch).backward()
                own.step()
                loop.step(toy.loss(student, batch))
                sums["inputs"] += batch[0].sum().item()
                for average, weights in zip(model["teacher"].parameters(), student.parameters(), strict=True):
                    average.lerp_(weights.detach(), 0.1)
            after_batches, own_sum = copy.deepcopy([model.state_dict(), critic.state_dict()]), sums["inputs"]
        return [*after_batches, sums], own_sum

    job = run_in_threads(tmp_path, train, [2, 1])
    toy.assert_same([state for state, _ in job.values], job.values[0][0])
    assert len({own_sum for _, own_sum in job.values}) == 3
    named = [
        event.message.split(".")[0].removeprefix("Workers differed in ") for event in job.of_kind("differed")
    ]
    assert named == ["the model", "the registered 'critic'", "the registered 'sums'"]


def test_workers_that_agree_are_not_said_to_differ(tmp_path):
    job = run_in_threads(
        tmp_path, toy.script(64, 8, 3, "adamw", lambda: toy.network(batch_norm=True)), [2, 1]
    )
    assert job.last.outcome == "succeeded"
    assert not job.of_kind("differed") + job.of_kind("warning")


def warms_up_by_hand(gate, after_step):
    model = nn.Linear(4, 1).double()
    nn.init.ones_(model.weight), nn.init.ones_(model.bias)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    _, loop = linear_loop(torch.arange(128.0).view(32, 4).cos().double(), model, optimizer=optimizer)
    steps = 0
    for _ in loop.epochs():
        for batch in loop.batches():
            gate.wait(loop)
            steps += 1
            if not after_step:
                optimizer.param_groups[0]["lr"] = 0.01 * steps
            loop.step(model(batch).square().mean())
            if after_step:
                optimizer.param_groups[0]["lr"] = 0.01 * (steps + 1)
    keep(loop, model.state_dict())
    torch.save(model.state_dict(), f"../../{os.getpid()}.weights")


@pytest.mark.parametrize("after_step", [False, True])
def test_a_newcomer_that_restarts_a_warm_up_steps_at_the_leaders_rate(tmp_path, after_step):
    job = grow_at(tmp_path / "job", warms_up_by_hand, 40, [after_step])
    alone = run_alone(tmp_path / "a/b/alone", warms_up_by_hand, Gate(), after_step)
    first, second = (torch.load(path) for path in (tmp_path / "job").glob("*.weights"))
    toy.assert_same([first, second], alone)
    assert "loop.global_step" in job.of_kind("warning")[0].message


def test_a_warm_up_that_restarts_after_a_pause_fails_the_job(tmp_path):
    job = resume(pause_at(tmp_path, warms_up_by_hand, 40, False), warms_up_by_hand, False)
    assert "a count that began again" in job.last.error


def test_a_registered_meter_is_each_workers_own_until_it_has_been_reported(tmp_path):
    class Meter:
        total = 0.0

        def state_dict(self):
            return {"total": self.total}

        def load_state_dict(self, state):
            self.total = state["total"]

    def train(*_):
        model, loop = linear_loop(torch.arange(32.0).repeat(4, 1).T / 32, epochs=1)
        meter = loop.register("meter", Meter())
        for _ in loop.epochs():
            for batch in loop.batches():
                meter.total += batch[:, 0].sum().item()
                loop.step(model(batch).mean())
            loop.report(total=meter.total)

    assert run_in_threads(tmp_path, train, [1, 1]).curve("total") == [(32, sum(range(32)) / 32 / 2)]
