import io
import runpy

import pytest
import torch

from shoal.storage.stores import Storage, output_prefix
from tests.support.examples import EXAMPLES
from tests.support.forked_job import preload, run_forked
from tests.support.polling import JOB_ID

preload("shoal.trainers.lightning")


@pytest.mark.slow
def test_the_example_learns_on_two_workers_and_keeps_its_best_checkpoint(tmp_path):
    job = run_forked(tmp_path, runpy.run_path, str(EXAMPLES / "lightning/train.py"))
    assert job.last.outcome == "succeeded", job.last.error
    assert job.curve("val_accuracy")[-1][1] > 0.93
    storage = Storage(job.settings.storage)
    (key,) = [key for key in storage.sizes(output_prefix(JOB_ID)) if key.endswith(".ckpt")]
    checkpoint = torch.load(io.BytesIO(job.output(key[key.index("lightning_logs") :])))
    assert checkpoint["hyper_parameters"] == {"lr": 3e-3}
