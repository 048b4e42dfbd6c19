"""Agreement with PyTorch's own distributed training, which runs here in real processes."""

import pytest
import torch
import torch.distributed as dist

from tests.support import toy
from tests.support.forked_job import forking
from tests.support.oracles import PROBLEM, train_with_pytorch
from tests.support.threaded_job import run_in_threads

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def pytorch(tmp_path_factory):
    assert dist.is_gloo_available()
    folder = tmp_path_factory.mktemp("oracles")
    processes = [forking.Process(target=train_with_pytorch, args=[rank, folder]) for rank in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 4
    return torch.load(folder / "results.pt")


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_exact_mode_agrees_with_ddp(tmp_path, pytorch, optimizer):
    job = run_in_threads(tmp_path, toy.script(*PROBLEM, optimizer), [2, 2], sync={})
    toy.assert_same(job.values, pytorch["ddp", optimizer])


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_two_levels_agree_with_the_hierarchical_averager(tmp_path, pytorch, optimizer):
    job = run_in_threads(
        tmp_path, toy.script(*PROBLEM, optimizer), [2, 2], sync={"local_steps": 2, "block_rounds": 3}
    )
    toy.assert_same(job.values, pytorch["hierarchical", optimizer])
    assert not torch.allclose(job.values[0]["0.weight"], pytorch["ddp", optimizer]["0.weight"])
