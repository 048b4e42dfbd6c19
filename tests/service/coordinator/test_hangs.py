"""The hangs that a coordinator only warns of, on a clock that the test moves."""

import pytest

from shoal.protocol import messages as m
from shoal.protocol.progress import Budget
from shoal.service.coordinator import supervision as s
from shoal.service.coordinator.block import WorkerHandle
from tests.support.plain_script import Script

STILL = "The script has neither printed nor computed for 300 s. It is left running."


def run(script, seconds, cpus=0.0, gpus=()):
    for _ in range(seconds // 10):
        script.wait(10)
        script.say(s.Used(10, cpus, 1, list(gpus)))


def build_loop(script, rank=0, ranks=1):
    hello = m.Hello("", "b", rank, ranks, 10 + rank, Budget(8, 2, 8))
    script.attempt.worker_called(hello, WorkerHandle(hello.pid, id, list))


@pytest.mark.parametrize(
    ("spec", "use"),
    [
        ({}, {"cpus": 1}),
        ({}, {"gpus": [s.GpuUse(0.9, 0)]}),
        ({"elastic": True, "hang_after_s": 10}, {"cpus": 0.1}),
    ],
)
def test_a_script_that_computes_in_silence_is_not_flagged(spec, use):
    script = Script(**spec)
    script.say(s.Printed(["fitting"]))
    run(script, 400, **use)
    assert script.events("hang") == []


@pytest.mark.parametrize("newest_checkpoint", [None, "00001-000001"])
def test_a_script_that_stands_still_before_its_loop_is_flagged_and_left_running(newest_checkpoint):
    script = Script(elastic=True, newest_checkpoint=newest_checkpoint, hang_after_s=10)
    script.say(s.Printed(["loading"]))
    use = {"cpus": 0.005, "gpus": [s.GpuUse(None, None), s.GpuUse(0.9, 0, with_others=True)]}
    run(script, 290, **use)
    assert script.events("hang") == []
    run(script, 30, **use)
    assert (script.events("hang"), script.orders) == ([STILL], [])


@pytest.mark.parametrize(("with_loop", "events"), [([0], [STILL]), ([0, 1], [])])
def test_a_block_is_left_to_its_watchdogs_once_each_worker_has_built_its_loop(with_loop, events):
    script = Script(ranks=2, elastic=True)
    for rank in with_loop:
        build_loop(script, rank, ranks=2)
    script.wait(310)
    assert script.events("hang") == events


def test_a_rigid_job_with_its_own_limit_is_flagged_once_for_each_silence_however_busy():
    script = Script(hang_after_s=10)
    script.say(s.Printed(["epoch 1"]))
    run(script, 30, cpus=1)
    assert script.events("hang") == ["The script has printed nothing for 10 s. It is left running."]
    script.say(s.Printed(["epoch 2"]))
    run(script, 50, cpus=1)
    assert len(script.events("hang")) == 1
    run(script, 20, cpus=1)
    assert (len(script.events("hang")), script.orders) == (2, [])


def test_a_script_that_has_yet_to_print_gets_five_minutes_from_the_start_of_its_command():
    script = Script(hang_after_s=10)
    script.attempt.supervisor_called(s.Supervising("", "b", 0, 1, 10, installing=True), list, list)
    script.say(s.Printed(["[shoal] Installing the requirements, once for this node."]))
    script.wait(310)
    script.say(s.Started(11))
    script.wait(290)
    assert script.events("hang") == []
    script.wait(20)
    assert script.events("hang") == ["The script has printed nothing for 300 s. It is left running."]


def test_a_rank_may_wait_for_one_that_is_still_fetching_its_inputs():
    script = Script(ranks=2, absent=1)
    script.wait(310)
    assert script.events("hang") == []


def test_a_worker_whose_watchdog_falls_silent_is_flagged_once_each_time_and_left_running():
    script = Script(elastic=True, hang_after_s=10)
    build_loop(script)
    for silent_s, flagged in [(19, 0), (19, 0), (50, 1), (21, 2)]:
        script.attempt.worker_said("b", 0, m.Alive())
        script.wait(silent_s)
        assert len(script.events("hang")) == flagged
    assert script.events("hang")[0].startswith("Block b: worker 0 has run no Python for 20 s")
    assert script.orders == []
