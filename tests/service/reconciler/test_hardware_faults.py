"""Whom a hardware fault closes a node to, for how long, and when its job gives up."""

import pytest

from shoal import wire
from shoal.errors import Invalid
from shoal.service import cluster
from shoal.service.coordinator.control import HardwareFault
from shoal.service.jobs import jobs
from shoal.service.tenants import tenants
from tests.support.cluster import ADMIN, FakeCluster, scripted_service, settle, skip_ahead, submit


def nodes_of(service, job_id):
    return {worker.node for worker in settle(service, job_id).workers}


def fail_on(service, job_id, node, rank=0):
    block = next(one.block for one in settle(service, job_id).workers if one.node == node)
    coordinator = service.runtime.coordinator(job_id)
    coordinator.change(block, fault=HardwareFault(rank, "ECC", "the traceback"))
    coordinator.end(block, "lost", "ECC")
    settle(service)
    skip_ahead(service, 10)  # Past any backoff.
    return settle(service, job_id)


def test_one_tenants_fault_closes_a_node_to_it_and_two_tenants_to_all(tmp_path):
    with scripted_service(tmp_path, FakeCluster(nodes=2, slots=1)) as service:

        def run_wide(tenant):
            tenants.create(service, ADMIN, wire.NewTenant(name=tenant))
            return submit(service, tenant=tenant, workers={"min": 1, "max": 2})

        for tenant in ("first", "second"):
            job_id = run_wide(tenant)
            assert nodes_of(service, job_id) == {"node-0", "node-1"}
            fail_on(service, job_id, "node-0")
            assert nodes_of(service, job_id) == {"node-1"}
            jobs.cancel(service, ADMIN, job_id)
        job_id = run_wide("third")
        assert nodes_of(service, job_id) == {"node-1"}
        assert "Closed to every tenant" in cluster.view(service, ADMIN).nodes[0].closed
        with pytest.raises(Invalid, match="Several nodes"):
            cluster.patch(service, ADMIN, wire.ClusterPatch(reopen=["node"]))
        skip_ahead(service, 3600)
        assert nodes_of(service, job_id) == {"node-0", "node-1"}


def test_on_a_lone_node_a_job_tries_three_times_and_then_fails_with_its_error(tmp_path):
    with scripted_service(tmp_path, FakeCluster(nodes=1)) as service:
        job_id = submit(service)
        *tries, last = [fail_on(service, job_id, "node-0") for _ in range(3)]
    assert [job.state for job in tries] == ["running", "running"]
    assert (last.state, last.error) == ("failed", "the traceback")
    assert "has no other" in last.reason


def test_faults_that_are_hours_and_steps_apart_never_fail_a_job(tmp_path):
    with scripted_service(tmp_path, FakeCluster(nodes=1)) as service:
        job_id = submit(service)
        for hour in range(4):
            settle(service)
            service.runtime.coordinator(job_id).progress(100 * hour)
            skip_ahead(service, 3600)
            assert fail_on(service, job_id, "node-0").state == "running"


@pytest.mark.parametrize(("rank", "kept"), [(1, 1), (None, 0)])
def test_a_block_that_spans_nodes_leaves_those_that_are_suspected(tmp_path, rank, kept):
    with scripted_service(tmp_path, FakeCluster(nodes=4, slots=1)) as service:
        job_id = submit(service, workers={"min": 2}, elastic=False)
        before = sorted(nodes_of(service, job_id))
        fail_on(service, job_id, before[0], rank)
        after = nodes_of(service, job_id)
        assert (len(after), after & set(before)) == (2, set(before[:kept]))
        assert sum(bool(node.closed) for node in cluster.view(service, ADMIN).nodes) == kept
