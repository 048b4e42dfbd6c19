"""Exact steps that workers take without the coordinator, and blocks that are lost in the midst of them."""

import os
import signal
import threading
from collections import Counter

import pytest
import torch

from shoal.protocol import messages as m
from shoal.service.coordinator.attempt import Attempt
from shoal.service.coordinator.control import DesiredState
from shoal.service.coordinator.rounds import stints
from shoal.trainers import Loop
from shoal.trainers.sync import layout
from shoal.trainers.sync.transport_thread import TransportThread
from tests.support import toy
from tests.support.forked_job import ForkedJob, keep
from tests.support.processes import wait_until
from tests.support.threaded_job import run_in_threads

SIZE, BATCH = 300, 12
FATAL_STEP = 10
"""After a first step of its own, stints take steps 1 to 2, 3 to 6, and 7 to 14."""
RARE_SAVES = {"every_s": 1e6}


@pytest.fixture
def heard(monkeypatch):
    """What the coordinator hears, from stints that no clock ends."""
    messages, real = [], Attempt.worker_said

    def worker_said(attempt, block, rank, message):
        messages.append((block, message))
        real(attempt, block, rank, message)

    monkeypatch.setattr(Attempt, "worker_said", worker_said)
    monkeypatch.setattr(stints, "_SHORTEST_S", 1e6)
    monkeypatch.setattr(stints, "_LONGEST_S", 1e6)
    return messages


def train(reached, dtype, fate=None, misses_a_sum=False):
    layout._FIRST_BUCKET_BYTES = layout._BUCKET_BYTES = 128
    model = toy.network().to(dtype)
    optimizer = toy.OPTIMIZERS["adamw"](model.parameters())
    loop = Loop(model, optimizer, toy.dataset(SIZE), batch_size=BATCH, epochs=1)
    real = TransportThread._read_counts

    def read_counts(thread, counts):
        """Only the block's first worker is held up, so its sibling does get its share."""
        if loop.global_step == FATAL_STEP - 1 and len(thread.membership.blocks) == 3:
            threading.Event().wait()
        real(thread, counts)

    if misses_a_sum:
        TransportThread._read_counts = read_counts
    for _ in loop.epochs():
        for batch in loop.batches():
            if loop.global_step == FATAL_STEP and fate:
                wait_until(reached.exists)
                os.kill(os.getpid(), fate)
            elif loop.global_step == FATAL_STEP:
                reached.touch()
            loop.step(toy.loss(model, [part.to(dtype) for part in batch]))
    keep(loop, model.state_dict())


@pytest.mark.parametrize(
    ("fate", "uneven", "dtype"),
    [
        (signal.SIGKILL, False, torch.float64),
        (signal.SIGKILL, True, torch.float64),
        (signal.SIGSTOP, True, torch.float64),
        (signal.SIGKILL, True, torch.bfloat16),
    ],
    ids=["kill", "kill, one ahead", "freeze, one ahead", "kill, one ahead in bf16"],
)
def test_a_block_is_lost_in_the_midst_of_a_stint(tmp_path, heard, fate, uneven, dtype):
    spec = {"sync": {}, "workers": {"min": 4}, "checkpoints": RARE_SAVES}
    reached = tmp_path / "reached"
    if fate == signal.SIGSTOP:
        spec["hang_after_s"] = 2
    with ForkedJob(tmp_path, train, reached, dtype, **spec) as job:
        behind = job.until_block(job.add(2, reached, dtype, None, uneven), "training").block
        (ahead,) = job.join(1)
        job.add(1, reached, dtype, fate)
        lost = job.until_event("lost")
        job.desired = DesiredState(1)
        assert job.finish().outcome == "succeeded"

    halted = {block: one.steps for block, one in heard if isinstance(one, m.StintEnded) and not one.exchanged}
    if uneven:
        assert (halted[behind], halted[ahead], lost.cost_samples) == (2, 3, BATCH // 4)
    assert halted
    assert job.of_kind("lost") == [lost]
    assert not job.of_kind("restored") + job.of_kind("differed")
    if dtype == torch.float64:
        toy.assert_same([job.result()], toy.plain_pytorch(SIZE, BATCH, 1, "adamw"))


@pytest.mark.parametrize("blocks", [[1], [2], [2, 1]])
def test_workers_answer_once_a_stint_and_still_know_each_batchs_loss(tmp_path, heard, blocks):
    def script(*_):
        model, losses = toy.network(), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        loop = Loop(model, optimizer, toy.dataset(SIZE), batch_size=BATCH, epochs=1)
        loop.after_step(lambda: losses.append(loop._session.step_loss))
        for _ in loop.epochs():
            for batch in loop.batches():
                loop.step(toy.loss(model, batch))
        return losses

    job = run_in_threads(tmp_path, script, blocks, sync={}, checkpoints=RARE_SAVES)

    model, data = toy.network(), toy.dataset(SIZE)
    expected = [toy.loss(model, data[batch]).item() for batch in toy.global_batches(SIZE, BATCH, 1)]
    assert job.values == [pytest.approx(expected, rel=1e-12)] * sum(blocks)
    kinds = Counter(type(message) for _, message in heard)
    assert (kinds[m.Trained], kinds[m.StintEnded]) == (sum(blocks), 4 * sum(blocks))


def test_a_report_stops_a_stint_where_it_would_stop_single_rounds(tmp_path, heard):
    def script(*_):
        model = toy.network()
        optimizer = toy.OPTIMIZERS["sgd"](model.parameters())
        loop = Loop(model, optimizer, toy.dataset(SIZE), batch_size=BATCH, epochs=1)
        for _ in loop.epochs():
            for batch in loop.batches():
                loop.step(toy.loss(model, batch))
                loop.report(step=loop.global_step)
                if loop.global_step == FATAL_STEP:
                    loop.report(score=1)

    stop = {"metric": "score", "mode": "max", "target": 1}
    job = run_in_threads(tmp_path, script, [1, 1], sync={}, checkpoints=RARE_SAVES, stop=stop)

    assert job.last.training.samples == (FATAL_STEP + 1) * BATCH
    assert job.curve("step") == [(step * BATCH, step) for step in range(1, FATAL_STEP + 2)]


def report_and_raise(raises):
    model = toy.network()
    optimizer = toy.OPTIMIZERS["sgd"](model.parameters())
    loop = Loop(model, optimizer, toy.dataset(SIZE), batch_size=BATCH, epochs=1)
    for _ in loop.epochs():
        for batch in loop.batches():
            loop.step(toy.loss(model, batch))
            loop.report(step=loop.global_step)
            if raises and loop.global_step == FATAL_STEP:
                raise ValueError("a fault of the script")


@pytest.mark.parametrize("blocks", [1, 2])
def test_a_script_that_raises_in_a_stint_keeps_the_reports_that_led_up_to_it(tmp_path, heard, blocks):
    spec = {"sync": {}, "workers": {"min": blocks}, "checkpoints": RARE_SAVES}
    with ForkedJob(tmp_path, report_and_raise, False, **spec) as job:
        job.join(*[1] * (blocks - 1))
        job.add(1, True)
        assert job.finish().outcome == "failed"

    assert job.curve("step")[: FATAL_STEP - 1] == [(step * BATCH, step) for step in range(1, FATAL_STEP)]
