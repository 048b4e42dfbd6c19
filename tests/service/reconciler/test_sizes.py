"""The sizes of checks and of jobs that are scaled, under every policy, on a scripted cluster."""

import pytest

from shoal import wire
from shoal.errors import Invalid
from shoal.schedulers import POLICY_NAMES
from shoal.service import cluster
from shoal.service.jobs import jobs
from tests.support.cluster import ADMIN, FakeCluster, scale, scripted_service, settle, submit

pytestmark = pytest.mark.slow


@pytest.fixture
def service(tmp_path, request):
    """Two nodes of two slots, under the default policy unless the test names another."""
    with scripted_service(tmp_path, FakeCluster(), policy=getattr(request, "param", "shoal")) as service:
        yield service


def blocks(job):
    return len({worker.block for worker in job.workers})


def finish(service, job_id):
    service.runtime.coordinator(job_id).finish()
    settle(service)


@pytest.mark.parametrize("service", POLICY_NAMES, indirect=True)
def test_a_check_has_two_workers_in_blocks_like_those_of_its_job(service):
    for fields, workers, in_blocks in [
        ({"workers": {"min": 3, "max": 4}}, 2, 2),
        ({"workers": {"max": 2, "per_block": 2}}, 2, 1),
        ({"workers": {"min": 4}, "elastic": False}, 2, 1),
        ({"workers": {"min": 1, "max": 4}, "elastic": False}, 1, 1),
        ({}, 1, 1),
    ]:
        check = settle(service, submit(service, check=True, **fields))
        assert (len(check.workers), blocks(check)) == (workers, in_blocks), fields
        finish(service, check.id)


@pytest.mark.parametrize("elastic", [True, False])
def test_a_check_starts_on_one_worker_if_there_is_no_room_and_stays_so(service, elastic):
    pool = wire.Pool(name="more", cpus=8, max_nodes=2)
    cluster.patch(service, ADMIN, wire.ClusterPatch(pools=[pool]))
    other = settle(service, submit(service, workers={"min": 3}))
    job_id = submit(service, check=True, elastic=elastic, workers={"min": 2})
    service.reconciler.turn()
    assert service.runtime.wanted == []
    check = settle(service, job_id)
    assert (check.state, len(check.workers)) == ("running", 1)
    finish(service, other.id)
    assert settle(service, check.id).workers == check.workers


# Tiresias stops a younger job for an older one in any case.
@pytest.mark.parametrize("service", sorted(set(POLICY_NAMES) - {"tiresias"}), indirect=True)
def test_a_job_whose_minimum_is_raised_keeps_its_blocks_until_there_is_room(service):
    older = settle(service, submit(service))
    job = settle(service, submit(service, workers={"min": 2, "per_block": 1}))
    younger = settle(service, submit(service))
    service.runtime.coordinator(job.id).progress(100)

    scale(service, job.id, min=4)

    for before in (older, job, younger):
        assert settle(service, before.id).workers == before.workers
    service.runtime.slow = True
    finish(service, older.id)
    finish(service, younger.id)
    assert service.runtime.coordinator(job.id).desired.retire == {}
    service.runtime.slow = False
    grown = settle(service, job.id)
    assert (len(grown.workers), grown.workers[:2]) == (4, job.workers)


def test_nodes_are_asked_for_to_reach_a_raised_minimum(service):
    cluster.patch(service, ADMIN, wire.ClusterPatch(pools=[wire.Pool(name="more", cpus=4, max_nodes=2)]))
    job = settle(service, submit(service, workers={"min": 4}))
    service.runtime.coordinator(job.id).progress(999)
    service.runtime.coordinator(job.id).timing(step_s=0.01)
    scale(service, job.id, min=5)
    assert settle(service, job.id).workers == job.workers
    assert cluster.view(service, ADMIN).nodes_wanted == {"more": 1}


def test_a_job_that_waits_below_its_minimum_gives_its_workers_back(service):
    job = settle(service, submit(service, workers={"min": 4}))
    service.runtime.coordinator(job.id).progress(100, holding="waiting with 2 workers for the minimum of 4")
    del service.runtime.nodes["node-1"]
    assert settle(service, job.id).allocated == 0


def test_a_rigid_job_is_scaled_by_its_minimum_and_a_maximum_that_would_do_nothing_is_refused(service):
    job = settle(service, submit(service, elastic=False, workers={"min": 2})).id
    for bounds in ({"max": 4}, {"min": 2, "max": 3}):
        with pytest.raises(Invalid, match=r"runs at its min \(2\)"):
            scale(service, job, **bounds)
    for bounds, workers in [({"min": 4}, 4), ({"max": 3}, 3), ({"min": 1}, 1), ({"min": 2, "max": 4}, 2)]:
        scale(service, job, **bounds)
        assert len(settle(service, job).workers) == jobs.get(service, ADMIN, job).spec.workers.max == workers
