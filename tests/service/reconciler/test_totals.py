"""A job's figures are neither reset nor counted twice by a pause, a new attempt or a restart."""

import pytest

from shoal.service.history import history
from shoal.service.jobs import jobs
from tests.support.cluster import ADMIN, FakeCluster, events, scripted_service, settle
from tests.support.served import start_job

pytestmark = pytest.mark.slow


def pause_and_resume(service, job_id):
    jobs.pause(service, ADMIN, job_id)
    assert settle(service, job_id).state == "paused"
    jobs.resume(service, ADMIN, job_id)


def lose_the_coordinator(service, job_id):
    service.runtime.coordinators.clear()


def fail_the_script(service, job_id):
    service.runtime.coordinator(job_id).finish("ValueError: bad")


def next_attempt(service, job_id, interrupt):
    """The coordinator of the attempt that follows an interruption."""
    attempts = settle(service, job_id).attempts
    interrupt(service, job_id)
    assert settle(service, job_id).attempts == attempts + 1
    return service.runtime.coordinator(job_id)


def totals(service, job_id):
    job = settle(service, job_id)
    return job.time_s, job.sent_bytes


@pytest.mark.parametrize("interrupt", [pause_and_resume, lose_the_coordinator, fail_the_script])
def test_time_and_bytes_are_totals_over_attempts(service, interrupt):
    job_id, first = start_job(service, retries=3)
    first.progress(100, time_s={"compute": 10, "checkpoint": 1}, sent_bytes=500)
    second = next_attempt(service, job_id, interrupt)
    assert totals(service, job_id) == ({"compute": 10, "checkpoint": 1}, 500)

    second.progress(150, time_s={"compute": 2, "resize": 3}, sent_bytes=20)
    settle(service)
    second.progress(200, time_s={"compute": 4, "resize": 3}, sent_bytes=40)
    assert totals(service, job_id) == ({"compute": 14, "checkpoint": 1, "resize": 3}, 540)

    next_attempt(service, job_id, interrupt)  # This one ends before it has reported.
    fourth = next_attempt(service, job_id, interrupt)
    fourth.progress(1000, time_s={"compute": 100}, sent_bytes=1000)
    fourth.finish()
    assert totals(service, job_id) == ({"compute": 114, "checkpoint": 1, "resize": 3}, 1540)


def test_a_restart_of_the_service_counts_nothing_twice(tmp_path):
    cluster = FakeCluster()
    with scripted_service(tmp_path, cluster) as service:
        job_id, first = start_job(service)
        first.progress(100, time_s={"compute": 10}, sent_bytes=500)
        second = next_attempt(service, job_id, pause_and_resume)
        second.progress(150, time_s={"compute": 2}, sent_bytes=20)
        settle(service)
    second.progress(200, time_s={"compute": 4}, sent_bytes=40)
    with scripted_service(tmp_path, cluster) as service:
        assert totals(service, job_id) == ({"compute": 14}, 540)


def test_a_new_attempt_does_not_show_the_speed_of_the_one_before(service):
    job_id, first = start_job(service)
    first.progress(100)
    assert settle(service, job_id).samples_per_s == 50
    next_attempt(service, job_id, lose_the_coordinator)
    job = settle(service, job_id)
    assert (job.state, job.samples, job.samples_per_s, job.time_left_s) == ("running", 100, None, None)


def test_a_restore_in_a_new_attempt_costs_the_samples_that_the_one_before_had_not_saved(service):
    job_id, first = start_job(service)
    first.progress(340)
    second = next_attempt(service, job_id, lose_the_coordinator)
    second.tell("restored", 300)
    second.progress(320)
    third = next_attempt(service, job_id, pause_and_resume)
    third.tell("restored", 320)
    settle(service)
    assert [event.cost_samples for event in events(service, job_id, "restored")] == [40, 0]


def test_a_value_that_is_reported_again_counts_once_against_the_limit(service):
    service.limits.max_metric_points = 3
    job_id, coordinator = start_job(service)
    for samples, loss in [(10, 1), (10, 2), (10, 3), (20, 4), (30, 5)]:
        coordinator.report(samples, loss=loss)
        settle(service)
    assert [point.value for point in history.metrics(service, ADMIN, job_id).items] == [3, 4, 5]


def test_a_job_whose_curves_are_full_keeps_its_latest_values_through_a_pause_but_not_a_rollback(service):
    service.limits.max_metric_points = 1
    job_id, first = start_job(service)
    first.report(100, loss=9)
    first.report(200, loss=2, accuracy=0.5)
    first.progress(200)
    next_attempt(service, job_id, pause_and_resume).tell("restored", 200)
    assert settle(service, job_id).metrics == {"loss": 2, "accuracy": 0.5}
    next_attempt(service, job_id, lose_the_coordinator).tell("restored", 100)
    assert settle(service, job_id).metrics == {"loss": 9}
