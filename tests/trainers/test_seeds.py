"""Random numbers follow the job's seed and its place in the data."""

import random

import numpy as np
import pytest
import torch
from torch import nn

from shoal.protocol.worker_settings import read_worker_settings
from shoal.trainers import Loop
from tests.support.forked_job import keep, run_alone, run_forked
from tests.support.gate import Gate
from tests.support.scenes import linear_loop, pause_at, resume

pytestmark = pytest.mark.slow


def draw():
    return [random.random(), np.random.rand(), torch.rand((), dtype=torch.float64).item()]


class Noise:
    def __len__(self):
        return 32

    def __getitem__(self, _):
        return torch.tensor(draw(), dtype=torch.float64)


def draws(folder, seed, loaders):
    torch.manual_seed(seed), np.random.seed(seed), random.seed(seed)
    model = nn.Linear(3, 1).double()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loop = Loop(model, optimizer, Noise(), batch_size=8, epochs=2, micro_batch=2, loader_workers=loaders)
    own, shared = [], []
    for _ in loop.epochs():
        shared += draw()
        for batch in loop.batches():
            own += batch.flatten().tolist() + draw()
            loop.evaluate([0], lambda _: {"noise": draw()[0]})
            own += draw()
            loop.step(nn.functional.dropout(model(batch)).square().mean())
            own += draw()
        shared += draw()
    settings = read_worker_settings()
    torch.save((own, shared), folder / f"{settings.block}-{settings.rank}.draws")
    keep(loop, model.state_dict())


def run(folder, seed=7, loaders=0, **spec):
    job = run_forked(folder, draws, folder, seed, loaders, **spec)
    return job.result(), [torch.load(path) for path in sorted(folder.glob("*.draws"))]


@pytest.mark.parametrize("loaders", [0, 2])
def test_no_draw_repeats_another_and_between_epochs_workers_draw_alike(tmp_path, loaders):
    _, workers = run(tmp_path, loaders=loaders, blocks=(2, 1))
    (shared,) = {tuple(shared) for _, shared in workers}
    everything = [*shared, *(number for own, _ in workers for number in own)]
    assert len(set(everything)) == len(everything) > 2 * 32 * 3


def test_a_seeded_job_repeats_whatever_loads_its_batches_and_another_seed_does_not(tmp_path):
    sync = {"local_steps": 2, "compression": "qsgd4"}
    (weights, numbers), (again, numbers_again), (_, others) = (
        run(tmp_path / f"{seed}-{loaders}", seed, loaders, sync=sync)
        for seed, loaders in [(7, 0), (7, 2), (8, 0)]
    )
    torch.testing.assert_close(weights, again, rtol=0, atol=0)
    assert numbers == numbers_again
    assert not set(numbers[0][0]) & set(others[0][0])


def draws_in_each_step(gate):
    model, loop = linear_loop()
    drawn = loop.register("drawn", {})
    for _ in loop.epochs():
        for batch in loop.batches():
            gate.wait(loop)
            drawn[loop.global_step] = draw()
            loop.step(model(batch).mean())
    keep(loop, drawn)


def test_a_resumed_job_draws_on_and_does_not_repeat_its_first_steps(tmp_path):
    drawn = resume(pause_at(tmp_path, draws_in_each_step, 40), draws_in_each_step).result()
    assert len({number for step in drawn.values() for number in step}) == 12 * 3
    assert drawn == run_alone(tmp_path / "alone", draws_in_each_step, Gate())


def unseeded_split():
    data, held_out = torch.utils.data.random_split(torch.arange(160.0).view(40, 4), [32, 8])
    model, loop = linear_loop(data, epochs=1)
    for _ in loop.epochs():
        for batch in loop.batches():
            loop.step(model(batch).mean())
        seen = loop.evaluate(
            range(2), lambda index: {f"worker {index.item()}": sum(held_out.indices)}, batch_size=1
        )
    keep(loop, seen)


def test_workers_agree_on_a_split_that_the_script_did_not_seed(tmp_path):
    first, second = run_forked(tmp_path, unseeded_split).result().values()
    assert first == second
