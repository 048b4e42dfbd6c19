"""Scripts' habits and errors that only a GPU can get wrong. These need no Ray."""

import os

import pytest
import torch
from torch import nn

from shoal.service.coordinator.hardware import symptom_in
from shoal.service.reconciler.diagnosis import diagnose
from shoal.service.runtime.node.gpu_check import check_gpus
from shoal.trainers import Loop
from shoal.trainers.sync.layout import gather, scatter
from tests.support.forked_job import keep, run_alone, run_forked
from tests.support.gate import Gate
from tests.support.scenes import epochs_of, linear_loop, pause_at, resume

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]


def draws_on_the_device():
    model, loop = linear_loop(epochs=1)
    with open("draws", "w") as file:
        for _ in loop.epochs():
            for batch in loop.batches():
                print(torch.rand((), dtype=torch.float64, device=loop.device).item(), file=file)
                loop.step(model(batch).mean())


def test_workers_draw_apart_on_the_device(tmp_path):
    assert run_forked(tmp_path, draws_on_the_device).last.error is None
    drawn = [number for path in tmp_path.glob("*/*/draws") for number in path.read_text().split()]
    assert len(set(drawn)) == len(drawn) == 8


def channels_last(gate, kind):
    """Adagrad has state before the loop moves the model, and `scale` is outside the model."""
    torch.manual_seed(0)
    torch.backends.cudnn.deterministic = True
    model = nn.Sequential(nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 3, 2))
    model, scale = model.to(memory_format=torch.channels_last), nn.Parameter(torch.ones(()))
    model.register_forward_hook(lambda _, __, output: output * scale)
    parameters = [*model.parameters(), scale]
    optimizer = (
        torch.optim.AdamW(parameters, fused=True) if kind == "fused" else torch.optim.Adagrad(parameters)
    )
    _, loop = linear_loop(torch.randn(32, 8), model, optimizer=optimizer)
    list(epochs_of(model, loop, gate))
    assert {parameter.device for parameter in parameters} == {loop.device}
    keep(loop, [parameter.detach().cpu() for parameter in parameters])


@pytest.mark.parametrize("kind", ["fused", "adagrad"])
def test_an_optimiser_resumes_on_the_device_to_the_bit(tmp_path, kind):
    job = resume(pause_at(tmp_path, channels_last, 40, kind), channels_last, kind)
    assert job.last.error is None
    expected = run_alone(tmp_path / "alone", channels_last, Gate(), kind)
    torch.testing.assert_close(job.result(), expected, rtol=0, atol=0)


def test_weights_of_mixed_precision_come_back_from_a_flat_vector():
    """Before 2.11, torch copied into all of them as if they had the first one's type."""
    weights = [torch.randn(64, device="cuda").to(dtype) for dtype in (torch.bfloat16, torch.float32)]
    copies = [torch.zeros_like(one) for one in weights]
    scatter(gather(torch.empty(128, device="cuda"), weights), copies)
    torch.testing.assert_close(copies, weights, rtol=0, atol=0)


def fails(how):
    model = nn.Embedding(2, 1)
    data = torch.tensor([0, 5 if how == "assert" else 1])
    loop = Loop(model, torch.optim.SGD(model.parameters()), data, batch_size=2, epochs=1)
    for _ in loop.epochs():
        for batch in loop.batches():
            chances = model(batch).sigmoid()
            if how == "memory":
                torch.empty(1 << 42, device=loop.device)
            loop.step(nn.BCELoss()(chances, torch.ones_like(chances)) if how == "bce" else chances.mean())


@pytest.mark.parametrize(
    ("how", "reason"), [("assert", "The script failed"), ("memory", "Out of memory"), ("bce", "bf16=False")]
)
def test_cudas_own_words_for_a_scripts_mistake_are_not_taken_for_bad_hardware(tmp_path, how, reason):
    error = run_forked(tmp_path, fails, how, blocks=[1]).last.error
    assert symptom_in(error.splitlines(), has_gpus=True) is None
    assert reason in diagnose(error, 0)[0]


def test_the_driver_passes_a_working_gpu_and_refuses_a_missing_one():
    check_gpus((os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],))
    with pytest.raises(OSError, match="cannot use its GPU"):
        check_gpus(("99",))
