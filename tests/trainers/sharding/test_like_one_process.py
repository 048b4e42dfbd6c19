"""However a model is sharded, it ends with the weights that one process gives it."""

from dataclasses import replace

import pytest
import torch

from tests.support.forked_job import run_alone, run_under_torchrun
from tests.support.sharded_script import Script, train

pytestmark = pytest.mark.slow


def assert_like_one_process(result, script, folder):
    expected = run_alone(folder / "alone", train, replace(script, kind="whole"))
    torch.testing.assert_close(result, expected, rtol=0, atol=1e-8)


@pytest.mark.parametrize(
    ("workers", "script"),
    [
        (3, Script("fsdp", epochs=1, loop={"micro_batch": 1})),
        (2, Script("fsdp", epochs=1, by_tokens=False)),
        (4, Script("hybrid", epochs=1)),
        (2, Script("sequence", epochs=1, loop={"micro_batch": 4})),
        (4, Script("fsdp+tensor", epochs=1)),
        (2, Script("interleaved", epochs=1, by_tokens=False)),
        (4, Script("pipeline+fsdp", epochs=1, loop={"micro_batch": 4})),
        (4, Script("pipeline+tensor", epochs=1)),
    ],
    ids=lambda value: getattr(value, "kind", value),
)
def test_under_torchrun(tmp_path, workers, script):
    assert_like_one_process(run_under_torchrun(tmp_path / "run", workers, train, script), script, tmp_path)
