"""Blocks coming, going and being used again, on a scripted cluster that refuses to be overbooked."""

from dataclasses import replace

import pytest

from shoal import wire
from shoal.schedulers import Cause, JobPlan, Plan
from shoal.service import cluster
from shoal.service.tenants import tenants
from tests.support.cluster import ADMIN, events, settle, skip_ahead, states, submit

pytestmark = pytest.mark.slow


@pytest.fixture
def database_url(tmp_path):
    """These decisions are made in memory, so one database will do."""
    return f"sqlite:///{tmp_path / 'shoal.db'}"


def run_to_the_end(service, **fields):
    job = settle(service, submit(service, **fields))
    service.runtime.coordinator(job.id).finish()
    settle(service)
    return job


def test_the_next_job_goes_where_its_tenant_has_an_idle_block_until_that_expires(service):
    fake = service.runtime
    fake.nodes["node-1"] = replace(fake.nodes["node-1"], labels={"rack": "b"})
    settle(service)
    run_to_the_end(service, workers={"node_labels": {"rack": "b"}})
    assert run_to_the_end(service).workers[0].node == "node-1"
    assert len(fake.started) == 1
    skip_ahead(service, service.settings.idle_block_s)
    settle(service)
    assert fake.blocks == {}


def test_an_idle_block_never_serves_another_tenant_and_gives_way_only_as_far_as_needed(service):
    tenants.create(service, ADMIN, wire.NewTenant(name="other"))
    run_to_the_end(service, workers={"min": 4, "per_block": 1})
    assert settle(service, submit(service, tenant="other")).state == "running"
    assert (len(service.runtime.started), len(service.runtime.blocks)) == (5, 4)


class MoveTo:
    """A policy that wants the only job to have one worker, on a given node."""

    def __init__(self, node):
        self.layout = {node: 1}

    def plan(self, snapshot):
        (job,) = snapshot.jobs
        keep = tuple(block.id for block in job.blocks if block.layout == self.layout)
        return Plan({job.id: JobPlan(1, keep, () if keep else (self.layout,), None, Cause.FULL, "Moved.")})


@pytest.fixture
def move(service, monkeypatch):
    def begin(node, **fields):
        job = settle(service, submit(service, workers={"min": 2, "per_block": 2}, **fields))
        assert {worker.node for worker in job.workers} == {"node-0"}
        service.runtime.slow = True
        monkeypatch.setattr("shoal.service.reconciler.loop.policy_named", lambda name: MoveTo(node))
        return job

    return begin


def test_a_move_starts_the_new_block_before_it_retires_the_old(service, move):
    job = move("node-1")
    assert (settle(service, job.id).workers, len(service.runtime.blocks)) == (job.workers, 2)
    service.runtime.slow = False
    assert [worker.node for worker in settle(service, job.id).workers] == ["node-1"]
    assert states(service, job.id) == ["queued", "starting", "running"]


@pytest.mark.parametrize("obstacle", ["room", "ceiling", "user_ceiling", "rigidity"])
def test_a_move_that_cannot_overlap_retires_first(service, move, obstacle):
    if obstacle.endswith("ceiling"):
        tenants.patch(service, ADMIN, "default", wire.TenantPatch(**{obstacle: {"cpus": 2}}))
    job = move("node-0" if obstacle == "room" else "node-1", elastic=obstacle != "rigidity")
    coordinator = service.runtime.coordinator(job.id)
    coordinator.obeys = False
    settle(service)
    assert (list(coordinator.desired.retire), len(service.runtime.started)) == (["b1"], 1)
    coordinator.obeys, service.runtime.slow = True, False
    assert [worker.block for worker in settle(service, job.id).workers] == ["b2"]


def test_a_rigid_job_is_one_block_across_nodes_and_is_restarted_whole(service):
    job = submit(service, elastic=False, workers={"min": 3})
    settle(service)
    service.runtime.errors["block-1"] = "a worker died"
    assert [(worker.block, worker.rank) for worker in settle(service, job).workers] == [
        ("b2", rank) for rank in range(3)
    ]
    assert [len(set(order.nodes)) for order in service.runtime.started] == [2, 2]


def drain(fake, job, node):
    fake.nodes[node] = replace(fake.nodes[node], draining=True)


def remove(fake, job, node):
    del fake.nodes[node]


def give_notice(fake, job, node):
    fake.coordinator(job).change("b1", notice="worker 0 was sent SIGTERM")


@pytest.mark.parametrize("fault", [drain, remove, give_notice])
def test_a_replacement_is_started_before_the_doomed_block_has_left(service, fault):
    job = settle(service, submit(service))
    fake, node = service.runtime, job.workers[0].node
    fake.coordinator(job.id).obeys = False
    fault(fake, job.id, node)
    service.reconciler.turn()
    assert len(fake.started) == 2
    assert fault is give_notice or node not in fake.started[1].nodes


def test_failures_in_a_row_back_a_job_off_and_close_the_node(service):
    fake = service.runtime
    fake.slow = True
    job = submit(service)
    for _ in range(3):
        skip_ahead(service, 1.5)
        settle(service)
        fake.errors[fake.started[-1].name] = "no space left on device"
        held_back = settle(service, job)
    assert (held_back.state, len(fake.started)) == ("queued", 3)
    assert "no space left on device" in held_back.reason
    assert len(events(service, job, "lost")) == 3
    assert [bool(node.closed) for node in cluster.view(service, ADMIN).nodes] == [True, False]

    fake.slow = False
    skip_ahead(service, 2)
    assert settle(service, job).workers[0].node == "node-1"
    del fake.nodes["node-1"]
    settle(service)
    skip_ahead(service, 4)
    assert settle(service, job).workers[0].node == "node-0", "a doubtful node is better than none"


def test_a_borrower_shrinks_for_a_guarantee_and_grows_back(service):
    cluster.patch(service, ADMIN, wire.ClusterPatch(policy="shoal"))
    tenants.create(service, ADMIN, wire.NewTenant(name="owner", guarantee={"cpus": 2}))
    before = settle(service, submit(service, workers={"min": 1, "max": 4}))
    owner = settle(service, submit(service, tenant="owner", workers={"min": 2}))
    shrunk = settle(service, before.id)
    assert (len(before.workers), len(owner.workers), len(shrunk.workers)) == (4, 2, 2)
    assert all(worker in before.workers for worker in shrunk.workers)
    assert events(service, before.id, "scheduled")[-1].message.startswith("Workers: 4 → 2. ")

    service.runtime.coordinator(owner.id).finish()
    settle(service)
    skip_ahead(service, 60)
    assert len(settle(service, before.id).workers) == 4
