"""Jobs with a part of a GPU, on a scripted cluster of one node with two."""

from collections import Counter

import pytest

from shoal import wire
from shoal.errors import Invalid
from shoal.search_spec import SearchSpec
from shoal.service import cluster
from shoal.service.jobs import jobs
from shoal.service.runtime.interface import Node
from shoal.service.searches import searches
from shoal.service.tenants import tenants
from shoal.spec import JobSpec
from tests.support.cluster import ADMIN, FakeCluster, scale, scripted_service, settle, skip_ahead, submit

pytestmark = pytest.mark.slow


@pytest.fixture
def service(tmp_path):
    fake = FakeCluster(nodes=0)
    fake.nodes = {"a": Node("a", cpus=8, gpus=2, memory_gb=16)}
    with scripted_service(tmp_path, fake, policy="shoal") as service:
        yield service


def start(service, gpus, **fields):
    return settle(service, submit(service, workers={"gpus": gpus}, **fields))


def block_of(service, job):
    fake = service.runtime
    (order,) = [
        order for name, order in fake.blocks.items() if name in fake.work and fake.work[name].job_id == job.id
    ]
    return order


def finish(service, job):
    service.runtime.coordinator(job.id).finish()
    return settle(service, job.id)


def test_a_tenants_parts_share_a_gpu_and_another_tenant_gets_the_other(service):
    tenants.create(service, ADMIN, wire.NewTenant(name="other"))
    ours, also_ours, theirs = start(service, 0.5), start(service, 0.25), start(service, 0.25, tenant="other")
    assert block_of(service, ours).device == block_of(service, also_ours).device
    assert block_of(service, ours).device != block_of(service, theirs).device
    assert cluster.view(service, ADMIN).in_use.gpus == 1
    assert (start(service, 1).state, start(service, 0.5).state) == ("queued", "queued")
    assert start(service, 0.25).state == "running"


def test_a_kept_block_serves_only_a_job_that_is_planned_for_its_gpu(service):
    first, second, third = (start(service, 0.5) for _ in range(3))
    kept, other_gpu = block_of(service, second), block_of(service, third).device
    finish(service, second)
    start(service, 0.25)  # Takes some of the room beside `first`, under the idle block.
    assert block_of(service, start(service, 0.5)).device == other_gpu != kept.device
    kept = block_of(service, third)
    finish(service, third)
    assert block_of(service, start(service, 0.5)) == kept
    assert settle(service, first.id).attempts == 1


def test_idle_parts_give_their_gpus_up_to_a_job_that_needs_whole_ones(service):
    for job in [start(service, 0.5) for _ in range(3)]:
        finish(service, job)
    assert len(service.runtime.devices) == 2
    assert start(service, 2).state == "running"
    assert not service.runtime.devices


def test_a_part_waits_until_the_job_that_makes_way_has_left_the_gpu(service):
    running = [start(service, 0.5) for _ in range(4)]
    urgent = submit(service, workers={"gpus": 0.5}, priority=1)
    for _ in range(10):
        service.reconciler.turn()
        fake = service.runtime
        busy = [name for name, block in fake.observe().blocks.items() if block.state != "idle"]
        assert max(Counter(fake.blocks[name].device for name in busy).values()) <= 2
    assert settle(service, urgent).state == "running"
    assert [settle(service, job.id).state for job in running] == ["running"] * 3 + ["queued"]


def test_a_part_is_charged_in_proportion(service):
    cluster.patch(service, ADMIN, wire.ClusterPatch(prices=wire.Prices(gpu_hour=4)))
    job = start(service, 0.25)
    skip_ahead(service, 3600)
    assert settle(service, job.id).cost == pytest.approx(1, rel=0.02)
    assert tenants.get(service, ADMIN, "default").in_use.gpus == 0.25


def test_a_job_on_a_part_cannot_be_given_more_workers(service):
    job = start(service, 0.5)
    with pytest.raises(Invalid, match="has one worker, not 2"):
        scale(service, job.id, max=2)
    assert jobs.get(service, ADMIN, job.id).spec.workers.max == 1


@pytest.mark.parametrize(("gpus", "running"), [(0.25, 8), (0.4, 4)])
def test_a_search_opens_as_many_trials_as_its_parts_fill_the_gpus_and_one_more(service, gpus, running):
    search = {"metric": "loss", "trials": 12, "space": {"params.lr": {"uniform": [0, 1]}}}
    searches.submit(service, ADMIN, SearchSpec(command="python t.py", workers={"gpus": gpus}, search=search))
    settle(service)
    assert Counter(job.state for job in jobs.list_jobs(service, ADMIN).items) == {
        "running": running,
        "queued": 1,
    }


def test_whole_gpus_are_stored_as_integers_as_in_the_first_release():
    assert '"gpus":2,' in JobSpec(command="x", workers={"gpus": 2.0}).model_dump_json()
