"""Rounds that go on without a late block, with real processes. A plain reference replays what each did."""

import json
import os
import signal
import time
from collections import Counter
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.utils.data import TensorDataset

from shoal.trainers import Loop
from shoal.trainers.engine.round_trainer import RoundTrainer
from shoal.trainers.sync.gloo import GlooTransport
from tests.support import toy
from tests.support.forked_job import ForkedJob, keep
from tests.support.gate import Gate

SIZE, BATCH, STEPS = 1200, 12, 3
ROUNDS = {"local_steps": STEPS, "balance": False}


def sgd(net):
    return torch.optim.SGD(net.parameters(), lr=0.01, momentum=0.5)


def train(pace, stall=None, freezes=False, batch_norm=False, thaw_at=None):
    """`pace` holds the blocks that are on time at a position. A block with a `stall` is late in round 1."""
    diary = Path("diary").open("w", buffering=1)  # noqa: SIM115
    exchange, commit, all_reduce = RoundTrainer.exchange, RoundTrainer.commit, GlooTransport.all_reduce

    def noting(method, kind):
        def noted(trainer, order):
            print(json.dumps([kind, getattr(order, "round", None)]), file=diary)
            method(trainer, order)

        return noted

    def freezing(transport, tensor):
        GlooTransport.all_reduce = all_reduce
        os.kill(os.getpid(), signal.SIGSTOP)
        all_reduce(transport, tensor)

    RoundTrainer.exchange, RoundTrainer.commit = noting(exchange, "exchange"), noting(commit, "commit")
    if freezes:
        GlooTransport.all_reduce = freezing
    net = toy.network(batch_norm)
    if thaw_at:
        net[0].requires_grad_(False)
    data = TensorDataset(*toy.dataset(SIZE).tensors, torch.arange(SIZE))
    loop = Loop(net, sgd(net), data, batch_size=BATCH, epochs=1)
    for _ in loop.epochs():
        for batch in loop.batches():
            (stall or pace).wait(loop)
            time.sleep(0.003)
            print(json.dumps(["step", batch[2].tolist()]), file=diary)
            loop.step(toy.loss(net, batch))
            if thaw_at and loop.global_step >= thaw_at:
                net[0].requires_grad_(True)
    torch.save(net.state_dict(), "weights.pt")
    keep(loop, net.state_dict())


def replay(folder, blocks, staleness, outer):
    """Returns the weights, how often each sample is behind them, and the ages of the work that was late."""
    anchor, data = parameters_to_vector(toy.network().parameters()).detach(), toy.dataset(SIZE)
    settings = {"lr": 0.7, "momentum": 0.9, "nesterov": True} if outer == "diloco" else {"lr": 1}
    outer_sgd = torch.optim.SGD([anchor], **settings)
    replayed = [ReplayedBlock(sorted((folder / block).glob("*/diary")), anchor) for block in blocks]
    samples, ages, commits = Counter(), [], 0
    while waiting := [block for block in replayed if block.run_to_commit(data)]:
        round = min(block.round for block in waiting)
        members = [block for block in waiting if block.round == round]
        deltas = total = 0
        for block in members:
            ages += [age] if (age := commits - block.commits) else []
            if age <= staleness:
                weight = len(block.samples) / (1 + age) ** 0.5
                deltas, total = deltas + weight * (block.mean - block.anchor), total + weight
                samples.update(block.samples)
        anchor.grad, commits = -deltas / total, commits + 1
        outer_sgd.step()
        for block in members:
            block.start_from(anchor, commits)
    return anchor, samples, ages


class ReplayedBlock:
    def __init__(self, diaries, anchor):
        self._diaries = [list(map(json.loads, diary.read_text().splitlines())) for diary in diaries]
        self._nets = [toy.network() for _ in diaries]
        self._optimizers = [sgd(net) for net in self._nets]
        self.start_from(anchor, 0)

    def start_from(self, anchor, commits):
        self.anchor, self.commits, self.samples, self.round = anchor.clone(), commits, [], None
        self._counts, self._at_commit = [0] * len(self._nets), False
        self._set_all(anchor)

    def run_to_commit(self, data):
        while self._diaries[0] and not self._at_commit:
            for rank, diary in enumerate(self._diaries):
                while (entry := diary.pop(0))[0] == "step":
                    self._optimizers[rank].zero_grad()
                    toy.loss(self._nets[rank], data[entry[1]]).backward()
                    self._optimizers[rank].step()
                    self._counts[rank] += len(entry[1])
                    self.samples += entry[1]
            self._at_commit = entry[0] == "commit"
            if entry[0] == "exchange":
                weights = torch.stack([parameters_to_vector(net.parameters()).detach() for net in self._nets])
                shares = torch.tensor(self._counts, dtype=torch.float64) + 1e-20
                self.round, self.mean = entry[1], shares @ weights / shares.sum()
                self._set_all(self.mean)
        return self._at_commit

    def _set_all(self, weights):
        for net in self._nets:
            vector_to_parameters(weights.clone(), net.parameters())


def assert_replays(job, blocks, staleness, outer="average"):
    """Returns the ages of the work that was late."""
    assert job.finish().outcome == "succeeded"
    expected, samples, ages = replay(job.folder, blocks, staleness, outer)
    assert samples == Counter(range(SIZE))
    assert not job.of_kind("lost") + job.of_kind("differed")
    net = toy.network()
    vector_to_parameters(expected, net.parameters())
    toy.assert_same(list(map(torch.load, job.folder.glob("*/*/weights.pt"))), net.state_dict())
    return ages


def start(job, sizes, late, *own_arguments):
    """The block at the place `late` gets its own arguments."""
    blocks = []
    for place, size in enumerate(sizes):
        blocks.append(job.add(size, *(own_arguments if place == late else ())))
        job.until_block(blocks[-1], "training")
    return blocks


@pytest.mark.parametrize(
    ("sizes", "late", "staleness", "outer"),
    [
        ((1, 1, 1), 2, 500, "average"),
        ((2, 1, 1), 0, "unbounded", "diloco"),
        ((1, 1), 0, 500, "average"),
        ((1, 2), 1, 2, "average"),
    ],
)
def test_late_work_counts_by_its_samples_and_age_or_is_done_again(tmp_path, sizes, late, staleness, outer):
    pace, stall = Gate(SIZE // 2), Gate(0)
    sync = ROUNDS | {"staleness": staleness, "outer": outer}
    with ForkedJob(tmp_path, train, pace, workers={"min": sum(sizes)}, sync=sync) as job:
        blocks = start(job, sizes, late, pace, stall)
        job.until(lambda _: pace.reached)
        stall.move_to()
        pace.move_to()
        ages = assert_replays(job, blocks, 1000 if staleness == "unbounded" else staleness, outer)
    assert max(ages) > 10
    redone = [event for event in job.of_kind("late") if "redone" in event.message]
    assert bool(redone) == (staleness == 2)


def test_a_block_that_freezes_in_the_middle_of_an_exchange_holds_nobody_up(tmp_path):
    pace = Gate(SIZE // 2)
    with ForkedJob(tmp_path, train, pace, workers={"min": 3}, sync=ROUNDS | {"staleness": 500}) as job:
        blocks = start(job, (1, 1, 1), 1, pace, None, True)
        job.until(lambda _: pace.reached)
        os.kill(job.processes[blocks[1]][0].pid, signal.SIGCONT)
        pace.move_to()
        assert max(assert_replays(job, blocks, 500)) > 10


@pytest.mark.parametrize("extra", [{"overlap": True}, {"compression": "onebit", "outer": "bmuf"}])
def test_a_late_block_comes_back_to_the_same_weights_and_buffers(tmp_path, extra):
    pace, stall = Gate(SIZE // 2), Gate(0)
    sync = ROUNDS | {"staleness": 500} | extra
    with ForkedJob(tmp_path, train, pace, None, False, True, workers={"min": 4}, sync=sync) as job:
        start(job, (1, 2, 1), 1, pace, stall, False, True)
        job.until(lambda _: pace.reached)
        stall.move_to()
        pace.move_to()
        assert job.finish().training.samples == SIZE
    assert job.of_kind("late")
    assert not job.of_kind("lost") + job.of_kind("differed")
    toy.assert_same(list(map(torch.load, tmp_path.glob("*/*/weights.pt"))), job.result())
    net, data = toy.network(batch_norm=True).eval(), toy.dataset(SIZE).tensors
    untrained = deepcopy(net)
    net.load_state_dict(job.result())
    assert toy.loss(net, data) < toy.loss(untrained, data) / 2


def test_a_checkpoint_does_not_wait_for_a_late_block_and_keeps_its_samples_to_do(tmp_path):
    pace, stall = Gate(SIZE // 2), Gate(0)
    spec = {"workers": {"min": 2}, "sync": ROUNDS | {"staleness": 500}, "checkpoints": {"every_s": 0.01}}
    with ForkedJob(tmp_path, train, pace, **spec) as job:
        start(job, (1, 1), 1, pace, stall)
        job.until(lambda _: any(one.progress.samples > STEPS * BATCH for one in job.checkpoints))
        progress = job.checkpoints[-1].progress
    assert progress.pending[:STEPS] == [(at + BATCH // 2, at + BATCH) for at in range(0, 36, BATCH)]
    assert progress.samples + sum(end - begin for begin, end in progress.pending) == SIZE


def test_a_block_that_was_late_while_parameters_were_thawed_is_replaced(tmp_path):
    pace, stall = Gate(SIZE // 2), Gate(0)
    arguments = (False, False, 12)
    with ForkedJob(
        tmp_path, train, pace, None, *arguments, workers={"min": 2}, sync=ROUNDS | {"staleness": 500}
    ) as job:
        start(job, (1, 1), 1, pace, stall, *arguments)
        job.until(lambda _: pace.reached)
        stall.move_to()
        pace.move_to()
        assert "froze or thawed parameters while it was late" in job.until_event("lost").message
        job.add()
        assert job.finish().training.samples == SIZE


def schedule_and_report(way, pace, stall=None):
    net = toy.network()
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer := sgd(net), 0.99)
    loop, batches = Loop(net, optimizer, toy.dataset(SIZE // 4), batch_size=BATCH, epochs=1), 0
    loop.after_step(lambda: stall and loop.report(step=loop.global_step))
    if way == "in a hook":
        loop.after_step(schedule.step)
    for _ in loop.epochs():
        for batch in loop.batches():
            (stall or pace).wait(loop)
            loop.step(toy.loss(net, batch))
            batches += 1
            if way == "stepped":
                schedule.step()
            elif way != "in a hook":
                optimizer.param_groups[0]["lr"] = 0.01 / (1 + batches)


@pytest.mark.parametrize("way", ["stepped", "counted", "in a hook"])
def test_a_schedule_that_counts_own_batches_is_warned_of_and_old_weights_are_not_reported(tmp_path, way):
    pace, stall = Gate(SIZE // 8), Gate(0)
    sync = ROUNDS | {"staleness": 500}
    with ForkedJob(tmp_path, schedule_and_report, way, pace, workers={"min": 2}, sync=sync) as job:
        start(job, (1, 1), 0, way, pace, stall)
        job.until(lambda _: pace.reached)
        stall.move_to()
        pace.move_to()
        assert job.finish().outcome == "succeeded"
    assert any("its own batches" in event.message for event in job.of_kind("warning")) == (way != "in a hook")
    # The extra steps of a block that is back can put a position up to a round ahead of its step.
    assert max(samples / BATCH - step for samples, step in job.curve("step")) <= STEPS
    assert job.curve("step")[-1] == (SIZE // 4, SIZE // 4 // BATCH)
