"""A job succeeds only with its budget spent or a stop asked for, and says which."""

import os
import signal
import sys
import time

import pytest

from shoal.protocol.worker_settings import read_worker_settings
from tests.support.forked_job import ForkedJob, keep, run_forked
from tests.support.gate import Gate
from tests.support.scenes import epochs_of, linear_loop, pause_at

pytestmark = pytest.mark.slow


def exits(who, code, marks):
    model, loop = linear_loop()
    for epoch in loop.epochs():
        for batch in loop.batches():
            if epoch == 1 and who == ("leader" if loop.is_leader else "follower"):
                sys.exit(code)
            loop.step(model(batch).mean())
    marks.touch()


def test_a_spent_budget_is_the_reason(tmp_path):
    job = run_forked(tmp_path, exits, "nobody", 0, tmp_path / "after")
    assert job.last.conclusion == "The script finished. It spent its budget of 96 samples."


@pytest.mark.parametrize("who", ["leader", "follower"])
def test_an_exit_within_the_loop_is_an_early_stop(tmp_path, who):
    job = run_forked(tmp_path, exits, who, 0, tmp_path / "after")
    assert job.last.outcome == "succeeded"
    assert job.last.conclusion.startswith("Stopped early: the script left its loop")
    assert job.last.conclusion.endswith("It trained on 36 of 96 samples.")


@pytest.mark.parametrize("blocks", [(1, 1), (2,)])
def test_when_one_worker_gives_up_no_other_runs_the_code_after_the_loop(tmp_path, blocks):
    job = run_forked(tmp_path, exits, "follower", 3, tmp_path / "after", blocks=blocks)
    assert job.last.outcome == "failed"
    assert "exited with status 3" in job.last.error
    assert not (tmp_path / "after").exists()


def handles_sigterm(gate, set_in_loop, marks):
    def handler(*_):
        marks.write_text(str(loop._session._cursor.position))
        sys.exit(0)

    model, loop = linear_loop()
    if not set_in_loop:
        signal.signal(signal.SIGTERM, handler)
    for _ in loop.epochs():
        if set_in_loop:
            signal.signal(signal.SIGTERM, handler)
        for batch in loop.batches():
            gate.wait(loop)
            loop.step(model(batch).mean())
    if read_worker_settings().block == "b1.1":
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(60)
    keep(loop, "finished")


@pytest.mark.parametrize("set_in_loop", [False, True])
def test_a_handler_that_exits_on_a_notice_costs_only_its_block(tmp_path, set_in_loop):
    gate = Gate(40)
    with ForkedJob(tmp_path, handles_sigterm, gate, set_in_loop, tmp_path / "handled", sync={}) as job:
        block = job.add()
        job.until(lambda _: gate.reached)
        os.kill(job.processes[block][0].pid, signal.SIGTERM)
        job.until_event("notice")
        gate.move_to()
        assert job.until_block(block, "ended").ending == "retired"
        assert (tmp_path / "handled").read_text() == "48"
        # This one is told to go in the code after the loop, which then has to run again.
        assert job.until_block(job.add(), "ended").ending == "lost"
        job.add()
        assert job.finish().training.samples == 96
    assert job.result() == "finished"


def may_skip_its_loop(gate, skips=False):
    model, loop = linear_loop()
    if not skips:
        list(epochs_of(model, loop, gate))


def test_a_resumed_script_that_exits_before_its_loop_fails_the_job(tmp_path):
    saved = pause_at(tmp_path, may_skip_its_loop, 40).checkpoints[-1].name
    with ForkedJob(tmp_path, may_skip_its_loop, None, True, attempt=2, newest_checkpoint=saved) as job:
        for _ in range(2):
            assert job.until_block(job.add(), "ended").ending == "lost"
        job.add()
        assert "exited with status 0 before its loop" in job.finish().error


def breaks(gate):
    model, loop = linear_loop(epochs=5)
    for epoch in epochs_of(model, loop):
        if epoch == 1:
            break
    if loop.is_leader:
        gate.wait(loop)
    keep(loop, epoch)


def test_a_leader_that_is_killed_after_breaking_out_is_not_replaced_by_one_that_has_passed_by(tmp_path):
    gate = Gate(0)
    with ForkedJob(tmp_path, breaks, gate, sync={}, workers={"min": 2}) as job:
        leader, follower = job.join(1)[0], job.add()
        job.until(lambda _: gate.reached and job.of_kind("stopping"))
        job.processes[leader][0].kill()
        job.until_block(follower, "ended")
        gate.move_to()
        job.add(2)
        assert job.finish().outcome == "succeeded"
    assert job.result() == 1
