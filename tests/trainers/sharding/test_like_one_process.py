"""However a model is sharded, it ends with the weights that one process gives it."""

from dataclasses import replace

import pytest
import torch

from tests.support.forked_job import ForkedJob, run_alone, run_forked, run_under_torchrun
from tests.support.gate import Gate
from tests.support.sharded_script import BATCH, KINDS, Script, needs_pipelines, train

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
        pytest.param(2, Script("interleaved", epochs=1, by_tokens=False), marks=needs_pipelines),
        pytest.param(4, Script("pipeline+fsdp", epochs=1, loop={"micro_batch": 4}), marks=needs_pipelines),
        pytest.param(4, Script("pipeline+tensor", epochs=1), marks=needs_pipelines),
    ],
    ids=lambda value: getattr(value, "kind", value),
)
def test_under_torchrun(tmp_path, workers, script):
    assert_like_one_process(run_under_torchrun(tmp_path / "run", workers, train, script), script, tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_two_blocks_of_two_through_a_join_a_kill_and_a_pause(tmp_path, kind):
    size = 4 if kind == "fsdp+tensor" else 2
    script, gate = Script(kind), Gate(0)
    spec = {"sync": {}, "workers": {"min": size, "max": 3 * size, "per_block": size, "sharded": True}}

    def add_at(job, position):
        """Returns once the block trains, which it has to before the job is two steps on."""
        gate.move_to(position)
        job.until(lambda status: gate.reached or status.outcome)
        block = job.until_block(job.add(size), "ready").block
        gate.move_to(position + 2 * BATCH)
        job.until_block(block, "training")
        job.until(lambda status: gate.reached or status.outcome)
        return block

    with ForkedJob(tmp_path, train, script, gate, **spec) as job:
        first = job.add(size)
        add_at(job, BATCH)
        job.processes[first][1].kill()  # In the middle of a step, whose samples the other block takes over.
        job.until_block(first, "ended")
        add_at(job, 5 * BATCH)
        job.retire(*job.processes)
        job.status()
        gate.move_to()
        paused = job.until(lambda status: all(block.state == "ended" for block in status.blocks))
    assert 7 * BATCH <= paused.training.samples < 9 * BATCH
    assert [len(job.of_kind(kind)) for kind in ("joined", "lost", "restored")] == [2, 1, 0]

    with ForkedJob(tmp_path, train, script, gate, attempt=2, **spec) as job:
        gate.move_to(0)
        job.add(size)
        add_at(job, paused.training.samples)
        gate.move_to()
        status = job.finish()
    assert status.outcome == "succeeded", status.error
    assert len(job.of_kind("restored")) == 1
    assert_like_one_process(job.result(), script, tmp_path)


@pytest.mark.parametrize(
    ("kind", "sync"),
    [
        ("fsdp", {"local_steps": 2, "block_rounds": 2, "outer": "diloco"}),
        ("tensor", {"local_steps": 2, "overlap": True}),
        ("tensor", {"local_steps": 2, "fragments": 1}),
        pytest.param("pipeline", {"block_rounds": 3}, marks=needs_pipelines),
    ],
)
def test_under_local_sgd_a_sharded_block_trains_as_one_worker_would(tmp_path, kind, sync):
    workers = {"min": 4, "per_block": 2, "sharded": True}
    job = run_forked(tmp_path, train, Script(kind, epochs=2), blocks=[2, 2], workers=workers, sync=sync)
    assert job.last.outcome == "succeeded", job.last.error
    expected = run_forked(tmp_path / "whole", train, Script("whole", epochs=2), blocks=[1, 1], sync=sync)
    torch.testing.assert_close(job.result(), expected.result(), rtol=0, atol=1e-8)
