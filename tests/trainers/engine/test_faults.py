"""Blocks that come, go, die and freeze: real processes and real signals."""

import os
import signal
from contextlib import suppress

import psutil
import pytest
import torch

from tests.support.process_job import ProcessJob, assert_each_sample_once, write_script
from tests.support.processes import is_gone, wait_until

pytestmark = pytest.mark.slow

LOCAL = {"local_steps": 2, "block_rounds": 2}


@pytest.mark.parametrize(
    ("sync", "shards"),
    [
        ({}, False),
        (LOCAL, False),
        (LOCAL | {"overlap": True}, False),
        (LOCAL, True),
        (LOCAL | {"overlap": True}, True),
    ],
    ids=["exact", "local", "overlap", "local shards", "overlap shards"],
)
def test_each_sample_is_committed_once_through_resizes_and_a_kill(tmp_path, sync, shards):
    params = {"samples": 1003, "batch_size": 24, "loader_workers": int(sync == LOCAL), "shards": shards}
    with ProcessJob(tmp_path, "tally.py", sync=sync, params=params) as job:
        first, second = job.join(2, 2)
        job.train_on()
        job.retire(first.block)
        assert job.until_block(first.block, "ended").ending == "retired"
        (third,) = job.join(1)
        job.train_on()
        os.kill(second.pids[1], signal.SIGKILL)
        lost = job.until_event("lost")
        survivor = job.train_on().blocks[2]
        result = assert_each_sample_once(job)

    assert "worker 1 was killed by SIGKILL" in lost.message
    # Its share of two rounds at most. It may be none, since the kill can land at a round boundary, such as
    # an epoch's end. The tests of stints and fragments choose the moment, and check the exact cost.
    assert lost.cost_samples <= 2 * 4 * 16
    assert (survivor.pids, survivor.state) == (third.pids, "training")
    assert not job.of_kind("restored")
    assert job.of_kind("retired")[0].cost_s > 0
    if not sync:  # The survivors completed the lost block's batch, so every step kept the global batch.
        steps = result["tally"].sum(dim=2).flatten()
        assert torch.isclose(steps, torch.tensor(0.01 / 24).double()).sum() == 2 * (1003 - 1003 % 24)


@pytest.mark.parametrize(
    "sync", [{"outer": "diloco"}, {"outer": "bmuf", "compression": "powersgd", "rank": 1, "overlap": True}]
)
def test_a_block_replaced_mid_round_agrees_on_anchor_outer_state_and_buffers(tmp_path, sync):
    with ProcessJob(tmp_path, "tally.py", sync=LOCAL | sync) as job:
        first, _ = job.join(1, 2)
        job.train_on()
        os.kill(first.pids[0], signal.SIGKILL)
        job.join(1)
        assert job.finish().outcome == "succeeded"

    # Had the newcomer's outer momentum differed, so would its weights from the first commit on.
    for epoch in (0, 1):
        digests = job.printed(f"epoch {epoch} ends")
        assert (len(digests), len(set(digests))) == (3, 1)


def test_workers_that_hear_of_a_notice_apart_leave_together(tmp_path):
    with ProcessJob(tmp_path, "tally.py", sync=LOCAL | {"local_steps": 40}) as job:
        (block,) = job.join(2)
        os.kill(block.pids[1], signal.SIGTERM)
        job.until_event("notice")
        with suppress(ProcessLookupError):
            os.kill(block.pids[0], signal.SIGTERM)
        assert job.until_block(block.block, "ended").ending == "retired"
        committed = job.status().training.samples
        assert committed < 243, "the round was not cut short"
        job.join(1)
        assert_each_sample_once(job)

    assert [event.cost_samples for event in job.of_kind("restored")] == [0] * bool(committed)
    assert not job.of_kind("lost")


def test_a_frozen_block_that_wakes_can_neither_commit_nor_save(tmp_path):
    with ProcessJob(tmp_path, "tally.py", sync=LOCAL, checkpoints={"every_s": 0.01}) as job:
        first, _ = job.join(1, 1)
        job.train_on()
        frozen = job.blocks[first.block].processes()
        for process in frozen:
            process.suspend()
        lost = job.until_event("lost")
        assert "silent" in lost.message
        job.train_on()
        for process in frozen:
            with suppress(psutil.NoSuchProcess):
                process.resume()
        wait_until(lambda: is_gone(first.pids[0]))
        assert [block.working for block in job.status().blocks] == [False, True]
        assert_each_sample_once(job)

    saved = [manifest.progress.samples for manifest in job.checkpoints]
    assert saved == sorted(saved)


def test_a_stopped_script_is_lost_although_its_supervisor_lives(tmp_path):
    with ProcessJob(tmp_path, "tally.py", sync=LOCAL, workers={"min": 2}) as job:
        _, second = job.join(1, 1)
        job.train_on()
        os.kill(second.pids[0], signal.SIGSTOP)
        waiting = job.until_event("waiting")
        job.until(lambda _: job.checkpoints)
        assert job.checkpoints[0].progress.samples == waiting.samples == job.status().training.samples
        job.join(1)
        assert_each_sample_once(job)
        wait_until(lambda: is_gone(second.pids[0]))


def test_a_long_evaluation_is_left_alone_and_a_hang_is_flagged_with_its_stack(tmp_path):
    script = write_script(
        tmp_path,
        """
        def evaluate():
            ends = time.monotonic() + 6
            while time.monotonic() < ends:
                time.sleep(0.11)
                time.sleep(0.17)

        def deadlock():
            signal.pause()

        for epoch in loop.epochs():
            for batch in loop.batches():
                loop.step(model(batch).mean())
            if loop.is_leader:
                evaluate() if epoch == 0 else deadlock()
        """,
    )
    with ProcessJob(tmp_path, script, workers={"min": 2}, hang_after_s=2) as job:
        job.join(1, 1)
        hang = job.until_event("hang")
        assert [block.state for block in job.status().blocks] == ["training", "training"]

    assert "in deadlock" in hang.message
    assert hang.samples == 120


def test_an_only_block_that_freezes_holding_pythons_lock_is_flagged_and_left_running(tmp_path):
    script = write_script(
        tmp_path,
        """
        import ctypes

        for epoch in loop.epochs():
            for batch in loop.batches():
                loop.step(model(batch).mean())
            if epoch == 1:
                ctypes.PyDLL(None).sleep(600)
        """,
    )
    with ProcessJob(tmp_path, script, hang_after_s=1) as job:
        job.join(1)
        job.until_samples(120)
        wait_until(lambda: job.status() and any("no Python" in one.message for one in job.of_kind("hang")))
        assert [block.state for block in job.status().blocks] == ["training"]


def test_a_script_that_raises_fails_the_job_with_its_own_traceback(tmp_path):
    script = write_script(
        tmp_path,
        """
        for epoch in loop.epochs():
            for batch in loop.batches():
                if epoch == 1 and me.rank == 1:
                    raise KeyError("my own mistake")
                loop.step(model(batch).mean())
        print("finished")
        """,
    )
    with ProcessJob(tmp_path, script, workers={"min": 3}) as job:
        job.join(1)
        job.add(2)
        status = job.finish()

    assert status.outcome == "failed"
    assert status.error.startswith("Traceback")
    assert "KeyError: 'my own mistake'" in status.error
    assert not job.printed("finished")


def test_one_worker_breaking_out_of_both_loops_ends_training_for_all(tmp_path):
    script = write_script(
        tmp_path,
        """
        for epoch in loop.epochs():
            for batch in loop.batches():
                loop.step(model(batch).mean())
                if me.rank == 1:
                    break
            if me.rank == 1:
                break
        print("finished")
        """,
    )
    with ProcessJob(tmp_path, script, workers={"min": 3}, sync=LOCAL) as job:
        job.join(1)
        job.add(2)
        status = job.finish()

    assert status.outcome == "succeeded", status.error
    assert len(job.printed("finished")) == 3
    assert 0 < status.training.samples < 60


def test_a_script_can_still_terminate_its_own_children(tmp_path):
    script = write_script(
        tmp_path,
        """
        import multiprocessing
        fork = multiprocessing.get_context("fork")
        for epoch in loop.epochs():
            started = fork.Event()
            child = fork.Process(target=lambda: started.set() or time.sleep(60))
            child.start()
            started.wait()
            child.terminate()
            child.join()
            print("child", child.exitcode)
            loop.stop()
        """,
    )
    with ProcessJob(tmp_path, script) as job:
        job.add()
        assert job.finish().outcome == "succeeded"

    assert job.printed("child") == [f"child {-signal.SIGTERM}"]


def test_the_code_after_the_loop_runs_again_if_its_leader_is_killed(tmp_path):
    script = write_script(
        tmp_path,
        """
        for epoch in loop.epochs():
            print("epoch", epoch)
            for batch in loop.batches():
                loop.step(model(batch).mean())
        if me.block == "block-0":
            os.kill(os.getpid(), signal.SIGKILL)
        print("finished")
        """,
    )
    with ProcessJob(tmp_path, script) as job:
        job.add()
        job.until_event("lost")
        job.add()
        assert job.finish().outcome == "succeeded"

    assert job.printed(("epoch", "finished")) == ["epoch 0", "epoch 1", "epoch 2", "finished"]
