import time

from benchmarks.load import past_jobs, traffic
from shoal.service.jobs import jobs
from tests.support.cluster import events, settle


def test_the_service_takes_the_made_up_jobs_for_finished_ones(service, admin):
    past_jobs.add(service.database, range(5))
    past_jobs.add(service.database, range(5, 20))
    settle(service)
    assert len(jobs.list_jobs(service, admin, states=["succeeded", "failed"]).items) == 20
    assert [len(events(service, past_jobs.job_id(number))) for number in (0, 19)] == [3, 3]


def test_a_call_that_is_held_up_is_timed_from_when_it_was_due():
    (latencies,) = traffic.latencies_at_rates(0.01, (lambda _: time.sleep(0.05), 3200))
    assert len(latencies) == 32
    assert latencies[-1] > 0.08, "it had to wait for one of the 16 threads"
