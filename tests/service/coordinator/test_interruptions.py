"""A script that is stopped before its work is done: at its time limit, or to be resumed."""

import signal

import pytest

from shoal.service.coordinator import supervision as s
from shoal.service.coordinator.plain_script.monitor import SAVE_GRACE_S, STOP_GRACE_S
from tests.support.plain_script import TRACEBACK, Script

TAKEN_BACK = {"retire": {"b": "the scheduler has taken it back"}}


def resume(script, *reports):
    """Stops its block, and has another give these reports."""
    script.status(**TAKEN_BACK)
    script.exit(0)
    script.attempt.supervisor_called(s.Supervising("", "c", 0, 1, 20), script.orders.append, list)
    script.attempt.supervisor_said("c", 0, s.Reported([s.ScriptReport("main", *one) for one in reports]))


@pytest.mark.parametrize("code", [0, 1, -signal.SIGTERM, -signal.SIGKILL])
def test_the_limit_needs_no_poll_and_no_exit_status_after_its_signal_counts(code):
    script = Script(time_limit_s=5)
    script.wait(4.8)
    assert not script.orders
    script.wait(0.4)
    assert script.orders == [s.Terminate(STOP_GRACE_S, spare_outputs=True, expects_save=True)]
    script.exit(code)
    script.wait(60)
    status = script.status()
    assert (status.outcome, status.blocks[0].ending) == (None, "retired")
    assert status.ran_s == pytest.approx(5.2)


@pytest.mark.parametrize(("fields", "ran_s"), [({}, 0), ({"elastic": True}, 0), ({"resumable": True}, 3)])
def test_a_script_that_is_stopped_for_others_gets_back_the_time_whose_work_is_lost(fields, ran_s):
    script = Script(time_limit_s=5, **fields)
    script.wait(3)
    resume(script)
    assert script.status().ran_s == pytest.approx(ran_s, abs=0.3)


def test_a_fixed_size_job_that_resumes_from_a_checkpoint_gets_no_time_back():
    script = Script(newest_checkpoint="saved", time_limit_s=5)
    script.wait(3)
    resume(script)
    assert script.status().ran_s == pytest.approx(3, abs=0.3)


@pytest.mark.parametrize(("signalled", "outcome"), [(False, "succeeded"), (True, None)])
def test_a_script_succeeds_only_if_every_rank_ended_before_the_signal(signalled, outcome):
    script = Script(2, resumable=True)
    script.status(**TAKEN_BACK)
    assert script.orders == 2 * [s.Terminate(SAVE_GRACE_S, spare_outputs=True, expects_save=True)]
    script.exit(0, terminated=False)
    script.exit(0, rank=1, terminated=signalled)
    assert script.status().outcome == outcome


@pytest.mark.parametrize(("step", "warned"), [(30, True), (95, False)])
def test_a_resumable_script_that_ends_unasked_with_steps_left_is_warned(step, warned):
    script = Script(resumable=True)
    script.report(step, total=100)
    script.exit(0, terminated=False)
    assert script.status().outcome == "succeeded"
    assert [f"at step {step} of 100" in text for text in script.events("warning")] == [True] * warned


def test_under_notice_the_signal_may_be_the_nodes_own():
    script = Script(resumable=True)
    script.say(s.Noticed("preempted", 30))
    assert script.orders == [s.Terminate(28, expects_save=True)]
    script.exit(0, terminated=False)
    assert script.status().outcome is None


@pytest.mark.parametrize(
    ("ending", "said"),
    [
        ({"code": 1, "error": f"{TRACEBACK}KeyError: 'model'"}, "worker 0 raised KeyError: 'model'"),
        ({"code": 0, "stored": False}, "its outputs could not all be stored"),
    ],
)
def test_a_save_that_went_wrong_is_warned_of(ending, said):
    script = Script(resumable=True)
    script.status(**TAKEN_BACK)
    script.exit(**ending)
    assert script.status().outcome is None
    assert [text.rpartition("incomplete: ")[2] for text in script.events("warning")] == [said]


def test_values_without_steps_are_numbered_on_after_a_stop():
    script = Script(resumable=True)
    for step in (1, 2):
        script.report(step, origin="count", loss=step)
    resume(script, ("count", 1, {"loss": 3}))
    assert script.points() == [("loss", 1, 1), ("loss", 2, 2), ("loss", 3, 3)]
    assert script.status().training.samples == 3


@pytest.mark.parametrize(("first_step", "stops"), [(3, True), (1, False)])
def test_patience_carries_on_unless_the_script_went_back(first_step, stops):
    script = Script(resumable=True, stop={"metric": "loss", "patience": 2})
    script.report(1, loss=1)
    script.report(2, loss=2)
    resume(script, ("step", first_step, {"loss": 3}))
    assert any("has not improved for 2" in text for text in script.events("stopping")) == stops
