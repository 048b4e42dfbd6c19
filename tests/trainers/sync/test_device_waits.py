"""How often a worker would wait for a GPU, counted on tensors that claim not to be on the CPU."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from tests.support import toy
from tests.support.threaded_job import run_in_threads

pytestmark = pytest.mark.slow

READS = {"item", "tolist", "__float__", "__int__", "__bool__", "numpy", "cpu"}


class Reads(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, _types, arguments=(), keywords=None):
        self.count += function.__name__ in READS
        return function(*arguments, **keywords or {})


@pytest.mark.parametrize(
    ("blocks", "sync", "per_eight_steps"),
    [
        ([1], {}, 8),
        ([1, 1], {}, 16),
        ([1], {"local_steps": 2, "block_rounds": 4}, 1),
        ([1, 1], {"local_steps": 2, "block_rounds": 4}, 2),
        ([2], {"block_rounds": 8}, 11),
    ],
)
def test_checking_a_step_adds_no_wait(tmp_path, monkeypatch, blocks, sync, per_eight_steps):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)

    def reads(steps):
        def train(*_):
            with Reads() as counted:
                toy.script(8 * steps, 8, 1, max_grad_norm=1)()
            return counted.count

        (tmp_path / str(steps)).mkdir()
        return run_in_threads(tmp_path / str(steps), train, blocks, sync=sync).values[0]

    assert reads(24) - reads(16) == per_eight_steps
