"""Searches on the scripted cluster: scripts without a Loop, ranking, repeats and job arrays."""

import math
import statistics
import time

import pytest

from shoal import placeholders
from shoal.service.coordinator.control import Event
from tests.support.cluster import scripted_service, settle, skip_ahead, submit
from tests.support.searches import (
    coordinator,
    finish,
    look,
    report,
    report_step,
    start_search,
    stop_early,
    trial,
)

pytestmark = pytest.mark.slow

FLAGS = {"command": "python train.py --lr ${params.lr}"}
ARRAY = {"metric": None, "mode": "min", "trials": None, "space": {"params.lr": {"grid": list(range(7))}}}


@pytest.fixture
def plain(tmp_path):
    with scripted_service(tmp_path, policy="shoal") as service:
        yield service


def judged(service, search_id, number):
    return service.runtime.drivers[search_id].trials[number].results


@pytest.mark.parametrize(
    ("steps", "grace", "expected"),
    [
        ([0, 1, 2], {}, [(1, 1), (2, 2)]),
        ([0, 500, 1000], {}, [(1, 500), (2, 1000)]),
        ([10, 20, 30, 40], {"grace_epochs": 2}, [(1, 20), (2, 40)]),
        ([10, 20, 30, 40], {"grace_samples": 25}, [(1, 30)]),
    ],
)
def test_without_a_loop_each_value_after_step_0_is_an_epoch(service, steps, grace, expected):
    search_id = start_search(service, FLAGS, **grace)
    for step in steps:
        report_step(service, search_id, 1, step, accuracy=0.5)
        report_step(service, search_id, 1, step, other=1)
    assert [(one.periods, one.samples) for one in judged(service, search_id, 1)] == expected


def test_a_winner_that_was_ended_by_a_signal_is_said_to_lack_its_last_files(plain):
    search_id = start_search(plain, FLAGS, trials=1)
    report_step(plain, search_id, 1, 3, accuracy=0.5)
    stop_early(plain, search_id, 1)
    search = look(plain, search_id)
    assert search.best.stopped_early == "accuracy 0.5 was not among the best at step 3"
    assert "lacks any file that the script writes at its end" in search.reason


@pytest.mark.parametrize(("rank_by", "values"), [(None, [0.2, 0.5, None]), ("best", [0.9, 0.6, 0.7])])
def test_a_trial_is_ranked_by_its_last_or_its_best_value(service, rank_by, values):
    search_id = start_search(service, FLAGS, rank_by=rank_by)
    for number, curve in enumerate([[0.5, 0.9, 0.2], [0.4, 0.6, 0.5], [0.7, math.inf, math.nan]], 1):
        for step, accuracy in enumerate(curve, 1):
            report_step(service, search_id, number, step, accuracy=accuracy)
        finish(service, search_id, number)
    search = look(service, search_id)
    assert [one.value for one in search.trials] == values
    assert search.best.number == (1 if rank_by else 2)
    assert ("Its last value was 0.2" in search.reason) == bool(rank_by)


def test_a_best_value_that_is_undone_does_not_rank_and_a_loop_keeps_its_best_weights(plain):
    search_id = start_search(plain, rank_by="best")
    report(plain, search_id, 1, 1, accuracy=0.3)
    report(plain, search_id, 1, 2, accuracy=0.9)
    coordinator(plain, search_id, 1).tell("restored", 100)
    first = trial(plain, search_id, 1)
    assert (first.value, first.spec.checkpoints.best.metric) == (0.3, "accuracy")


def test_a_trial_that_never_reports_is_named_even_if_others_do(plain):
    search_id = start_search(plain, trials=2)
    finish(plain, search_id, 1, accuracy=0.5)
    finish(plain, search_id, 2)
    assert f"never reported 'accuracy', and have no rank: 2 ({trial(plain, search_id, 2).id})" in (
        look(plain, search_id).reason
    )


@pytest.mark.parametrize(
    ("command", "state"), [("x ${params.note}", "failed"), ("x ${params.lr}", "running")]
)
def test_a_varied_parameter_that_the_script_never_got_fails_the_search(plain, command, state):
    search_id = start_search(plain, {"command": command, "params": {"note": "a"}}, parallel=1)
    (work,) = plain.runtime.work.values()
    assert work.unpassed_params == ["params.lr" if state == "failed" else "params.note"]
    report_step(plain, search_id, 1, 1, accuracy=0.5)
    assert ("params.lr is not in `command`" in look(plain, search_id).reason) == (state == "failed")
    coordinator(plain, search_id, 1).spool.add(Event(time.time(), "warning", placeholders.UNREAD, 1))
    finish(plain, search_id, 1)
    search = look(plain, search_id)
    assert (search.state, "Put ${params.lr} in `command`" in search.reason) == (state, state == "failed")


def test_trials_without_checkpoints_are_not_stopped_to_make_way(plain):
    search_id = start_search(plain, FLAGS, trials=20)
    for number in range(1, 5):
        report_step(plain, search_id, number, 1, accuracy=0.5)
    waiting = submit(plain)
    assert settle(plain, waiting).state == "queued"
    finish(plain, search_id, 2)
    assert settle(plain, waiting).state == "running"


def test_resumable_trials_are_stopped_to_make_way(plain):
    search_id = start_search(plain, FLAGS | {"elastic": False, "resumable": True}, trials=20)
    for number in range(1, 5):
        report_step(plain, search_id, number, 1, accuracy=0.5)
    assert settle(plain, submit(plain)).state == "running"
    assert [one.state for one in look(plain, search_id).trials].count("running") == 3


def test_repeats_differ_in_their_seed_and_are_ranked_by_their_mean(service):
    search_id = start_search(service, {"params": {"seed": 7}}, repeats=2)
    for number, accuracy in enumerate([0.95, 0.1, 0.6, 0.7, 0.99], 1):
        finish(service, search_id, number, accuracy=accuracy)
    finish(service, search_id, 6, error="out of memory")

    search = look(service, search_id)
    assert [one.spec.params for one in search.trials] == [
        {"seed": seed, "lr": lr} for lr in (0.1, 0.2, 0.3) for seed in (7, 8)
    ]
    ranks = [(one.number, one.rank) for one in search.leaderboard]
    assert ranks == [(4, 1), (3, 1), (1, 2), (2, 2), (5, 3), (6, None)]
    assert (search.best.mean, search.best.spread) == pytest.approx((0.65, statistics.stdev([0.6, 0.7])))
    assert search.reason.endswith("Its settings have the best mean, 0.65 ± 0.071 over 2 of 2 seeds.")


def test_repeats_are_judged_by_their_mean_once_all_have_come_as_far_and_are_stopped_together(plain):
    search_id = start_search(plain, repeats=3)
    for number, epoch, accuracy in [(1, 1, 0.1), (1, 2, 0.2), (2, 1, 0.5), (2, 2, 0.6)]:
        report(plain, search_id, number, epoch, accuracy=accuracy)
    assert judged(plain, search_id, 1) == []
    report(plain, search_id, 3, 1, accuracy=0.9)
    assert [(one.periods, one.value) for one in judged(plain, search_id, 1)] == [(1, pytest.approx(0.5))]
    finish(plain, search_id, 3, error="out of memory")
    assert judged(plain, search_id, 1)[-1].value == pytest.approx(0.4)

    stop_early(plain, search_id, 1)
    stops = [one.stopped_early for one in look(plain, search_id).trials[:4]]
    assert stops == ["its setting's mean accuracy 0.4 was not among the best at 200 samples"] * 2 + [None] * 2


@pytest.mark.parametrize("failures", [0, 6])
def test_a_job_array_runs_every_job_and_succeeds_only_if_they_do(plain, failures):
    search_id = start_search(plain, FLAGS, **ARRAY)
    for number in range(1, 8):
        finish(plain, search_id, number, error="no file" if number <= failures else None)
    search = look(plain, search_id)
    assert [one.spec.params["lr"] for one in search.trials] == list(range(7))
    assert (search.state, search.best, plain.runtime.drivers) == (
        "failed" if failures else "succeeded",
        None,
        {},
    )
    assert [one.id in search.reason for one in search.trials] == [
        one.state == "failed" for one in search.trials
    ]


def test_a_job_array_that_runs_out_of_time_fails(plain):
    search_id = start_search(plain, FLAGS, **ARRAY, parallel=1, time_s=60)
    finish(plain, search_id, 1)
    skip_ahead(plain, 100)
    search = look(plain, search_id)
    assert search.state == "failed"
    assert search.reason.startswith("Only 1 of 7 trials succeeded. The budget of 1m 00s is spent.")
