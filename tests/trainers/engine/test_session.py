"""A loop other than `Loop` drives the session, with its own backward pass, clipping and optimiser step."""

import pytest
import torch

from shoal.protocol.progress import Budget
from shoal.trainers.data.source import source_for
from shoal.trainers.engine.session import Session
from tests.support import toy
from tests.support.threaded_job import run_in_threads

# Each epoch's last batch is one sample, so the second worker takes that step without a batch.
SIZE, BATCH, EPOCHS = 25, 8, 2
LOSS_SCALE = 1024


def clip_and_step(optimizer, parameters):
    torch.nn.utils.clip_grad_value_(parameters, 0.1)
    optimizer.step()
    optimizer.zero_grad()


def hand_written_loop(*_):
    model = toy.network()
    optimizer = toy.OPTIMIZERS["sgd"](model.parameters())

    def unscale_and_step(_, parameters):
        for parameter in parameters:
            parameter.grad /= LOSS_SCALE
        clip_and_step(optimizer, parameters)

    session = Session(
        model,
        [optimizer],
        source_for(toy.dataset(SIZE), BATCH),
        Budget(SIZE, BATCH, SIZE * EPOCHS),
        update=unscale_and_step,
        device=torch.device("cpu"),
        micro_batch=3,
    )
    for _ in session.epochs():
        for batch in session.batches():
            session.step(toy.loss(model, batch), backward=lambda loss: (loss * LOSS_SCALE).backward())
    return model.state_dict()


@pytest.mark.parametrize("blocks", [[2], [1, 1]])
def test_two_workers_get_the_weights_of_plain_pytorch(tmp_path, blocks):
    model, data = toy.network(), toy.dataset(SIZE)
    optimizer = toy.OPTIMIZERS["sgd"](model.parameters())
    for indices in toy.global_batches(SIZE, BATCH, EPOCHS):
        toy.loss(model, data[indices]).backward()
        clip_and_step(optimizer, model.parameters())

    states = run_in_threads(tmp_path, hand_written_loop, blocks, sync={}).values
    assert len(states) == 2
    toy.assert_same(states, model.state_dict())
