"""The output files of a sharded block. Here each worker has its own folder, as on a node of its own."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from shoal.trainers import Loop
from tests.support.forked_job import ForkedJob, preload

pytestmark = pytest.mark.slow

preload(__name__)


def write_a_part(text):
    dist.init_process_group("gloo")
    model = fully_shard(torch.nn.Linear(2, 2))
    loop = Loop(model, torch.optim.SGD(model.parameters(), lr=0.1), torch.ones(4, 2), batch_size=4, epochs=1)
    for _ in loop.epochs():
        for inputs in loop.batches():
            loop.step(model(inputs).mean())
    part = loop.output_dir / f"part-{dist.get_rank()}"
    part.write_text(f"{part.read_text() if part.exists() else ''}{text}")


def test_every_rank_of_a_new_leading_block_finds_its_stored_file_and_replaces_it(tmp_path):
    for attempt, text in enumerate("ab", start=1):
        with ForkedJob(
            tmp_path, write_a_part, text, attempt=attempt, workers={"min": 2, "sharded": True}
        ) as job:
            job.add(2)
            assert job.finish().outcome == "succeeded"
    assert [job.output(f"part-{rank}") for rank in range(2)] == [b"ab", b"ab"]
