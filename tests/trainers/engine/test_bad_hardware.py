"""What bad GPUs do, done by real processes on the CPU."""

import pytest

from shoal.service.coordinator.control import DesiredState
from tests.support.process_job import ProcessJob, write_script

pytestmark = pytest.mark.slow

SCRIPT = """
import resource

def ecc():
    raise torch.AcceleratorError("CUDA error: uncorrectable ECC error encountered")

def watchdog():
    print("terminate called after throwing an instance of 'c10::DistBackendError'")
    print("  what():  [Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=3)")
    print(*(f"frame #{{number}}: <unknown function>" for number in range(30)), sep="\\n")
    abort()

def abort():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.abort()

def hang():
    time.sleep(1e6)

def slow_compiler():
    torch.compile(lambda x: x + 1, backend=lambda graph, _: time.sleep(4) or graph)(torch.ones(1))

for epoch in loop.epochs():
    for step, batch in enumerate(loop.batches()):
        if (me.block, epoch, step) == ("block-1", 0, 3):
            {fault}()
        loop.step(model(batch).mean())
"""


def run_two_blocks(folder, fault):
    script = write_script(folder, SCRIPT.format(fault=fault))
    with ProcessJob(folder, script, workers={"min": 2}, sync={}, hang_after_s=2) as job:
        job.join(1)
        job.add()
        job.until_samples(1)
        job.desired = DesiredState(min_workers=1)
        status = job.finish()
    assert (status.outcome, status.training.samples) == ("succeeded", 180), status.error
    assert any("other blocks have finished" in one.message for one in job.of_kind("hang")) == (
        fault == "hang"
    )
    return status.blocks[1]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("ecc", "uncorrectable ECC"),
        ("watchdog", "Watchdog caught"),
        ("abort", "SIGABRT"),
        ("hang", "has not moved"),
    ],
)
def test_a_bad_gpu_costs_its_block_and_not_the_job(tmp_path, fault, reason):
    block = run_two_blocks(tmp_path, fault)
    assert block.ending == "lost"
    assert reason in block.fault.reason


def test_a_block_that_compiles_is_waited_for(tmp_path):
    assert run_two_blocks(tmp_path, "slow_compiler").ending == "finished"


PLAIN = """
import time, warnings
warnings.warn("CUDA initialization: The NVIDIA driver on your system is too old (found version 12020).")
time.sleep(1e6)
"""


@pytest.mark.parametrize("plain", [False, True])
def test_a_worker_never_falls_back_from_its_gpu_to_the_cpu(tmp_path, plain):
    script = write_script(tmp_path, "list(loop.epochs())")
    text = "import os; os.environ['CUDA_VISIBLE_DEVICES'] = '99'\n" + script.read_text()
    script.write_text(PLAIN if plain else text)
    with ProcessJob(tmp_path, script, workers={"gpus": 1}) as job:
        block = job.until_block(job.add(), "ended")
        assert (block.ending, job.status().outcome) == ("lost", None)
    assert "cannot use its GPU" in block.fault.reason


COLLECTIVE = """
import os, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
if dist.get_rank():
    os._exit(75)
dist.all_reduce(torch.ones(1))
"""


def test_an_error_in_the_scripts_own_collective_loses_the_block_though_no_kill_is_known(tmp_path):
    (script := tmp_path / "train.py").write_text(COLLECTIVE)
    with ProcessJob(tmp_path, script, workers={"min": 2}, elastic=False) as job:
        block = job.until_block(job.add(2), "ended")
        assert (block.ending, block.fault.rank, job.status().outcome) == ("lost", None, None)
