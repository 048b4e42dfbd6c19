"""A resize does not change the recipe."""

import threading

import pytest
import torch

from shoal.trainers import Loop
from tests.support import toy
from tests.support.threaded_job import ThreadedJob

SIZE, BATCH, EPOCHS = 403, 8, 2


def resizable_script(optimizer, hurry):
    def train(*_):
        model = toy.network()
        inner = toy.OPTIMIZERS[optimizer](model.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(inner, 0.02, total_steps=SIZE * EPOCHS // BATCH + 1)
        per_epoch = torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.zeros(1)], lr=1), 1)
        loop = Loop(model, inner, toy.dataset(SIZE), batch_size=BATCH, epochs=EPOCHS, lr_scheduler=schedule)
        loop.register("per_epoch", per_epoch)
        for _ in loop.epochs():
            for batch in loop.batches():
                hurry.wait(0.02 * schedule.last_epoch)
                loop.step(toy.loss(model, batch))
            per_epoch.optimizer.step()
            per_epoch.step()
        return model.state_dict() | {"epochs": per_epoch.last_epoch, "rate": schedule.get_last_lr()}

    return train


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_exact_training_gives_the_same_weights_through_resizes_and_a_pause(tmp_path, optimizer):
    hurry = threading.Event()
    script = resizable_script(optimizer, hurry)

    def grow(job, size):
        block = job.add(size)
        job.until_block(block, "training")
        job.until_samples(job.status().training.samples + 2 * BATCH)
        return block

    with ThreadedJob(tmp_path, script, sync={}) as job:
        blocks = [grow(job, 2), grow(job, 2)]
        last = grow(job, 1)
        job.retire(*blocks)
        job.until_samples(job.status().training.samples + 2 * BATCH)
        job.retire(last)
        job.until_block(last, "ended")
        paused_at = job.status().training.samples
    with ThreadedJob(tmp_path, script, attempt=2, sync={}) as job:
        assert job.status().training is None
        grow(job, 3)
        hurry.set()
        results = job.results()

    assert job.of_kind("restored")[0].samples == paused_at
    toy.assert_same(results, script())
