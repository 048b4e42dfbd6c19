"""A newcomer does what is slow the first time before it says that it is ready, and keeps nothing of it."""

from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from torch import nn

from shoal.protocol import messages as m
from shoal.trainers import Loop
from shoal.trainers.coordinator_client import RemoteCoordinator
from shoal.trainers.engine.warm_up import WarmUp
from shoal.trainers.sharding.replica import WHOLE
from shoal.trainers.sync.block_group import BlockGroup
from tests.support import toy
from tests.support.forked_job import ForkedJob, keep, run_alone
from tests.support.gate import Gate

pytestmark = pytest.mark.slow


def note(what):
    with Path("notes").open("a") as file:
        print(what, file=file)


def notes_of(job, block, rank=0):
    return (job.folder / block / str(rank) / "notes").read_text().splitlines()


class Counting(nn.Module):
    """Neither of its counts is part of a job's state."""

    def __init__(self):
        super().__init__()
        self.network, self.calls = toy.network(), 0
        self.register_buffer("seen", torch.zeros(()), persistent=False)

    def forward(self, inputs):
        self.calls += 1
        self.seen += 1
        return self.network(inputs)


def compiler(graph, _inputs):
    note("compiled")
    return graph.forward


def train(gate, compiled):
    """`compiled` says what the script compiles: a part of the model, or all of it apart from the loop."""
    model = call = Counting()
    if compiled == "part":
        model.network.compile(backend=compiler, dynamic=True)
    elif compiled == "whole":
        model = model.network
        call = torch.compile(model, backend=compiler, dynamic=True)
    next(model.parameters()).register_hook(lambda _: note("backward"))
    loop = Loop(model, torch.optim.SGD(model.parameters(), 0.1), toy.dataset(48), batch_size=12, epochs=1)
    send, start_sum, passes = RemoteCoordinator.send, BlockGroup.start_sum, 0

    def noted_send(self, message):
        if isinstance(message, m.Ready):
            note("ready")
        send(self, message)

    def noted_sum(self, tensor):
        note("summed")
        return start_sum(self, tensor)

    with (
        patch.object(RemoteCoordinator, "send", noted_send),
        patch.object(BlockGroup, "start_sum", noted_sum),
    ):
        for _ in loop.epochs():
            for batch in loop.batches():
                gate.wait(loop)
                loop.step(toy.loss(call, batch))
                passes += 1
                if isinstance(model, Counting):
                    assert model.calls == model.seen == passes
    assert not call._forward_pre_hooks
    keep(loop, {name: one.cpu() for name, one in model.state_dict().items()})


ON_A_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.mark.parametrize(
    ("compiled", "size"), [("part", 2), ("whole", 1), pytest.param(None, 1, marks=ON_A_GPU)]
)
def test_a_newcomer_connects_its_block_and_takes_a_pass_before_it_is_ready(tmp_path, compiled, size):
    gate = Gate(12)
    with ForkedJob(tmp_path, train, gate, compiled, sync={}) as job:
        job.join(1)
        job.until(lambda _: gate.reached)
        job.until_block(newcomer := job.add(size), "ready")
        gate.move_to()
        assert (status := job.finish()).outcome == "succeeded", status.error

    for rank in range(size):
        notes = notes_of(job, newcomer, rank)
        early = ["summed"] * (size > 1) + ["compiled"] * bool(compiled) + ["backward"]
        assert notes[: notes.index("ready")] == early
    torch.testing.assert_close(job.result(), run_alone(tmp_path / "alone", train, gate, compiled))


def compiles_its_step():
    model = toy.network()
    loop = Loop(model, torch.optim.SGD(model.parameters(), 0.1), toy.dataset(24), batch_size=12, epochs=1)
    loss = torch.compile(lambda batch: toy.loss(model, batch), backend=compiler, fullgraph=True)
    with patch.object(loop._session._worker.warm_up, "_device", torch.device("cuda")):
        for _ in loop.epochs():
            for batch in loop.batches():
                loop.step(loss(batch))


def test_looking_for_an_example_does_not_make_a_compiled_function_compile_again(tmp_path):
    with ForkedJob(tmp_path, compiles_its_step, sync={}) as job:
        block = job.add()
        assert (status := job.finish()).outcome == "succeeded", status.error
    assert notes_of(job, block) == ["compiled"]


class Collecting(nn.Linear):
    """It keeps losses for the loop's body, as a mixture of experts does, and has awkward buffers."""

    def __init__(self):
        super().__init__(2, 2)
        self.losses, self.total = {"balance": []}, torch.zeros(())
        self.register_buffer("edges", torch.eye(2).to_sparse(), persistent=False)
        self.register_buffer("table", torch.zeros(0), persistent=False)

    def forward(self, inputs):
        self.losses["balance"].append(self.weight.square().sum())
        self.total += 1
        self.table.resize_(3).fill_(1)
        self.last = inputs
        return super().forward(inputs)


@pytest.mark.parametrize("hooked", [False, True])
def test_the_first_real_step_finds_no_loss_or_feature_of_the_warm_ups(hooked):
    model, features, gradients = Collecting(), [], []
    model.weight.register_hook(gradients.append)
    if hooked:
        model.register_forward_hook(lambda *call: features.append(call))
    stepper = SimpleNamespace(replica=WHOLE, trained=list)
    warm_up = WarmUp(model, stepper, torch.device("cpu"))
    with patch.object(warm_up, "_entry", lambda: model):
        warm_up.run(warm_up._described((torch.ones(1, 2),), {}))

    assert len(gradients) == (not hooked)
    assert (model.losses, features, model.total, len(model.table)) == ({"balance": []}, [], 0, 0)
    assert not hasattr(model, "last")
