"""A script's own DTensors are copied, compared and put back shard by shard."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from shoal.trainers import Loop
from shoal.trainers.sharding.tensors import local
from tests.support import toy
from tests.support.forked_job import ForkedJob, keep, run_alone
from tests.support.gate import Gate

BATCH, SIZE = 8, 24


def train(gate, sharded, drifts=False):
    model = toy.network()
    if sharded:
        dist.init_process_group("gloo")
        fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
    optimizer, weight = torch.optim.SGD(model.parameters(), 0.1), model[0].weight
    loop = Loop(model, optimizer, toy.dataset(SIZE), batch_size=BATCH, epochs=3)
    own = loop.register("own", {"sum": torch.zeros_like(weight), "passes": torch.zeros_like(weight)})
    for epoch in loop.epochs():
        for batch in loop.batches():
            gate.wait(loop)
            own["passes"] += 1
            loop.step(toy.loss(model, batch))
        own["sum"] += weight.detach()
        if drifts and epoch == 0 and dist.get_rank() == 1:
            local(own["sum"]).add_(1)
    keep(loop, {name: (one.full_tensor() if sharded else one).cpu() for name, one in own.items()})


@pytest.mark.slow
def test_one_ranks_drift_is_mended_and_a_lost_blocks_pass_leaves_no_trace(tmp_path):
    gate, workers = Gate(BATCH), {"min": 2, "max": 4, "per_block": 2, "sharded": True}
    with ForkedJob(tmp_path, train, gate, True, sync={}, workers=workers) as job:
        (leader,) = job.join(2)
        job.until(lambda _: gate.reached)
        job.until_block(job.add(2, gate, True, True), "ready")
        gate.move_to(SIZE + BATCH)
        job.until(lambda _: gate.reached)
        job.processes[leader][0].kill()
        job.until_block(leader, "ended")
        gate.move_to()
        assert (status := job.finish()).outcome == "succeeded", status.error

    assert [event.message.split(".")[0] for event in job.of_kind("differed")] == [
        "Workers differed in the registered 'own'"
    ]
    torch.testing.assert_close(job.result(), run_alone(tmp_path / "alone", train, gate, False))
