"""Sharded blocks average as whole workers do, although each rank exchanges only its own shards."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from shoal.trainers import Loop
from tests.support import toy
from tests.support.forked_job import keep, preload, run_forked

pytestmark = pytest.mark.slow

preload("torch.distributed.fsdp")

LOCAL = {"local_steps": 2, "block_rounds": 2}


def train(sharded, hidden):
    """The second rank's shards of the last layer are empty, and with one hidden unit all of them are."""
    model = toy.seeded(lambda: nn.Sequential(nn.Linear(5, hidden), nn.Tanh(), nn.Linear(hidden, 1)).double())
    if sharded:
        torch.distributed.init_process_group("gloo")
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    loop = Loop(model, toy.OPTIMIZERS["adamw"](model.parameters()), toy.dataset(96), batch_size=8, epochs=1)
    for _ in loop.epochs():
        for inputs, targets in loop.batches():
            loop.step(nn.functional.mse_loss(model(inputs), targets[:, :1]))
    keep(loop, {name: one.full_tensor() if sharded else one for name, one in model.state_dict().items()})


@pytest.mark.parametrize(
    ("sync", "hidden", "tolerance"),
    [
        (LOCAL | {"correct_adam": True, "outer": "diloco"}, 7, 1e-8),
        (LOCAL | {"correct_adam": True, "outer": "bmuf", "overlap": True, "compression": "bf16"}, 1, 1e-8),
        (LOCAL | {"compression": "topk", "density": 1}, 7, 1e-7),
    ],
    ids=["adam and diloco", "overlap and bf16", "error feedback"],
)
def test_two_sharded_blocks_end_as_two_whole_workers_do(tmp_path, sync, hidden, tolerance):
    workers = {"min": 4, "per_block": 2, "sharded": True}
    sharded = run_forked(tmp_path / "sharded", train, True, hidden, blocks=(2, 2), sync=sync, workers=workers)
    whole = run_forked(tmp_path / "whole", train, False, hidden, sync=sync)
    assert (sharded.last.outcome, whole.last.outcome) == ("succeeded", "succeeded"), sharded.last.error
    torch.testing.assert_close(sharded.result(), whole.result(), rtol=0, atol=tolerance)
