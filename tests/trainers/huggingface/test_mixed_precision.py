"""Half precision against the stock Trainer, on a GPU if there is one."""

import io

import pytest
import torch
from transformers import Trainer

from tests.support import hugging_face as hf
from tests.support.forked_job import start
from tests.support.gate import Gate
from tests.support.hugging_face import Script, TrainerJob, logged

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

ON_GPU = torch.cuda.is_available()


def train_stock(script):
    torch.save(hf.weights_of(script.build().model), "start.pt")
    torch.save(script.run(lambda trainer: trainer), "result.pt")


def joined(weights):
    return torch.cat([tensor.flatten() for tensor in weights.values()])


@pytest.mark.parametrize(
    "half", ["bf16", pytest.param("fp16", marks=pytest.mark.skipif(not ON_GPU, reason="needs a GPU"))]
)
@pytest.mark.parametrize("sharded", [False, True], ids=["whole", "FSDP"])
def test_two_replicas_follow_the_stock_trainer(tmp_path, half, sharded):
    saving = {"save_strategy": "epoch", "eval_strategy": "epoch", "load_best_model_at_end": True}
    script = Script(arguments={half: True, "use_cpu": not ON_GPU, "logging_steps": 1, **saving})
    size = 2 if sharded else 1
    whole = script.with_arguments(gradient_accumulation_steps=3 * size)
    stock = start(tmp_path / "stock", train_stock, [whole])
    workers = {"min": size, "max": 2 * size, "per_block": size, "sharded": sharded}
    script = script.with_arguments(fsdp=sharded)
    with TrainerJob(tmp_path, script, Gate(0), sync={"local_steps": 1}, workers=workers) as job:
        job.add(size)
        job.run_to(2)
        job.grow(size)
        job.succeed()
    stock.join()
    assert stock.exitcode == 0, (tmp_path / "stock/log").read_text()
    first, expected = (
        torch.load(tmp_path / f"stock/{name}.pt", weights_only=False) for name in ("start", "result")
    )

    found, *_, other = job.results()
    torch.testing.assert_close(found["weights"], other["weights"], rtol=0, atol=0)
    moved = (joined(expected["weights"]) - joined(first)).norm()
    assert (joined(found["weights"]) - joined(expected["weights"])).norm() < 0.03 * moved
    assert logged(found, "learning_rate") == logged(expected, "learning_rate")
    for name in ("loss", "grad_norm"):
        assert logged(found, name) == pytest.approx(logged(expected, name), rel=0.03)


class Overflows(Trainer):
    """Has a loss scale even on a CPU, as accelerate gives it under `fp16`. Its third step overflows."""

    def create_accelerator_and_postprocess(self):
        super().create_accelerator_and_postprocess()
        accelerator = self.accelerator
        accelerator.scaler = torch.amp.GradScaler("cpu")
        accelerator.unscale_gradients = lambda: accelerator.scaler.unscale_(self.optimizer.optimizer)
        self.model.lm_head.weight.register_hook(lambda one: one / 0 if self.state.global_step == 2 else one)


def test_a_step_that_overflows_the_loss_scale_is_skipped_by_the_schedule_too(tmp_path):
    script = Script(trainer=Overflows, arguments={"save_strategy": "steps", "save_steps": 12})
    with TrainerJob(tmp_path, script, Gate(0), sync={"local_steps": 1}) as job:
        job.add()
        job.run_to(0)
        job.grow()
        job.succeed()
    expected = script.stock(tmp_path)
    for result in job.results():
        hf.assert_same(result, expected)
    assert torch.load(io.BytesIO(job.output("out/checkpoint-12/scaler.pt")))["scale"] == 2**15
