import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from shoal import wire
from shoal.errors import Conflict, Invalid, NotFound
from shoal.service import cluster
from shoal.service.history import history
from shoal.service.jobs import jobs
from shoal.service.runtime.interface import Node
from shoal.service.tenants import tenants
from shoal.spec import JobSpec
from tests.support.cluster import ADMIN, FakeCluster, scripted_service, settle, submit

SPEC = JobSpec(command="python train.py", params={"a": 1, "b": 2})


def test_concurrent_retries_of_a_submit_make_one_job(service):
    together = threading.Barrier(8)

    def retry(_):
        together.wait()
        return jobs.submit(service, ADMIN, SPEC, "key").id

    with ThreadPoolExecutor(8) as threads:
        (job,) = set(threads.map(retry, range(8)))
    assert [listed.id for listed in jobs.list_jobs(service, ADMIN).items] == [job]


def test_a_key_stands_for_one_spec_however_it_is_written_and_whatever_became_of_it(service):
    job = jobs.submit(service, ADMIN, SPEC, "key").id
    jobs.patch(service, ADMIN, job, wire.JobPatch(priority=3))
    respelled = JobSpec(params={"b": 2, "a": 1}, command="python train.py", retries=0)
    assert jobs.submit(service, ADMIN, respelled, "key").id == job
    assert jobs.submit(service, ADMIN, SPEC).id != jobs.submit(service, ADMIN, SPEC).id
    with pytest.raises(Conflict, match=job):
        jobs.submit(service, ADMIN, JobSpec(command="other"), "key")


def test_what_can_never_run_is_refused_with_the_numbers(service):
    tenants.create(service, ADMIN, wire.NewTenant(name="small", ceiling=wire.Quota(cpus=1)))
    for fields, message in [
        ({"workers": {"cpus": 3}}, "needs 3 CPUs.*has 2 CPUs"),
        ({"workers": {"min": 5}}, "5 workers.*room for 4"),
        ({"workers": {"min": 2}, "tenant": "small"}, "2 workers.*ceiling of 1 CPU"),
    ]:
        with pytest.raises(Invalid, match=message):
            submit(service, **fields)
    assert jobs.list_jobs(service, ADMIN).items == []


def test_admission_counts_the_nodes_that_the_autoscaler_may_add(service):
    pool = wire.Pool(name="large", cpus=8, max_nodes=10)
    cluster.patch(service, ADMIN, wire.ClusterPatch(pools=[pool], max_nodes=4))
    submit(service, workers={"min": 20})
    with pytest.raises(Invalid, match="room for 20 on 4 nodes"):
        submit(service, workers={"min": 21})


def test_workers_get_a_gpu_by_default_where_there_are_some(tmp_path):
    fake = FakeCluster(nodes=0)
    with scripted_service(tmp_path, fake) as service:
        early = submit(service)
        assert settle(service, early).spec.workers.gpus is None
        fake.nodes["gpu"] = Node("gpu", cpus=4, gpus=2, memory_gb=16)
        assert settle(service, early).spec.workers.gpus == fake.started[0].worker.gpus == 1
        assert jobs.submit(service, ADMIN, SPEC).spec.workers.gpus == 1
        assert settle(service, submit(service, workers={"gpus": 0})).spec.workers.gpus == 0


def test_pages_of_jobs_are_not_shifted_by_new_ones(service):
    ids = [submit(service, name=f"job {number % 2}") for number in range(5)]
    first = jobs.list_jobs(service, ADMIN, limit=3)
    submit(service)
    second = jobs.list_jobs(service, ADMIN, limit=2, cursor=first.next)
    assert [job.id for job in first.items + second.items] == ids[::-1]
    assert second.next is None

    jobs.cancel(service, ADMIN, ids[1])
    assert [job.id for job in jobs.list_jobs(service, ADMIN, name="job 1", states=["queued"]).items] == [
        ids[3]
    ]
    for bad in [{"cursor": "x"}, {"cursor": "9" * 30}, {"limit": 0}, {"limit": wire.MAX_PAGE + 1}]:
        with pytest.raises(Invalid):
            jobs.list_jobs(service, ADMIN, **bad)


def test_a_patch_moves_the_other_bound_along_and_is_admitted_like_a_submit(service):
    job = submit(service, workers={"min": 2, "max": 3})

    def bounds(**workers):
        patched = jobs.patch(service, ADMIN, job, wire.JobPatch(workers=workers)).spec.workers
        return patched.min, patched.max

    assert bounds(max=1) == (1, 1)
    assert bounds(min=4) == (4, 4)
    for workers, message in [
        ({"min": 5}, "room for 4"),
        ({"min": 3, "max": 2}, "above"),
        ({"max": 10**30}, "max"),
    ]:
        with pytest.raises((Invalid, ValueError), match=message):
            bounds(**workers)
    assert bounds() == (4, 4)


def test_requests_are_safe_to_repeat_and_a_finished_job_stays_finished(service):
    job = submit(service)
    for request, state in [(jobs.pause, "paused"), (jobs.resume, "queued"), (jobs.cancel, "cancelled")]:
        assert request(service, ADMIN, job).state == request(service, ADMIN, job).state == state
    kinds = [event.kind for event in history.events(service, ADMIN, job).items]
    assert [kind for kind in kinds if kind != "requested"] == ["queued", "paused", "queued", "cancelled"]
    for request in (jobs.pause, jobs.resume):
        with pytest.raises(Conflict, match="cancelled"):
            request(service, ADMIN, job)


def test_odd_text_is_only_text(service):
    name = "naïve'; DROP TABLE jobs; -- 魚"
    job = submit(service, name=name, params={"text": "a\0b"})
    (found,) = jobs.list_jobs(service, ADMIN, name=name).items
    assert (found.id, found.spec.params) == (job, {"text": "a\0b"})
    with pytest.raises(NotFound):
        jobs.get(service, ADMIN, "\0\ud800")
