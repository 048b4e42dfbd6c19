"""Mixed precision on a GPU, against Lightning's own. These need no Ray."""

import pytest
import torch

from tests.support.forked_job import run_alone, run_forked
from tests.support.lightning_script import Script, train

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_one_worker_and_two_end_near_lightnings_weights(tmp_path, precision):
    trainer = {"accelerator": "cuda", "precision": precision, "max_epochs": 2}
    trainer |= {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
    script = Script(trainer=trainer, loader={"num_workers": 1})
    expected = run_alone(tmp_path / "stock", train, script, (), False)["result"]
    one = run_forked(tmp_path / "one", train, script, blocks=(1,)).result()["result"]
    script.batch_size //= 2
    two = run_forked(tmp_path / "two", train, script).result()["result"]
    # Adam moves a weight by about 0.01 in each of the 14 steps, and rounding may turn one step round.
    for found, mean_error in [(one, 1e-4), (two, 3e-3)]:
        assert found["counts"] == expected["counts"]
        errors = [(found["weights"][name] - weight).flatten() for name, weight in expected["weights"].items()]
        assert torch.cat(errors).abs().mean() < mean_error
