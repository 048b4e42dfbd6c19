"""Fragments, against a reference written in plain PyTorch, and through the loss of a block."""

import copy
import itertools
import os
import signal
from dataclasses import replace
from datetime import timedelta

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from shoal.protocol.messages import NodeUnfit
from shoal.trainers import Loop
from shoal.trainers.sync import fragments
from tests.support import toy
from tests.support.forked_job import ForkedJob, keep, preload
from tests.support.process_job import ProcessJob, assert_each_sample_once
from tests.support.processes import wait_until
from tests.support.threaded_job import run_in_threads

pytestmark = pytest.mark.slow

preload(__name__)

SIZE, BATCH = 240, 6
SYNC = {"block_rounds": 4, "fragments": 2, "max_period": 12, "balance": False}
ROUND, LAG = 12, 2
FRAGMENTS = slice(0, 30), slice(30, 66)
"""The halves of the toy network, in whole rows."""


def in_plain_pytorch(blocks, local_steps=1, last_sent=SIZE, until=None):
    """The first worker's weights at the end, or after `until` steps. No fragment leaves after `last_sent`."""
    data, workers = toy.dataset(SIZE), sum(blocks)
    models = [copy.deepcopy(toy.network()) for _ in range(workers)]
    optimizers = [toy.OPTIMIZERS["sgd"](model.parameters()) for model in models]
    groups = [ranks.tolist() for ranks in torch.arange(workers).split(blocks)]
    batches = list(toy.global_batches(SIZE, BATCH, 1))

    def weights():
        return torch.stack([parameters_to_vector(model.parameters()).detach() for model in models])

    def put(vectors):
        for model, vector in zip(models, vectors, strict=True):
            vector_to_parameters(vector.clone(), model.parameters())

    def step(rank, indices):
        optimizers[rank].zero_grad()
        toy.loss(models[rank], data[indices]).backward()
        optimizers[rank].step()

    def block_means():
        return torch.cat([weights()[group].mean(dim=0).expand(len(group), -1) for group in groups])

    for start in range(0, len(batches), ROUND):
        steps, moves = batches[start : start + ROUND], 0
        for taken, batch in enumerate(steps, 1):
            for rank, indices in enumerate(batch.tensor_split(workers)):
                step(rank, indices)
            if taken % local_steps == 0:
                put(block_means())
            if taken % LAG == 0:
                put(weights() + moves)
                moves, span = torch.zeros_like(weights()), FRAGMENTS[(taken // LAG - 1) % 2]
                if taken + LAG < len(steps) and start + taken <= last_sent:
                    moves[:, span] = (weights().mean(dim=0) - block_means())[:, span]
            if start + taken == until:
                return models[0].state_dict()
        put(weights().mean(dim=0).expand(workers, -1))
    return models[0].state_dict()


def distance(state, other):
    return sum((state[name] - other[name]).square().sum() for name in state).sqrt()


@pytest.mark.parametrize(("blocks", "local_steps"), [([1, 1], 1), ([2, 1], 2), ([1, 3, 2], 4)], ids=str)
def test_each_fragment_s_mean_is_mixed_in_when_the_next_leaves(tmp_path, blocks, local_steps):
    sync = SYNC | {"local_steps": local_steps, "block_rounds": 4 // local_steps}
    job = run_in_threads(tmp_path, toy.script(SIZE, BATCH, 1), blocks, sync=sync)
    toy.assert_same(job.values, in_plain_pytorch(blocks, local_steps))


@pytest.mark.parametrize("compression", ["bf16", "qsgd8"])
def test_compressed_fragments_come_near_that_in_fewer_bytes(tmp_path, compression):
    script, expected = toy.script(SIZE, BATCH, 1), in_plain_pytorch([2, 1], 2)
    sync = SYNC | {"local_steps": 2, "block_rounds": 2}
    (tmp_path / "plain").mkdir()
    plain = run_in_threads(tmp_path / "plain", script, [2, 1], sync=sync)
    job = run_in_threads(tmp_path, script, [2, 1], sync=sync | {"compression": compression})
    toy.assert_same(job.values, job.values[0])
    unmixed = in_plain_pytorch([2, 1], 2, last_sent=0)
    assert distance(job.values[0], expected) < distance(unmixed, expected) / 4
    assert (job.last.training.fragments, job.last.training.compression) == (2, compression)
    assert job.last.training.sent_bytes < 0.6 * plain.last.training.sent_bytes


def test_no_progress_is_thrown_away_whatever_the_shapes_and_shares(tmp_path):
    """Under a linear loss no gradient depends on the weights, so only a lost move could change the result."""

    def train(*_):
        model = toy.seeded(lambda: nn.Conv2d(5, 3, (1, 2)).double().to(memory_format=torch.channels_last))
        model.scalar, model.empty = nn.Parameter(torch.tensor(0.0).double()), nn.Parameter(torch.empty(0))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        loop = Loop(model, optimizer, toy.dataset(280), batch_size=7, epochs=1)
        for _ in loop.epochs():
            for inputs, _ in loop.batches():
                images = torch.stack([inputs, inputs**2], dim=-1)[:, :, None]
                loop.step(model(images).mean() + model.scalar * inputs.mean())
        return model.state_dict()

    job = run_in_threads(tmp_path, train, [2, 1], sync={"local_steps": 2, "block_rounds": 4, "fragments": 8})
    toy.assert_same(job.values, train())


def train_until_lost(folder, signal_number=None):
    """The block that fails has sent its fragment of step 14. The others wait for the next after step 18."""
    model, passes = toy.network(), itertools.count(1)
    optimizer = toy.OPTIMIZERS["sgd"](model.parameters())
    loop = Loop(model, optimizer, toy.dataset(SIZE), batch_size=BATCH, epochs=1)
    for _ in loop.epochs():
        for batch in loop.batches():
            if (step := next(passes)) == 16 and signal_number:
                wait_until(lambda: len(list(folder.glob("*.reached"))) == 2)
                if signal_number == signal.SIGSTOP:  # It stands in for a supervisor's silence.
                    loop._session._coordinator.send(NodeUnfit("it is frozen"))
                os.kill(os.getpid(), signal_number)
            elif step == 18:
                (folder / f"{os.getpid()}.reached").touch()
            loop.step(toy.loss(model, batch))
            if step == 18:
                kept = copy.deepcopy(model.state_dict()), loop._session._cursor.position
    keep(loop, kept)


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_the_survivors_end_the_round_without_a_fragment_that_never_comes(tmp_path, signal_number):
    sync = SYNC | {"local_steps": 2, "block_rounds": 2}
    with ForkedJob(tmp_path, train_until_lost, tmp_path, sync=sync, workers={"min": 3}) as job:
        job.join(2)
        job.add(1, tmp_path, signal_number)
        job.until_samples(1)
        job.desired = replace(job.desired, min_workers=1)
        status = job.finish()
    assert (status.outcome, status.training.samples) == ("succeeded", SIZE), status.error
    assert [event.cost_samples for event in job.of_kind("lost")] == [ROUND * BATCH // 3]
    assert not job.of_kind("differed")
    weights, committed = job.result()
    assert committed == ROUND * BATCH + (18 - ROUND) * BATCH * 2 // 3
    toy.assert_same([weights], in_plain_pytorch([2, 1], 2, last_sent=14, until=18))


def test_each_sample_is_committed_once_through_a_join_and_a_retirement(tmp_path):
    sync = {"local_steps": 2, "fragments": 2, "compression": "bf16"}
    with ProcessJob(tmp_path, "tally.py", sync=sync, params={"samples": 1003}) as job:
        first, *_ = job.join(1, 1, 2)
        job.until(lambda status: status.training.fragments)
        job.retire(first.block)
        assert job.until_block(first.block, "ended").ending == "retired"
        assert_each_sample_once(job)
    assert not job.of_kind("lost")


def test_a_block_that_lives_but_sends_no_fragment_does_not_hold_the_other_for_ever(tmp_path, monkeypatch):
    monkeypatch.setattr(fragments, "LINK_TIMEOUT", timedelta(seconds=0.2))

    def train(_job, block, _rank):
        model = toy.network()
        loop = Loop(model, toy.OPTIMIZERS["sgd"](model.parameters()), toy.dataset(72), batch_size=6, epochs=1)
        for _ in loop.epochs():
            for batch in loop.batches():
                if block.endswith("1"):
                    wait_until(lambda: loop._session._coordinator.cut_short)
                loop.step(toy.loss(model, batch))
        return model.state_dict()

    job = run_in_threads(tmp_path, train, [1, 1], sync=SYNC)
    toy.assert_same(job.values, job.values[0])
    assert (job.last.training.samples, len(job.values)) == (72, 2)
