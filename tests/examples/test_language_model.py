import math
import runpy
import sys
from pathlib import Path

import pytest

from shoal.specfile import read_spec_file
from tests.support.forked_job import run_forked

EXAMPLE = Path(__file__).parents[2] / "examples" / "language-model"


def run_the_script():
    sys.path.insert(0, str(EXAMPLE))
    runpy.run_path(str(EXAMPLE / "train.py"), run_name="__main__")


@pytest.mark.slow
def test_two_workers_learn_keep_the_best_weights_and_write_a_sample(tmp_path):
    spec = read_spec_file(EXAMPLE / "job.yaml")
    params = {"steps": 24, "validate_every": 12, "width": 16, "layers": 1, "lr": 0.03}
    job = run_forked(tmp_path, run_the_script, params=params, sync=spec.sync, checkpoints=spec.checkpoints)

    assert job.last.outcome == "succeeded", job.last.error
    assert (job.last.training.local_steps, job.last.training.block_rounds) == (2, 2)
    (halfway, earlier_loss), (end, loss) = job.curve("val_loss")
    assert (halfway, end) == (12 * 32, 24 * 32)
    assert loss < earlier_loss < 0.8 * math.log(128)
    assert job.checkpoints[-1].metrics["val_loss"] == loss
    assert job.output("sample.txt").startswith(b"def ")
    assert not job.of_kind("differed")
