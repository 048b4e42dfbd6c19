"""The loop on GPUs. These need no Ray."""

import os

import pytest
import torch

from shoal.trainers import Loop, frameworks
from tests.support import toy
from tests.support.forked_job import keep, run_forked
from tests.support.process_job import ProcessJob
from tests.support.scenes import epochs_of, linear_loop
from tests.support.threaded_job import ThreadedJob, run_in_threads

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]


def on_cpu(states):
    return [{name: tensor.cpu() for name, tensor in state.items()} for state in states]


def test_forward_passes_run_in_bf16_on_the_device():
    model = torch.nn.Linear(1, 1)
    loop = Loop(model, torch.optim.SGD(model.parameters()), torch.ones(4, 1), batch_size=2, epochs=1)
    for _ in loop.epochs():
        for batch in loop.batches():
            output = model(batch)
            assert (batch.is_cuda, output.dtype) == (True, torch.bfloat16)
            loop.step(output.mean())


def test_blocks_exchange_through_pinned_memory(tmp_path):
    job = run_in_threads(tmp_path, toy.script(49, 16, 2, "adamw"), [1, 1], sync={})
    toy.assert_same(on_cpu(job.values), toy.plain_pytorch(49, 16, 2, "adamw"))


def test_a_checkpoint_is_restored_onto_the_device(tmp_path):
    script = toy.script(48, 8, 1, model=lambda: toy.network(batch_norm=True))
    first = run_in_threads(tmp_path, script, [1, 1], sync={"local_steps": 2, "outer": "diloco"})
    with ThreadedJob(tmp_path, script, attempt=2) as job:
        job.add()
        toy.assert_same(job.results(), first.values[0])


def train_on(device):
    frameworks.device = lambda: torch.device(device)  # This is a process of its own.
    model = toy.network(batch_norm=True)
    optimizer = toy.OPTIMIZERS["adamw"](model.parameters())
    loop = Loop(model, optimizer, toy.dataset(256), batch_size=16, epochs=2, loader_workers=1)
    for _ in loop.epochs():
        for batch in loop.batches():
            loop.step(toy.loss(model, batch))
        scores = loop.evaluate(toy.dataset(50), lambda batch: {"loss": toy.loss(model, batch)})
    assert {parameter.device for parameter in model.parameters()} == {torch.device(device)}
    keep(loop, [model.cpu().state_dict(), scores])


@pytest.mark.parametrize(
    "sync",
    [
        {},
        {"block_rounds": 4},
        {"local_steps": 2, "block_rounds": 2, "correct_adam": True},
        {"local_steps": 2, "outer": "diloco"},
        {"local_steps": 2, "overlap": True},
        {"local_steps": 2, "compression": "bf16"},
        {"local_steps": 2, "compression": "topk", "density": 0.5},
        {"local_steps": 2, "compression": "powersgd", "rank": 1},
    ],
    ids=str,
)
def test_two_blocks_of_two_over_nccl_end_as_they_do_on_cpus(tmp_path, sync):
    jobs = [
        run_forked(tmp_path / device, train_on, device, blocks=(2, 2), sync=sync)
        for device in ("cuda:0", "cpu")
    ]
    assert [job.last.error for job in jobs] == [None, None]
    torch.testing.assert_close(*(job.result() for job in jobs), rtol=1e-5, atol=1e-6)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs a second GPU")
def test_a_block_averages_over_nccl(tmp_path):
    devices = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
    script = tmp_path / "train.py"
    script.write_text("""
import torch
from shoal.trainers import Loop
model = torch.nn.Linear(1, 1)
loop = Loop(model, torch.optim.SGD(model.parameters()), torch.randn(64, 1), batch_size=8, epochs=1)
for _ in loop.epochs():
    for batch in loop.batches():
        loop.step(model(batch).square().mean())
print("result", loop.device.type, model.weight.item())
""")
    with ProcessJob(tmp_path, script) as job:
        job.add(2, gpus=[devices[:1], devices[1:2]])
        assert job.finish().outcome == "succeeded"
    first, second = job.printed("result cuda")
    assert first == second


def test_registered_tensors_come_back_on_the_device(tmp_path):
    def script(*_):
        model, loop = linear_loop(torch.ones(8, 4))
        kept = loop.register("kept", {})
        for epoch in epochs_of(model, loop):
            kept[epoch] = [torch.ones(1, device=loop.device), torch.ones(1)]
        return [tensor.device.type for tensor in kept[0]]

    run_in_threads(tmp_path, script, [1])
    with ThreadedJob(tmp_path, script, attempt=2) as job:
        job.add()
        assert job.results() == [["cuda", "cpu"]]


def test_draws_on_the_device_repeat_with_the_seed_and_not_otherwise():
    def draws():
        _, loop = linear_loop()
        return [torch.rand((), device=loop.device).item() for _ in loop.epochs() for _ in loop.batches()]

    first = draws()
    assert len(set(first)) == 12
    assert draws() == first


def test_a_local_step_that_is_not_finite_leaves_the_weights_finite(tmp_path):
    def script(*_):
        data = torch.ones(32, 4)
        data[5] = torch.inf
        model, loop = linear_loop(data)
        list(epochs_of(model, loop))
        return bool(model.weight.isfinite().all())

    job = run_in_threads(tmp_path, script, [1, 1], sync={"local_steps": 2})
    assert (job.values, len(job.of_kind("skipped"))) == ([True, True], 3)


def test_fp16_with_a_weight_on_the_device_learns_from_gradients_that_would_underflow(tmp_path):
    def script(*_):
        model = toy.network().float()
        data = [(inputs.float(), targets.float()) for inputs, targets in toy.dataset(32)]
        optimizer = torch.optim.SGD(model.parameters(), 1e6)
        loop = Loop(model, optimizer, data, batch_size=8, epochs=8, fp16=True)
        for _ in loop.epochs():
            for batch in loop.batches():
                assert model(batch[0]).dtype == torch.float16
                loop.step(toy.loss(model, batch) * 1e-7, weight=torch.ones_like(batch[1]).sum())
        return model.double().cpu()

    model, _ = run_in_threads(tmp_path, script, [1, 1], sync={}).values
    assert toy.loss(model, toy.dataset(32)[:]) < toy.loss(toy.network(), toy.dataset(32)[:]) / 1.2
