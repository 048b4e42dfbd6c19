"""Time limits, earlier runs and resumable jobs, as the rows and the policy see them."""

import pytest

from shoal.service.coordinator.control import StepTiming
from shoal.service.jobs import jobs
from shoal.service.reconciler.observing import RETIRE_DEADLINE_S
from tests.support import searches
from tests.support.cluster import ADMIN, events, scale, settle, skip_ahead, submit


def run_for(service, ran_s, error=None, **fields):
    job = settle(service, submit(service, **fields)).id
    coordinator = service.runtime.coordinator(job)
    coordinator.ran_s = ran_s
    coordinator.finish(error)
    return settle(service, job)


def test_the_limit_is_on_all_attempts_together_and_no_retry_follows_it(service):
    job = run_for(service, 70, "ValueError: once", time_limit_s=100, retries=5)
    second = service.runtime.coordinator(job.id)
    assert (job.state, job.ran_s, second.settings.ran_s) == ("running", 70, 70)
    second.ran_s = 100
    job = settle(service, job.id)
    assert (job.state, job.attempts, job.error) == ("failed", 2, None)
    assert job.reason == "It reached its time limit of 1m 40s (`time_limit_s`) before it had finished."


def test_what_a_script_did_by_itself_at_its_limit_decides_how_it_ends(service):
    assert run_for(service, 101, time_limit_s=100).state == "succeeded"
    failed = run_for(service, 101, "ValueError: its own", time_limit_s=100, retries=5)
    assert (failed.state, failed.attempts, failed.error) == ("failed", 1, "ValueError: its own")


def test_a_block_that_does_not_leave_at_the_limit_is_killed_and_a_pause_does_not_save_it(
    service, monkeypatch
):
    job = settle(service, submit(service, time_limit_s=10)).id
    coordinator = service.runtime.coordinator(job)
    coordinator.obeys, coordinator.ran_s = False, 10
    assert settle(service, job).reason == "It has reached its time limit, and is stopping."
    jobs.pause(service, ADMIN, job)
    monkeypatch.setattr("shoal.service.reconciler.observing.RETIRE_DEADLINE_S", 0)
    skip_ahead(service, RETIRE_DEADLINE_S)
    settle(service)
    assert list(coordinator.desired.dead) == ["b1"]
    coordinator.obeys = True
    assert settle(service, job).state == "failed"


def test_a_trial_that_reaches_its_limit_fails_and_is_ranked(service):
    search = searches.start_search(service, {"time_limit_s": 10}, trials=2)
    searches.report(service, search, 1, 3, accuracy=0.9)
    searches.coordinator(service, search, 1).ran_s = 10
    searches.finish(service, search, 2, accuracy=0.5)
    ended = searches.look(service, search)
    assert (ended.state, ended.best.number, ended.best.state) == ("succeeded", 1, "failed")
    assert "It reached its time limit" in ended.reason


def test_earlier_runs_are_the_longest_of_the_last_few_that_did_the_same_work(service, spy):
    def estimate(**fields):
        job = settle(service, submit(service, **fields)).id
        found = spy.jobs[job].earlier_run_s
        jobs.cancel(service, ADMIN, job)
        settle(service)
        return found

    assert estimate() is None
    for ran_s in (900, 10, 50, 20, 30, 40):
        run_for(service, ran_s)
    run_for(service, 700, "ValueError")
    run_for(service, 600, workers=2)
    run_for(service, 500, check=True)
    run_for(service, 400, workers={"max": 2})
    assert estimate(name="again", priority=3, time_limit_s=99) == 50
    assert estimate(workers=2) == 600
    for other in ({"params": {"lr": 1}}, {"env": {"EPOCHS": "9"}}, {"workers": {"max": 2}}):
        assert estimate(**other) is None


def test_a_waiting_job_learns_from_a_twin_that_ends_and_forgets_at_another_size(service, spy):
    first, second = (submit(service, workers=4, elastic=False) for _ in range(2))
    settle(service)
    coordinator = service.runtime.coordinator(first)
    coordinator.ran_s = 42
    coordinator.finish()
    settle(service)
    assert spy.jobs[second].earlier_run_s == 42
    scale(service, second, min=2)
    settle(service)
    assert spy.jobs[second].earlier_run_s is None


def test_the_policy_sees_a_stopped_jobs_progress_and_what_stopping_it_cost(service, spy):
    job = settle(service, submit(service, elastic=False, resumable=True, time_limit_s=500)).id
    coordinator = service.runtime.coordinator(job)
    coordinator.progress(30, unit="steps", total_samples=100, base_batch_size=1, batch_size=1)
    coordinator.spool.add(StepTiming(0, ["b1"], 1, 1, 1, steps=1, step_s=2, sync_s=0))
    coordinator.ran_s, coordinator.obeys, spy.amendments = 60, False, {"keep": (), "start": (), "workers": 0}
    settle(service)
    skip_ahead(service, 40)
    coordinator.obeys = True
    assert settle(service, job).state == "queued"
    seen = spy.jobs[job]
    assert (seen.resumable, seen.time_limit_s, seen.ran_s, seen.blocks) == (True, 500, 60, ())
    assert (seen.done_samples, seen.budget_samples, seen.timings[0].step_s) == (30, 100, 2)
    assert 80 <= seen.costs.restart_s < 120
    spy.amendments = {}
    assert settle(service, job).state == "running"
    assert len(events(service, job, "resumed")) == 1


@pytest.mark.parametrize(("unit", "done"), [("steps", 0), ("samples", 30)])
def test_a_stopped_fixed_size_job_has_all_its_work_left_unless_it_has_a_loop(service, spy, unit, done):
    job = settle(service, submit(service, elastic=False)).id
    service.runtime.coordinator(job).progress(30, unit=unit, total_samples=100)
    settle(service)
    assert spy.jobs[job].done_samples == 30
    spy.amendments = {"keep": (), "start": (), "workers": 0}
    assert settle(service, job).state == "queued"
    assert (spy.jobs[job].done_samples, spy.jobs[job].budget_samples) == (done, 100)


@pytest.mark.parametrize(
    ("fields", "unit", "ran_s"), [({}, "steps", 0), ({}, "samples", 70), ({"resumable": True}, "steps", 70)]
)
def test_a_script_that_starts_over_with_a_new_coordinator_gets_its_time_back(service, fields, unit, ran_s):
    job = settle(service, submit(service, elastic=False, time_limit_s=100, **fields)).id
    coordinator = service.runtime.coordinator(job)
    coordinator.progress(30, unit=unit, total_samples=100)
    coordinator.ran_s = 70
    skip_ahead(service, 70)
    assert settle(service, job).ran_s == 70
    service.runtime.coordinators.clear()
    settle(service)
    assert events(service, job, "lost")
    assert settle(service, job).ran_s == ran_s


def test_resumable_does_nothing_in_an_elastic_job_and_says_so(service, spy):
    job = settle(service, submit(service, resumable=True))
    assert not spy.jobs[job.id].resumable
    assert "`resumable` does nothing in an elastic job" in job.warnings[0]
