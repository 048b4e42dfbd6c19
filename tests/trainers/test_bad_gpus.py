"""Bad GPUs under the adapters, and in a sharded block."""

import os

import pytest
import torch

from shoal.protocol.worker_settings import read_worker_settings
from shoal.service.coordinator.control import DesiredState
from tests.support import hugging_face, lightning_script, sharded_script
from tests.support.forked_job import ForkedJob, run_alone
from tests.support.gate import Gate

pytestmark = pytest.mark.slow


def without_its_gpu(framework):
    os.environ["CUDA_VISIBLE_DEVICES"] = "99"
    if framework == "lightning":
        lightning_script.train(lightning_script.Script())
    else:
        hugging_face.work(hugging_face.Script(), Gate())


@pytest.mark.parametrize("framework", ["lightning", "hugging face"])
def test_an_adapter_does_not_fall_back_to_the_cpu(tmp_path, framework):
    with ForkedJob(tmp_path, without_its_gpu, framework, workers={"gpus": 1}) as job:
        block = job.until_block(job.add(), "ended")
    assert block.ending == "lost"
    assert "cannot use its GPU" in block.fault.reason


class FailingGpu:
    def wait(self, loop):
        me = read_worker_settings()
        if (me.block, me.rank, loop.global_step) == ("b1.1", 1, 2):
            raise torch.AcceleratorError("CUDA error: uncorrectable ECC error encountered")


def test_one_ranks_gpu_fails_in_a_sharded_block_and_the_result_is_unchanged(tmp_path):
    script, workers = sharded_script.Script(epochs=1), {"min": 4, "per_block": 2, "sharded": True}
    with ForkedJob(tmp_path, sharded_script.train, script, FailingGpu(), sync={}, workers=workers) as job:
        job.join(2)
        bad = job.until_block(job.add(2), "ended")
        job.desired = DesiredState(min_workers=2)
        assert job.finish().error is None
    assert (bad.ending, bad.fault.rank) == ("lost", 1)
    alone = run_alone(tmp_path / "alone", sharded_script.train, sharded_script.Script("whole", epochs=1))
    torch.testing.assert_close(job.result(), alone, rtol=0, atol=1e-8)
