"""Searches on the scripted cluster of four slots."""

import math

import pytest

from shoal.errors import Conflict, Invalid, NotFound
from shoal.search_wire import SearchPatch
from shoal.service import cluster
from shoal.service.identity.auth import Caller
from shoal.service.jobs import jobs
from shoal.service.searches import searches, trials
from shoal.service.tenants import tenants
from shoal.wire import ClusterPatch, NewTenant, TenantPatch
from tests.support.cluster import ADMIN, FakeCluster, scripted_service, settle, skip_ahead, submit
from tests.support.searches import (
    coordinator,
    finish,
    look,
    report,
    search_spec,
    start_search,
    stop_early,
    trial,
)
from tests.support.served import store_checkpoint

pytestmark = pytest.mark.slow


@pytest.fixture
def plain(tmp_path):
    """On SQLite alone, for what asks nothing new of the database."""
    with scripted_service(tmp_path, policy="shoal") as service:
        yield service


def states(service, search_id):
    return [one.state for one in look(service, search_id).trials]


@pytest.mark.parametrize(
    ("search", "rungs"),
    [
        ({}, [1, 4, 4, 16]),
        ({"early_stopping": "median", "grace_samples": 50}, [50, 100, 200, 250]),
        ({"early_stopping": "none"}, [None] * 4),
    ],
)
def test_a_trial_is_told_where_to_wait_for_its_next_verdict(plain, search, rungs):
    search_id = start_search(plain, **search)
    for passed, expected in zip([0, 1, 3, 4], rungs, strict=True):
        plain.runtime.drivers[search_id].passed[1] = passed
        rung = coordinator(plain, search_id, 1).desired.rung
        assert (rung and rung.at) == expected


def test_searches_past_the_limit_wait_without_a_driver_and_tenants_take_turns(tmp_path):
    with scripted_service(tmp_path, max_running_searches=2) as service:
        tenants.create(service, ADMIN, NewTenant(name="other"))
        first, second, third = (start_search(service) for _ in range(3))
        theirs = start_search(service, {"tenant": "other"})
        assert service.runtime.drivers.keys() == {first, second}
        assert "2 may run at once" in look(service, theirs).reason

        searches.cancel(service, ADMIN, first)
        assert look(service, theirs).trials
        assert not look(service, third).trials


def test_a_search_ranks_its_trials_and_goes_on_when_extended(service):
    search_id = start_search(service, {"name": "lr"})
    assert [one.spec.params for one in look(service, search_id).trials] == [
        {"lr": lr} for lr in (0.1, 0.2, 0.3)
    ]
    finish(service, search_id, 1, accuracy=0.7)
    finish(service, search_id, 2, accuracy=0.9)
    finish(service, search_id, 3, error="out of memory", accuracy=0.99)

    search = look(service, search_id)
    assert (search.state, search.best.name, search.trials_ended) == ("succeeded", "lr-2", 3)
    assert [(one.number, one.rank) for one in search.leaderboard] == [(2, 1), (1, 2), (3, None)]
    assert searches.list_searches(service, ADMIN).items[0].best == search.best
    assert service.runtime.drivers[search_id].dead

    with pytest.raises(Conflict, match="all 3 trials have run"):
        searches.extend(service, ADMIN, search_id, SearchPatch(time_s=1000))
    with pytest.raises(Invalid, match="has made 3 already"):
        searches.extend(service, ADMIN, search_id, SearchPatch(trials=2))
    searches.extend(service, ADMIN, search_id, SearchPatch(trials=4))
    finish(service, search_id, 4, accuracy=0.95)
    assert (
        look(service, search_id).reason == "Every trial has ended. The best is trial 4, with accuracy 0.95."
    )


def test_a_stopped_trial_succeeds_and_leaves_its_block_to_the_next(plain):
    search_id = start_search(plain, parallel=1)
    report(plain, search_id, 1, 1, accuracy=0.5)
    scripted = coordinator(plain, search_id, 1)
    stop_early(plain, search_id, 1)

    first, second = look(plain, search_id).trials
    assert (
        scripted.desired.stop == first.stopped_early == "accuracy 0.5 was not among the best at 100 samples"
    )
    assert (first.state, first.reason) == ("succeeded", f"Stopped early: {first.stopped_early}.")
    assert (second.state, len(plain.runtime.started)) == ("running", 1)


def test_a_loss_that_is_not_finite_does_not_stop_a_trial_whose_metric_is(plain):
    search_id = start_search(plain)
    report(plain, search_id, 1, 1, accuracy=0.9, loss=math.nan)
    assert coordinator(plain, search_id, 1).desired.stop is None
    assert look(plain, search_id).best.value == 0.9


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_metric_that_is_not_finite_is_judged_and_ranks_last(plain, value):
    search_id = start_search(plain, target=2)
    report(plain, search_id, 1, 1, accuracy=0.9)
    report(plain, search_id, 1, 2, accuracy=value)
    report(plain, search_id, 2, 1, accuracy=0.1)
    assert plain.runtime.drivers[search_id].trials[1].diverged
    stop_early(plain, search_id, 1)

    search = look(plain, search_id)
    assert search.trials[0].stopped_early == f"accuracy {value} was not a finite number at 200 samples"
    assert [(one.number, one.rank) for one in search.leaderboard[:2]] == [(2, 1), (1, None)]
    assert search.trials[1].state == "running"


@pytest.mark.parametrize(("crashes", "state"), [(4, "running"), (5, "failed")])
def test_trials_that_diverge_are_poor_and_do_not_count_as_failures(plain, crashes, state):
    search_id = start_search(plain, trials=20, parallel=1)
    for number in range(1, 7):
        finish(plain, search_id, number, error="Traceback:\nTraining diverged: 20 steps\n\nIt exited with 1.")
    finish(plain, search_id, 7, error="no file")
    known = plain.runtime.drivers[search_id].trials
    assert [known[number].diverged for number in (6, 7)] == [True, False]
    for number in range(8, 7 + crashes):
        finish(plain, search_id, number, error="no file")
    assert look(plain, search_id).state == state


@pytest.mark.parametrize(
    ("kept_by", "winner"),
    [
        ({"metric": "accuracy", "mode": "max"}, (1, 0.9, "1-2")),
        ({"metric": "accuracy", "mode": "min"}, (2, 0.5, "1-3")),
        ({"metric": "loss"}, (2, 0.5, "1-3")),
        (None, (2, 0.5, "1-3")),
    ],
)
def test_a_trial_is_ranked_by_the_best_checkpoint_if_that_is_kept_by_the_same_goal(plain, kept_by, winner):
    search_id = start_search(plain, {"checkpoints": {"best": kept_by}}, trials=2)
    for number, curve in {1: [0.5, 0.9, 0.2], 2: [0.4, 0.6, 0.5]}.items():
        for epoch, accuracy in enumerate(curve, 1):
            report(plain, search_id, number, epoch, accuracy=accuracy)
            store_checkpoint(plain, trial(plain, search_id, number).id, f"1-{epoch}", b"", accuracy=accuracy)
        finish(plain, search_id, number)
    for search in (look(plain, search_id), searches.list_searches(plain, ADMIN).items[0]):
        assert (search.best.number, search.best.value, search.best_checkpoint) == winner


@pytest.mark.parametrize("redone_at_once", [False, True])
def test_values_that_a_return_to_a_checkpoint_has_undone_count_for_nothing(service, redone_at_once):
    search_id = start_search(service, trials=2)
    for number, epoch, accuracy in [(1, 1, 0.3), (1, 2, 0.8), (1, 3, 0.9), (2, 1, 0.6)]:
        report(service, search_id, number, epoch, accuracy=accuracy)
    first_driver, scripted = service.runtime.drivers[search_id], coordinator(service, search_id, 1)
    first_driver.stops[1] = first_driver.trials[1].results[-1]
    scripted.tell("restored", 100)
    if not redone_at_once:
        assert trial(service, search_id, 1).value == 0.3
    scripted.report(200, accuracy=0.4)

    search = look(service, search_id)
    assert (search.best.number, search.trials[0].predicted, scripted.desired.stop) == (2, 0.4, None)
    assert first_driver.dead
    assert [one.value for one in service.runtime.drivers[search_id].trials[1].results] == [0.3, 0.4]
    searches.extend(service, ADMIN, search_id, SearchPatch(target=0.7))
    assert "target" not in look(service, search_id).reason
    searches.extend(service, ADMIN, search_id, SearchPatch(target=0.6))
    assert "the target of 0.6 is reached" in look(service, search_id).reason


def test_a_search_goes_on_if_the_value_that_reached_its_target_is_undone(service):
    search_id = start_search(service, parallel=1, target=0.8)
    report(service, search_id, 1, 1, accuracy=0.9)
    assert "is reached" in look(service, search_id).reason
    coordinator(service, search_id, 1).tell("restored", 0)
    finish(service, search_id, 1)
    assert states(service, search_id) == ["succeeded", "running"]


@pytest.mark.parametrize(
    ("space", "trials_wanted"),
    [
        ({"params.a": {"choice": [1, 2, 2]}, "params.b": {"integer": [1, 3]}}, 6),
        ({"params.a": {"integer": [1, 17]}}, 16),
        ({"params.a": {"choice": [1, 2]}, "params.b": {"uniform": [1, 3]}}, 16),
        ({"params.a": {"choice": [1, 2, 3]}, "params.b": {"grid": [1, 3]}}, 2),
    ],
)
def test_by_default_a_search_has_no_more_trials_than_points(plain, space, trials_wanted):
    assert searches.submit(plain, ADMIN, search_spec(trials=None, space=space)).trials_wanted == trials_wanted


@pytest.mark.parametrize(
    ("grace", "periods"), [({"grace_epochs": 2}, [(1, 200), (2, 400)]), ({"grace_samples": 250}, [(1, 300)])]
)
def test_rungs_are_counted_in_epochs_or_samples(plain, grace, periods):
    search_id = start_search(plain, **grace)
    for epoch in (1, 2, 3, 4, 3):
        report(plain, search_id, 1, epoch, accuracy=0.5, loss=1)
    assert [
        (one.periods, one.samples) for one in plain.runtime.drivers[search_id].trials[1].results
    ] == periods


def test_a_trial_on_a_stream_is_not_judged_before_its_epoch_has_a_size(plain):
    search_id = start_search(plain, grace_epochs=1)
    scripted = coordinator(plain, search_id, 1)
    for samples, size in [(50, 0), (100, 100)]:
        scripted.progress(samples, dataset_size=size, total_samples=10 * size)
        scripted.report(samples, accuracy=0.5)
        settle(plain)
    assert [one.samples for one in plain.runtime.drivers[search_id].trials[1].results] == [100]


def test_a_new_driver_is_told_of_every_trial(tmp_path):
    runtime = FakeCluster()
    with scripted_service(tmp_path, runtime) as service:
        search_id = start_search(service)
        finish(service, search_id, 1, accuracy=0.7)
        report(service, search_id, 2, 1, accuracy=0.3)
        known = runtime.drivers[search_id].trials
        runtime.drivers.pop(search_id).dead = True
        settle(service)
        assert runtime.drivers.pop(search_id).trials == known
    with scripted_service(tmp_path, runtime) as service:
        assert states(service, search_id) == ["succeeded", "running", "running"]
        assert runtime.drivers[search_id].trials == known
    assert [(one.over, one.value) for one in known.values()] == [(True, 0.7), (False, 0.3), (False, None)]


def test_pausing_resuming_and_cancelling_reach_the_trials(service):
    search_id = start_search(service, parallel=2)
    searches.pause(service, ADMIN, search_id)
    assert (look(service, search_id).state, states(service, search_id)) == ("paused", ["paused"] * 2)
    searches.resume(service, ADMIN, search_id)
    assert states(service, search_id) == ["running"] * 2
    jobs.pause(service, ADMIN, trial(service, search_id, 1).id)
    assert states(service, search_id) == ["paused", "running"]

    searches.cancel(service, ADMIN, search_id)
    assert (look(service, search_id).state, states(service, search_id)) == ("cancelled", ["cancelled"] * 2)
    assert searches.cancel(service, ADMIN, search_id).state == "cancelled"
    with pytest.raises(Conflict, match="cannot be resumed"):
        searches.resume(service, ADMIN, search_id)


@pytest.mark.parametrize(
    ("budget", "reason"),
    [
        ({"target": 0.8}, "the target of 0.8 is reached"),
        ({"time_s": 60}, "the budget of 1m 00s is spent"),
        ({"worker_hours": 0.05}, "the budget of 0.05 worker-hours is spent"),
    ],
)
def test_a_budget_that_runs_out_stops_the_open_trials(plain, budget, reason):
    search_id = start_search(plain, trials=9, parallel=2, **budget)
    report(plain, search_id, 1, 1, accuracy=0.5)
    assert coordinator(plain, search_id, 1).desired.stop is None
    report(plain, search_id, 1, 2, accuracy=0.85)
    skip_ahead(plain, 100)
    assert coordinator(plain, search_id, 1).desired.stop == reason
    finish(plain, search_id, 1)

    search = look(plain, search_id)
    assert (search.state, search.best.number) == ("succeeded", 1)
    assert states(plain, search_id) == ["succeeded", "cancelled"]
    with pytest.raises(Conflict, match=reason):
        searches.extend(plain, ADMIN, search_id, SearchPatch(trials=20))


def test_a_metric_that_is_never_reported_fails_the_search_with_those_that_are(plain):
    search_id = start_search(plain, trials=9)
    finish(plain, search_id, 1, acc=0.5, loss=1)
    search = look(plain, search_id)
    assert (search.state, search.reason) == (
        "failed",
        "Trial 1 never reported 'accuracy'. It reported acc, loss.",
    )
    assert cluster.view(plain, ADMIN).in_use.cpus == 0


@pytest.mark.parametrize("alike", [True, False])
def test_only_trials_that_all_fail_alike_stop_the_search(plain, alike):
    search_id = start_search(plain, trials=9, parallel=1)
    for number in range(1, 6):
        finish(plain, search_id, number, error=f"no file {number}" if alike or number != 2 else "no memory")
    search = look(plain, search_id)
    assert (search.state, len(search.trials)) == (("failed", 5) if alike else ("running", 6))
    assert ("failed alike. The script failed: no file 1" in search.reason) == alike


def test_settings_that_clash_fail_their_trial_alone(plain):
    space = {"workers.min": {"choice": [1, 2]}, "workers.max": {"choice": [2, 1]}}
    search_id = start_search(plain, trials=2, space=space)
    assert states(plain, search_id) == ["running", "failed"]
    assert "min (2) is above max (1)" in trial(plain, search_id, 2).reason


def test_a_search_makes_way_for_its_tenants_other_jobs(plain):
    search_id = start_search(plain, trials=20)
    assert states(plain, search_id) == ["running"] * 4 + ["queued"]
    assert settle(plain, submit(plain, workers={"min": 2})).state == "running"
    assert states(plain, search_id).count("running") == 2

    cluster.patch(plain, ADMIN, ClusterPatch(policy="fifo"))
    for number in [one.number for one in look(plain, search_id).trials if one.workers]:
        finish(plain, search_id, number, accuracy=0.5)
    assert len(look(plain, search_id).trials) == 5


@pytest.mark.parametrize("leader", [1, 2])
def test_the_workers_of_a_stopped_trial_go_to_the_best_prediction(tmp_path, leader):
    with scripted_service(tmp_path, FakeCluster(nodes=1, slots=3), policy="shoal") as service:
        search_id = start_search(service, {"workers": {"max": 2, "per_block": 1}})
        for epoch in range(1, 6):
            # The leader is behind, but still climbing.
            for number, value in {
                leader: 0.95 - 1 / (1 + epoch),
                3 - leader: 0.8 - 0.1**epoch,
                3: 0.1,
            }.items():
                scripted = coordinator(service, search_id, number)
                scripted.progress(10**6 * epoch, total_samples=10**8, epochs=100)
                scripted.report(10**6 * epoch, accuracy=value)
        settle(service)
        stop_early(service, search_id, 3)

        assert trial(service, search_id, leader).rank == 2
        assert trial(service, search_id, leader).predicted == pytest.approx(0.94, abs=0.02)
        assert [len(trial(service, search_id, number).workers) for number in (leader, 3 - leader)] == [2, 1]


def test_a_trial_does_not_wait_for_ever_under_a_ceiling_below_its_minimum(plain):
    search_id = start_search(plain, {"workers": {"min": 2}}, trials=1)
    tenants.patch(plain, ADMIN, "default", TenantPatch(ceiling={"cpus": 1}))
    assert states(plain, search_id) == ["queued"]
    skip_ahead(plain, trials.CEILING_WAIT_S + 1)
    search = look(plain, search_id)
    assert search.state == "failed"
    assert "ceiling is below its minimum" in search.reason


def test_a_search_is_its_tenants_alone_and_a_retry_makes_no_second(service):
    first = searches.submit(service, ADMIN, search_spec(), "key")
    assert searches.submit(service, ADMIN, search_spec(), "key").id == first.id
    with pytest.raises(Conflict):
        searches.submit(service, ADMIN, search_spec(trials=5), "key")
    stranger = Caller("them", roles={})
    assert searches.list_searches(service, stranger).items == []
    for call in (searches.get, searches.cancel):
        with pytest.raises(NotFound):
            call(service, stranger, first.id)
