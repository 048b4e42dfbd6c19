"""A script without a session, as its coordinator hears of it, on a clock that the test moves."""

import math
import signal

import pytest

from shoal.protocol import messages as m
from shoal.protocol.progress import Budget
from shoal.service.coordinator import supervision as s
from shoal.service.coordinator.block import WorkerHandle
from shoal.service.coordinator.plain_script.curve import GATHER_S
from shoal.service.coordinator.plain_script.monitor import STOP_GRACE_S
from tests.support.plain_script import TRACEBACK, Script

STOP = s.Terminate(STOP_GRACE_S, spare_outputs=True)


def test_ranks_are_averaged_and_one_that_is_late_corrects_the_mean():
    script = Script(ranks=2)
    script.report(1, loss=1)
    assert script.points() == []
    script.report(1, rank=1, loss=3)
    script.report(2, loss=10)
    script.wait(2 * GATHER_S)
    script.report(2, rank=1, loss=20)
    assert script.points() == [("loss", 1, 2), ("loss", 2, 10), ("loss", 2, 15)]


def test_only_the_first_value_waits_if_one_rank_alone_reports():
    script = Script(ranks=2)
    script.report(1, loss=1)
    script.wait(2 * GATHER_S)
    script.report(2, loss=2)
    assert script.points() == [("loss", 1, 1), ("loss", 2, 2)]


def test_a_step_that_starts_again_in_each_epoch_gets_one_warning():
    script = Script()
    for step in [0, 1, 2] * 3:
        script.report(step, loss=1)
    assert [point.rewinds for point in script.status().records.metrics] == [True, False, False] * 3
    [warning] = script.events("warning")
    assert warning.startswith("The script went back to step 0 for 'loss'")


def test_a_name_that_is_reported_and_also_written_to_tensorboard_has_one_curve():
    script = Script()
    for epoch in (1, 2):
        script.report(epoch, loss=epoch)
        script.report(100 * epoch, origin="tensorboard", loss=epoch)
    assert script.points() == [("loss", 1, 1), ("loss", 2, 2)]
    assert script.status().training.samples == 2


def test_tensorboard_adds_nothing_once_the_script_has_a_session():
    script = Script()
    script.attempt.worker_called(m.Hello("", "b", 0, 1, 10, Budget(8, 2, 8)), WorkerHandle(10, id, list))
    script.report(5, origin="tensorboard", loss=1)
    script.report(5, parameters=2)
    assert script.points() == [("parameters", 0, 2)]


@pytest.mark.parametrize("first", [0, 1])
def test_progress_follows_the_steps_that_come_with_a_total(first):
    script = Script()
    for epoch in range(first, first + 4):
        script.wait(10)
        script.report(1000 * epoch + 999, loss=1)
        script.report(epoch, total=10, accuracy=1)
    training = script.status().training
    assert (training.samples, training.total_samples, training.unit) == (4, 10, "steps")
    assert training.samples_per_s == pytest.approx(0.1)


def test_a_total_may_be_given_once_and_is_dropped_when_the_script_goes_past_it():
    script = Script()
    script.report(0, origin="count", total=3)
    script.report(2, origin="tensorboard", loss=1)
    assert (script.status().training.samples, script.status().training.total_samples) == (2, 3)
    script.report(4, origin="tensorboard", loss=1)
    assert (script.status().training.samples, script.status().training.total_samples) == (4, 0)


def test_a_stop_rule_judges_the_ranks_mean_and_then_signals_them_all():
    script = Script(ranks=2, stop={"metric": "loss", "target": 1})
    for step, losses in enumerate([(0, 4), (2, 0)]):
        assert script.orders == []
        for rank, loss in enumerate(losses):
            script.report(step, rank, loss=loss)
    assert script.orders == [STOP, STOP]


def test_patience_counts_values_and_one_that_is_not_finite_is_no_improvement():
    script = Script(stop={"metric": "loss", "patience": 2})
    for step, loss in enumerate([3, 4, 2, math.nan, -math.inf]):
        assert script.orders == []
        script.report(step, loss=loss)
    assert script.orders == [STOP]


@pytest.mark.parametrize("steps", [(0, 1), (1, 2)])
def test_a_script_that_has_done_all_its_steps_is_left_to_save(steps):
    script = Script(stop={"metric": "loss", "target": 1})
    for step, loss in zip(steps, (2, 1), strict=True):
        script.report(step, total=2, loss=loss)
    script.exit(0, terminated=False)
    assert (script.orders, script.status().conclusion) == ([], "The script finished.")


def test_a_rule_whose_metric_is_never_reported_gets_a_warning():
    script = Script(stop={"metric": "val_loss", "patience": 1})
    script.report(1, loss=1)
    script.exit(0, terminated=False)
    assert script.events("warning") == ["`stop` did nothing: the script reported loss, not 'val_loss'."]


@pytest.mark.parametrize(
    ("exit", "ending", "outcome"),
    [
        ({"code": -signal.SIGTERM}, "finished", "succeeded"),
        ({"code": 0}, "finished", "succeeded"),
        ({"code": 143}, "finished", "succeeded"),
        ({"code": 1, "error": TRACEBACK + "SignalException: got signal: 15"}, "finished", "succeeded"),
        ({"code": 1, "error": TRACEBACK + "KeyError: 'model'"}, "failed", "failed"),
        ({"code": 1, "terminated": False}, "failed", "failed"),
        ({"code": 0, "error": "storage is away", "stored": False}, "lost", None),
    ],
)
def test_a_stopped_script_succeeds_unless_it_has_an_error_of_its_own_or_loses_its_files(
    exit, ending, outcome
):
    script = Script(ranks=2)
    script.report(3, total=10, loss=1)
    script.status(stop="it was not among the best")
    assert script.orders == [STOP, STOP]
    script.exit(**exit)
    script.exit(-signal.SIGTERM, rank=1)
    status = script.status()
    assert (status.blocks[0].ending, status.outcome) == (ending, outcome)
    assert status.conclusion == "Stopped early: it was not among the best. It reached step 3 of 10."


def test_silence_fails_a_script_only_after_a_report_and_printing_ends_it():
    script = Script(hang_after_s=10)
    script.wait(30)
    script.report(7, loss=1)
    script.wait(9)
    script.say(s.Printed(["evaluating"]))
    script.wait(9)
    assert script.orders == []
    script.wait(2)
    assert script.orders == [s.Terminate(STOP_GRACE_S)]
    script.exit(0)
    status = script.status()
    assert status.outcome == "failed"
    assert status.error.startswith("The script hangs: it has neither reported nor printed for 10 s after")


def test_by_default_a_silent_script_is_only_flagged_and_long_epochs_are_learnt():
    script = Script()
    for epoch in range(3):
        script.report(epoch, loss=1)
        script.wait(400)
    assert script.orders == []
    assert script.events("hang") == [
        "The script has neither reported nor printed for 300 s after step 0. It is left running."
    ]
