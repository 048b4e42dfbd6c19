"""`torch.compile` under `Loop`, with its real backend and with what CUDA graphs do to their outputs."""

import importlib

import pytest
import torch
from torch import nn
from torch._inductor import config

from shoal.trainers import Loop
from tests.support import toy
from tests.support.forked_job import keep, run_alone, run_forked
from tests.support.gate import Gate
from tests.support.scenes import grow_at

pytestmark = pytest.mark.slow

NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


def train(gate, mode):
    """The loss is inside the graph. Passes of one size spare a second compilation when the job grows."""
    config.cpp.vec_isa_ok = False  # Or it compiles and runs a trial for each of the CPU's extensions.
    model = toy.seeded(lambda: nn.Linear(5, 2).double())
    optimizer = toy.OPTIMIZERS["adamw"](model.parameters())
    loop = Loop(model, optimizer, toy.dataset(32), batch_size=8, epochs=3, micro_batch=4)
    loss = torch.compile(toy.loss, mode=mode, fullgraph=True) if mode else toy.loss
    for _ in loop.epochs():
        for batch in loop.batches():
            gate.wait(loop)
            loop.step(loss(model, batch))
    keep(loop, model.cpu().state_dict())


@pytest.mark.parametrize("mode", ["default", pytest.param("reduce-overhead", marks=NEEDS_GPU)])
def test_a_compiled_step_trains_through_a_join_as_an_eager_one_does(tmp_path, mode):
    job = grow_at(tmp_path, train, 40, [mode])
    assert (job.last.error, len(job.of_kind("joined"))) == (None, 1)
    torch.testing.assert_close(job.result(), run_alone(tmp_path / "eager", train, Gate(), None))


class Replayed(torch.autograd.Function):
    """A weight's mean product with a batch. As in a CUDA graph, each run overwrites the last's results."""

    @staticmethod
    def forward(context, weight, batch, outputs):
        context.batch, context.outputs = batch, outputs
        outputs.fill_(torch.nan)
        return outputs.data[0].copy_((weight * batch).mean())

    @staticmethod
    def backward(context, incoming):
        return context.outputs.data[1].copy_(incoming * context.batch.mean()), None, None


def train_on_overwritten_outputs():
    importlib.import_module("torch._inductor.cudagraph_trees")  # As torch does for its first graph.
    model, outputs = nn.ParameterList([torch.tensor(1.0)]), torch.zeros(2)
    optimizer = torch.optim.SGD(model.parameters(), 1)
    loop = Loop(model, optimizer, torch.arange(4.0), batch_size=4, epochs=1, micro_batch=1, bf16=False)
    for _ in loop.epochs():
        for batch in loop.batches():
            loop.step(Replayed.apply(model[0], batch, outputs))
    keep(loop, model[0].item())


def test_a_pass_does_not_overwrite_the_loss_or_the_gradient_of_the_one_before(tmp_path):
    job = run_forked(tmp_path, train_on_overwritten_outputs, blocks=[1])
    assert (job.last.error, job.result(), job.curve("loss")) == (None, 1 - 1.5, [(4, 1.5)])
