"""What the reconciler tells a block about the job that it is to serve."""

from shoal import wire
from shoal.service.jobs import jobs
from tests.support.cluster import ADMIN, settle, submit
from tests.support.searches import start_search, trial


def test_a_block_is_told_the_jobs_name_and_search(service):
    named, nameless = submit(service, name="baseline"), submit(service)
    search_id = start_search(service, {"name": "tune"}, trials=1)
    told = {work.job_id: (work.job_name, work.search_id) for work in service.runtime.work.values()}
    assert told == {
        named: ("baseline", None),
        nameless: (nameless, None),
        trial(service, search_id, 1).id: ("tune-1", search_id),
    }


def test_a_job_keeps_its_id_and_counts_an_attempt_when_it_is_resumed(service):
    job_id, told = submit(service), []
    for change in (jobs.pause, jobs.resume, jobs.cancel):
        settle(service)
        told += [(work.job_id, work.attempt) for work in service.runtime.work.values()]
        change(service, ADMIN, job_id)
    assert (told[0], told[-1]) == ((job_id, 1), (job_id, 2))


def test_a_block_is_told_the_least_size_of_the_jobs_first_start_however_it_is_scaled_later(service):
    job_id = submit(service, workers={"min": 2, "max": 2})
    settle(service)
    jobs.pause(service, ADMIN, job_id)
    settle(service)
    jobs.patch(service, ADMIN, job_id, wire.JobPatch(workers={"min": 3}))
    jobs.resume(service, ADMIN, job_id)
    settle(service)
    resumed = [work for work in service.runtime.work.values() if work.attempt == 2]
    assert {(work.spec.workers.min, work.first_workers) for work in resumed} == {(3, 2)}
