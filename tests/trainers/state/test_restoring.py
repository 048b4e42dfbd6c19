"""Nothing that is stored is lost to a node's fault, and a leader finds the job's files."""

from dataclasses import replace

import pytest
import safetensors.torch

from shoal.storage.checkpoints import STATE
from tests.support.forked_job import ForkedJob, keep, run_forked
from tests.support.gate import Gate
from tests.support.scenes import epochs_of, linear_loop, pause_at, resume

pytestmark = pytest.mark.slow


def logs_epochs(gate):
    model, loop = linear_loop(epochs=4)
    for epoch in epochs_of(model, loop, gate):
        if loop.is_leader:
            with (loop.output_dir / "history.csv").open("a") as history:
                print(epoch, file=history)
            if epoch == 0:
                (loop.output_dir / "best.txt").write_text("the first")
    if loop.is_leader:
        keep(loop, (loop.output_dir / "best.txt").read_text())


def test_after_a_pause_the_files_are_there(tmp_path):
    job = resume(pause_at(tmp_path, logs_epochs, 72), logs_epochs, size=2)
    assert (job.output("history.csv"), job.result()) == (b"0\n1\n2\n3\n", "the first")


@pytest.mark.parametrize("killed", [False, True])
def test_whoever_takes_over_finds_the_files(tmp_path, killed):
    gate = Gate(72)
    with ForkedJob(tmp_path, logs_epochs, gate, sync={}, workers={"min": 2}) as job:
        leader, _ = job.join(1)[0], job.add()
        job.until(lambda _: gate.reached)
        job.desired = replace(job.desired, min_workers=1)
        job.processes[leader][0].kill() if killed else job.retire(leader)
        gate.move_to()
        job.finish()
    assert (job.output("history.csv"), job.result()) == (b"0\n1\n2\n3\n", "the first")


@pytest.mark.parametrize("lacks", ["the storage", "a file"])
def test_a_node_that_cannot_see_the_checkpoint_is_lost_and_nothing_is_discarded(tmp_path, lacks):
    name = pause_at(tmp_path, logs_epochs, 72).checkpoints[-1].name
    file = tmp_path / f"storage/jobs/job/checkpoints/{name}/{STATE}"
    with ForkedJob(tmp_path, logs_epochs, None, attempt=2, newest_checkpoint=name, sync={}) as job:
        if lacks == "a file":
            file.rename(tmp_path / "aside")
        job.add(2, storage=tmp_path / "not mounted" if lacks == "the storage" else None)
        assert f"checkpoint {name}" in job.until_event("lost").message
        if lacks == "a file":
            (tmp_path / "aside").rename(file)
        job.add()
        assert job.finish().outcome == "succeeded"
    assert [event.samples for event in job.of_kind("restored")] == [80]
    assert not job.damaged


def test_a_checkpoint_that_went_to_a_nodes_own_disk_is_not_sealed(tmp_path):
    with ForkedJob(tmp_path, logs_epochs, None) as job:
        job.add(storage=tmp_path / "not mounted")
        assert "did not arrive" in job.until(lambda status: status.storage_error).storage_error
    assert not job.checkpoints


def fails_to_save_once():
    real = safetensors.torch.save_file

    def failing(*_, **__):
        safetensors.torch.save_file = real
        raise KeyError("unforeseen")

    safetensors.torch.save_file = failing
    logs_epochs(None)


def test_an_unforeseen_error_in_saving_is_reported_and_retried(tmp_path):
    job = run_forked(tmp_path, fails_to_save_once, blocks=[1])
    assert "unforeseen" in job.of_kind("storage")[0].message
    assert [manifest.progress.samples for manifest in job.checkpoints] == [128]
