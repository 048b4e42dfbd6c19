"""The parts of a script that tests of one habit at a time have in common."""

import torch
from torch import nn

from shoal.trainers import Loop
from tests.support.forked_job import ForkedJob
from tests.support.gate import Gate
from tests.support.threaded_job import run_in_threads


def linear_loop(dataset=None, model=None, **options):
    """Returns a model and its loop, which by default has 3 epochs of 4 steps, on 32 samples."""
    torch.manual_seed(0)
    model = model or nn.Linear(4, 1)
    dataset = torch.randn(32, 4) if dataset is None else dataset
    options = {"batch_size": 8} | ({} if "steps" in options else {"epochs": 3}) | options
    optimizer = options.pop("optimizer", None) or torch.optim.SGD(model.parameters(), lr=0.1)
    return model, Loop(model, optimizer, dataset, **options)


def epochs_of(model, loop, gate=None):
    """Trains, and yields each epoch's number after its batches."""
    for epoch in loop.epochs():
        for batch in loop.batches():
            if gate:
                gate.wait(loop)
            loop.step(model(batch).square().mean())
        yield epoch


def pause_at(folder, script, position, *arguments, **spec):
    """Runs `script(gate, ...)` on one worker, and pauses it after the step from that position."""
    gate = Gate(position)
    with ForkedJob(folder, script, gate, *arguments, **{"sync": {}} | spec) as job:
        block = job.add()
        job.until(lambda _: gate.reached)
        job.retire(block)
        gate.move_to()
        job.until_block(block, "ended")
    return job


def resume(paused, script, *arguments, size=1):
    spec = paused.spec.model_dump(exclude_unset=True, exclude={"command"})
    with ForkedJob(paused.folder, script, Gate(), *arguments, attempt=2, **spec) as job:
        job.add(size)
        job.last = job.finish()
    return job


def grow_at(folder, script, position, first=(), second=(), **spec):
    """Runs `script(gate, ...)` on one worker, and from that position on two, each with its own arguments."""
    gate = Gate(position)
    with ForkedJob(folder, script, gate, *first, **{"sync": {}} | spec) as job:
        job.add()
        job.until(lambda _: gate.reached)
        job.until_block(job.add(1, gate, *(second or first)), "ready")
        gate.move_to()
        job.last = job.finish()
    return job


def evaluate_in_threads(folder, evaluate, blocks=(1, 1, 1)):
    """Runs a job of one step, after which each worker calls `evaluate(loop)` for its entry in `values`."""

    def script(*_):
        model, loop = linear_loop(torch.ones(8, 4), epochs=1)
        (result,) = [evaluate(loop) for _ in epochs_of(model, loop)]
        return result

    return run_in_threads(folder, script, blocks)
