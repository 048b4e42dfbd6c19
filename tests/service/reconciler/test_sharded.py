"""Sharded jobs on a scripted cluster of four nodes with two slots each."""

from collections import Counter
from dataclasses import replace

import pytest

from shoal.errors import Invalid
from shoal.service.jobs import jobs
from tests.support.cluster import ADMIN, FakeCluster, scale, scripted_service, settle, submit

pytestmark = pytest.mark.slow

FOURS = {"min": 4, "max": 8, "sharded": True}


@pytest.fixture
def service(tmp_path):
    with scripted_service(tmp_path, FakeCluster(nodes=4), policy="shoal") as service:
        yield service


def block_sizes(job):
    return list(Counter(worker.block for worker in job.workers).values())


@pytest.mark.parametrize("how", ["lost", "draining"])
def test_a_node_that_goes_ends_its_block_alone(service, how):
    job = settle(service, submit(service, workers=FOURS))
    assert [worker.node for worker in job.workers] == [f"node-{rank // 2}" for rank in range(8)]
    if how == "lost":
        del service.runtime.nodes["node-1"]
    else:
        service.runtime.nodes["node-1"] = replace(service.runtime.nodes["node-1"], draining=True)
    after = settle(service, job.id)
    assert (after.workers, after.allocated) == (job.workers[4:], 4)
    assert len(settle(service, submit(service, workers=2)).workers) == 2


def test_a_check_has_two_blocks_of_the_real_size(service):
    check = settle(service, submit(service, check=True, workers={"min": 6, "per_block": 2, "sharded": True}))
    assert block_sizes(check) == [2, 2]


def test_blocks_of_a_new_size_start_only_when_the_old_ones_have_saved_and_left(service):
    job = settle(service, submit(service, workers={"min": 2, "max": 4, "sharded": True}))
    coordinator = service.runtime.coordinator(job.id)
    coordinator.progress(100)
    coordinator.obeys, old = False, set(coordinator.blocks)

    scale(service, job.id, per_block=3)

    settle(service)
    assert coordinator.desired.retire.keys() == coordinator.blocks.keys() == old
    coordinator.obeys = True
    assert block_sizes(settle(service, job.id)) == [3]


def test_a_paused_job_goes_on_in_blocks_of_another_size(service):
    job = settle(service, submit(service, workers={"min": 2, "max": 4, "sharded": True}))
    jobs.pause(service, ADMIN, job.id)
    settle(service)
    with pytest.raises(Invalid, match="room for 8"):
        scale(service, job.id, per_block=9)
    scale(service, job.id, per_block=1)
    jobs.resume(service, ADMIN, job.id)
    assert block_sizes(settle(service, job.id)) == [1, 1, 1, 1]


def test_a_job_that_is_finishing_keeps_its_blocks_whatever_their_size(service):
    job = settle(service, submit(service, workers={"min": 2, "max": 4, "sharded": True}))
    service.runtime.coordinator(job.id).progress(1000, finishing=True)
    scale(service, job.id, per_block=3)
    assert settle(service, job.id).workers == job.workers


def test_only_a_sharded_job_has_its_block_size_changed(service):
    with pytest.raises(Invalid, match="only a sharded job's"):
        scale(service, submit(service), per_block=1)
