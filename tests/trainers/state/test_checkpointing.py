"""Checkpoints when things go wrong: real processes, a real disk and a real S3 server."""

import os
import signal
import subprocess

import pytest
import safetensors.torch

from shoal.storage.checkpoints import STATE, WEIGHTS, CheckpointStore
from shoal.storage.stores import Storage
from tests.support.polling import JOB_ID
from tests.support.process_job import SCRIPTS, ProcessJob, assert_each_sample_once
from tests.support.s3 import s3  # noqa: F401

pytestmark = pytest.mark.slow

OFTEN = {"sync": {}, "checkpoints": {"every_s": 0.01}}


def store_of(job):
    return CheckpointStore(Storage(job.settings.storage), JOB_ID)


def test_a_half_written_and_a_truncated_checkpoint_are_passed_over(tmp_path):
    script = tmp_path / "dies_saving.py"
    script.write_text(f"""
import os, runpy, signal
from shoal.storage.checkpoints import CheckpointStore
put = CheckpointStore.put
def put_or_die(store, name, path):
    if (name, path.name) == ("00001-000003", "state.pt"):
        os.kill(os.getpid(), signal.SIGKILL)
    return put(store, name, path)
CheckpointStore.put = put_or_die
runpy.run_path({str(SCRIPTS / "tally.py")!r})
""")
    with ProcessJob(tmp_path, script, **OFTEN) as job:
        job.add()
        job.until_event("lost")
        store = store_of(job)
        assert store.names(unsealed=True)[0] == "00001-000003"
        assert store.names() == ["00001-000002", "00001-000001"]
        os.truncate(tmp_path / "storage" / store.key("00001-000002", STATE), 100)
        job.add(2)
        assert_each_sample_once(job)

    messages = [event.message for event in job.events]
    assert (
        "Checkpoint 00001-000002 is damaged and was passed over: state.pt does not match its checksum"
        in messages
    )
    assert [damaged.name for damaged in job.damaged] == ["00001-000002"]
    assert "Block block-1 resumed from checkpoint 00001-000001" in messages
    newest = store.manifest(store.names()[0])
    assert safetensors.torch.load(store.get(newest, WEIGHTS))["tally"].equal(job.output("result.pt")["tally"])


@pytest.fixture
def small_disk(tmp_path):
    path = tmp_path / "disk"
    path.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=64m", "none", path], capture_output=True
    ).returncode:
        pytest.skip("mounting a small disk needs root")
    yield path
    subprocess.run(["umount", "--lazy", path], check=True)


def test_a_full_disk_is_shown_and_leaves_the_last_checkpoint_usable(tmp_path, small_disk):
    with ProcessJob(tmp_path, "tally.py", storage=small_disk, **OFTEN) as job:
        (block,) = job.join(1)
        job.until(lambda _: job.checkpoints)
        subprocess.run(["dd", "if=/dev/zero", f"of={small_disk}/ballast", "bs=64k"], capture_output=True)
        assert "No space left" in job.until(lambda status: status.storage_error).storage_error
        job.train_on()
        os.kill(block.pids[0], signal.SIGKILL)
        job.add()
        assert job.until_event("restored").samples == job.checkpoints[-1].progress.samples
        (small_disk / "ballast").unlink()
        assert_each_sample_once(job)


def test_training_outlasts_an_s3_outage_and_resumes_from_s3(tmp_path, s3):  # noqa: F811
    url = s3.url()
    with ProcessJob(tmp_path, "tally.py", storage=url, **OFTEN) as job:
        job.add()
        job.until(lambda _: job.checkpoints)
        s3.stop()
        during = job.until(lambda status: status.storage_error).training.samples
        job.train_on()
        s3.start()
        job.until(lambda status: not status.storage_error and job.checkpoints[-1].progress.samples > during)
    with ProcessJob(tmp_path, "tally.py", attempt=2, storage=url, sync={}) as job:
        job.add(2)
        assert_each_sample_once(job)

    assert job.of_kind("restored")[0].samples > during
