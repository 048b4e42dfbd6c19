"""How a job's one block on each GPU node is replaced by a larger or smaller one, on a scripted cluster."""

from collections import Counter

import pytest

from shoal.service.runtime.interface import Node
from tests.support.cluster import FakeCluster, scale, scripted_service, settle, submit

pytestmark = pytest.mark.slow


@pytest.fixture
def service(tmp_path):
    cluster = FakeCluster(nodes=0)
    cluster.nodes = {name: Node(name, cpus=4, gpus=4, memory_gb=16) for name in "ab"}
    with scripted_service(tmp_path, cluster, policy="shoal") as service:
        yield service


def blocks(job):
    return sorted(
        (node, count) for (node, _), count in Counter((w.node, w.block) for w in job.workers).items()
    )


def resize_without_a_stop(service, job, workers):
    """New blocks take a few turns to start, and at each turn some block must be left to train."""
    coordinator = service.runtime.coordinator(job.id)
    coordinator.progress(100)
    scale(service, job.id, min=workers, max=workers)
    for turn in range(30):
        service.runtime.slow = turn % 6 < 5
        service.reconciler.turn()
        assert any(block.working for block in coordinator.blocks.values())
    return settle(service, job.id)


def test_a_job_passes_its_state_from_block_to_block_where_there_is_room(service):
    job = settle(service, submit(service, workers=2))
    assert blocks(job) == [("a", 2)]
    assert blocks(resize_without_a_stop(service, job, 3)) == [("b", 3)]
    assert blocks(resize_without_a_stop(service, job, 7)) == [("a", 3), ("b", 4)]
    assert blocks(resize_without_a_stop(service, job, 8)) == [("a", 4), ("b", 4)]
    assert [count for _, count in blocks(resize_without_a_stop(service, job, 2))] == [2]


def test_two_small_blocks_are_replaced_one_after_the_other(service):
    others = [settle(service, submit(service, workers=3)) for _ in "ab"]
    job = settle(service, submit(service, workers=2))
    assert blocks(job) == [("a", 1), ("b", 1)]
    service.runtime.coordinator(others[0].id).finish()
    service.runtime.coordinator(others[1].id).finish()
    assert blocks(resize_without_a_stop(service, job, 8)) == [("a", 4), ("b", 4)]


def test_with_no_other_room_the_block_is_replaced_in_place(service):
    settle(service, submit(service, workers=4))
    job = settle(service, submit(service, workers=2))
    scale(service, job.id, min=4)
    assert blocks(settle(service, job.id)) == [("b", 4)]


def test_a_check_has_one_block_of_two_as_its_job_will_have_on_a_node(service):
    assert blocks(settle(service, submit(service, check=True, workers=4))) == [("a", 2)]
