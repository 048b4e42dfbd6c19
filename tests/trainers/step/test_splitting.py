"""What trains on one worker trains on several, however the batch is split."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from shoal.trainers import Loop
from tests.support import toy
from tests.support.forked_job import ForkedJob, keep
from tests.support.gate import Gate
from tests.support.scenes import epochs_of, linear_loop
from tests.support.threaded_job import run_in_threads

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("size", "batch_size", "micro_batch", "spec"),
    [
        (18, 8, None, {}),
        (19, 4, None, {"sync": {}}),
        (30, 15, 4, {"sync": {}}),
        (18, 6, 2, {}),
        (80, 6, None, {"adaptive_batch": {"max": 12}}),
    ],
)
def test_batch_norm_never_gets_a_lone_sample(tmp_path, size, batch_size, micro_batch, spec):
    script = toy.script(size, batch_size, 2, model=lambda: toy.network(True), micro_batch=micro_batch)
    assert run_in_threads(tmp_path, script, [2, 1], **spec).last.training.samples == 2 * size


def test_a_scripts_own_zero_grad_does_not_undo_a_steps_earlier_passes():
    model = toy.network()
    optimizer = toy.OPTIMIZERS["sgd"](model.parameters())
    loop = Loop(model, optimizer, toy.dataset(20), batch_size=8, epochs=2, micro_batch=3)
    for _ in loop.epochs():
        for batch in loop.batches():
            optimizer.zero_grad(set_to_none=False)
            loop.step(toy.loss(model, batch))
    toy.assert_same([model.state_dict()], toy.plain_pytorch(20, 8, 2))


def test_sparse_gradients_stay_sparse(tmp_path):
    def train(*_):
        model = toy.seeded(lambda: nn.Embedding(20, 3, sparse=True).double())
        loop = Loop(model, torch.optim.SparseAdam(model.parameters()), range(20), batch_size=6, epochs=2)
        list(epochs_of(model, loop))
        return model.state_dict()

    toy.assert_same(run_in_threads(tmp_path, train, [2, 1], sync={}).values, train())


def notes_its_passes(gate, sizes):
    model, loop = linear_loop(batch_size=16)
    for _ in loop.epochs():
        for batch in loop.batches():
            gate.wait(loop)
            with sizes.open("a") as file:
                print(len(batch), file=file)
            loop.step(model(batch).mean())


def test_a_lost_blocks_samples_come_in_passes_of_the_size_that_was_checked(tmp_path):
    gate = Gate(16)
    with ForkedJob(tmp_path, notes_its_passes, gate, tmp_path / "sizes", sync={}, workers={"min": 4}) as job:
        _, large = job.join(1)[0], job.add(3)
        job.until(lambda _: gate.reached)
        job.processes[large][0].kill()
        job.until_block(large, "ended")
        gate.move_to()
        assert job.until_event("waiting").samples == 32
    assert set((tmp_path / "sizes").read_text().split()) == {"4"}


def test_a_job_trains_on_while_a_raised_minimum_is_on_its_way(tmp_path):
    gate = Gate(16)
    with ForkedJob(tmp_path, notes_its_passes, gate, tmp_path / "sizes", sync={}) as job:
        job.add()
        job.until(lambda _: gate.reached)
        job.desired = replace(job.desired, min_workers=2)
        job.status()
        gate.move_to(48)
        assert job.until(lambda _: gate.reached).training.holding is None
        second = job.add()
        job.until_block(second, "ready")
        gate.move_to(64)
        job.until(lambda _: gate.reached)
        job.retire(second)
        gate.move_to()
        job.until_event("waiting")
        third = job.add()
        job.finish()
    waiting, joined = job.of_kind("waiting")[0], job.of_kind("joined")[-1]
    assert third in joined.message
    assert joined.cost_s > 0.9 * (joined.at - waiting.at)


def test_one_image_for_each_worker_leaves_none_idle(tmp_path):
    def train(*_):
        _, loop = linear_loop(torch.ones(4, 1, 2, 2), nn.BatchNorm2d(1), batch_size=2, epochs=1)
        return [len(batch) for _ in loop.epochs() for batch in loop.batches()]

    assert run_in_threads(tmp_path, train, [1, 1]).values == [[1, 1]] * 2


def counts_steps(gate, size):
    model, loop = linear_loop(torch.ones(size, 4), epochs=2)
    count = loop.register("count", {"steps": 0})
    for _ in loop.epochs():
        for batch in loop.batches():
            loop.step(model(batch).mean())
            count["steps"] += 1
        gate.wait(loop)
    keep(loop, count["steps"])


@pytest.mark.parametrize(("size", "restores"), [(12, 0), (9, 1)])
def test_a_step_counts_though_the_only_block_that_had_its_batch_is_lost(tmp_path, size, restores):
    gate = Gate(size)
    with ForkedJob(tmp_path, counts_steps, gate, size, sync={}, workers={"min": 2}) as job:
        leader, _ = job.join(1)[0], job.add()
        job.until(lambda _: gate.reached)
        job.desired = replace(job.desired, min_workers=1)
        job.processes[leader][0].kill()
        job.until_event("lost")
        job.add()
        gate.move_to()
        job.finish()
    assert (job.result(), len(job.of_kind("restored"))) == (4, restores)
